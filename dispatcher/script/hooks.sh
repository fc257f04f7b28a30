# shellcheck shell=bash disable=SC2154
# What a context or a scheduler may do in its own way. These are for a shared disk and a plain scheduler.

# Succeeds if this copy of the script is the job.
_dp_claim() {
    local holder='' file=$_dp_run/claims/$_dp_name
    set -C
    { echo "$_dp_id" >"$file"; } 2>/dev/null && holder=$_dp_id
    set +C
    # A requeued job, or a replica, finds its own id. A cleaned run has no claims folder.
    [[ $holder ]] || _dp_reach "$_dp_run" claims
    [[ $holder ]] || read -r holder 2>/dev/null <"$file" || { sleep 1 && read -r holder 2>/dev/null <"$file"; }
    if [[ -z $holder && -d ${file%/*} ]]; then
        echo "dispatcher: cannot write $file: is the disk full, or read-only here?" >&2
        exit 1
    fi
    if [[ -d $_dp_run && ! -x $_dp_run ]]; then
        echo "dispatcher: this job runs as $(id -un), and may not enter $_dp_run: set private_folders to false" >&2
        exit 1
    fi
    [[ $holder == "$_dp_id" ]]
}

# Whether the claim has been removed, as with its whole run. A disk that cannot be reached says nothing.
_dp_claim_is_gone() {
    [[ ! -e $_dp_run/claims/$_dp_name && $(LC_ALL=C ls "$_dp_run/claims/$_dp_name" 2>&1) == *'No such file'* ]]
}

# Once the script is through, so that a requeue runs nothing.
_dp_release() { echo closed >"$_dp_run/claims/$_dp_name"; }

# Succeeds for a task that failed by itself before a requeue. That is the driver's to retry, perhaps in another job by now.
_dp_failed_before() {
    local PATH=$_dp_path
    grep -E "^[^ ]+ end $_dp_i [0-9]+ [0-9]+ (exit|missing|timeout|background|changed|lost-|gone-)" "$_dp_run/events/$_dp_name" |
        grep -qvE ' (137|143) [0-9]+ exit'
}

# Getting files to a job that shares no disk: a job's list, what is needed before the set-up, and the driver's orders.
_dp_fetch_list() { :; }
_dp_fetch() { :; }
_dp_fetch_orders() { :; }

# Getting them away from it: after a step, as an attempt ends, and as the job ends.
_dp_keep_step() { :; }
_dp_keep_checkpoints() { :; }
_dp_keep_checkpoints_meanwhile() { :; }
_dp_keep_task() { :; }
_dp_keep_job() { :; }

# The events so far: from the watchdog, and after the last.
_dp_send_events() { :; }
_dp_send_last_events() { :; }

# For a scheduler that knows the time limit. It may set $_dp_lifetime.
_dp_ask_lifetime() { :; }

# For one that can signal a task's programs without signalling this script.
_dp_watch_steps() { :; }
_dp_listen_to_steps() { :; }
_dp_steps_were_told() { return 1; }

# For one with a launcher of its own, which is to keep to a task's part: see launchers.sh.
_dp_prepare_launcher() { :; }
_dp_confine_launcher() { :; }
_dp_tell_launcher() { :; }

# nodes.sh replaces these. It needs two more from a scheduler: `_dp_list_other_nodes`, which prints their names, and
# `_dp_run_on_node NODE SCRIPT`, which runs bash there with this environment, input and output, and ends if the node does.
_dp_start_nodes() { :; }
_dp_signal_nodes() { :; }
_dp_wait_for_nodes() { :; }
_dp_node_rests() { return 1; }
