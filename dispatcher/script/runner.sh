# shellcheck shell=bash disable=SC2154,SC2016
# The runner: claims a job, runs its tasks in slots, and writes tags and events. Bash 3.2 or newer.
#
# render.py sets the _dp_ variables and calls _dp_begin, _dp_run_tasks and _dp_finish. The user's
# set-up runs in this shell in between and may change anything, PATH included, so names here have a
# prefix and the task loop uses built-ins only. docs/formats.md describes the files. The other files
# that render.py names are part of the same script.
#
# Descriptors: 191 the task list, 192 a lock on it, 193 the watchdog's wake-up, 194 and 195 a slot's tether,
# 196 to 198 the dealer's.

_dp_failed=0 _dp_how=setup _dp_kill_after=20 _dp_path=$PATH _dp_requeued=0 _dp_user_trap='' _dp_tmp='' _dp_text=''
_dp_steps_are_watched=0 _dp_pool='' _dp_cpus='' _dp_has_dealer=0 _dp_sprinting=0 _dp_eval='eval --'

# The submit ran in the C locale, which is not the tasks' business.
if [[ ${_DP_LC_ALL+set} && ${LC_ALL-} == C ]]; then
    if [[ $_DP_LC_ALL ]]; then LC_ALL=$_DP_LC_ALL; else unset LC_ALL; fi
fi
unset _DP_LC_ALL

# Hooks, which a context without a shared disk replaces. It may also define _dp_keep_task.
_dp_claim() {
    local holder='' file=$_dp_run/claims/$_dp_name
    set -C
    { echo "$_dp_id" >"$file"; } 2>/dev/null && holder=$_dp_id
    set +C
    # A requeued job, or a replica, finds its own id. A cleaned run has no claims folder.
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
_dp_release() { echo closed >"$_dp_run/claims/$_dp_name"; }
_dp_fetch() { :; }
_dp_keep_step() { :; }
_dp_keep_checkpoints() { :; }
_dp_keep_job() { :; }
_dp_send_events() { :; }
_dp_fetch_orders() { :; }
_dp_last_words() { :; }

# Hooks, which dealer.sh and pool.sh replace.
_dp_open_dealers_pipe() { :; }
_dp_has_work() { :; }
_dp_open_tasks() { exec 191<"$_dp_run/jobs/$_dp_name.tasks"; }
_dp_tell_dealer() { :; }
_dp_watch_slots() { :; }

# Hooks for a scheduler that can signal a task's programs without signalling this script.
_dp_watch_steps() { :; }
_dp_listen_to_steps() { :; }
_dp_steps_were_told() { return 1; }

_dp_now() {
    if [[ $EPOCHREALTIME ]]; then _dp_time=${EPOCHREALTIME/,/.}; else _dp_time=$((_dp_epoch + SECONDS)); fi
}

# Opened for each event: on NFS, closing is what lets other hosts see it.
_dp_event() {
    ((_dp_chief)) || return 0
    _dp_now
    printf '%s %s\n' "$_dp_time" "${1//[$'\n\r\001']/ }" >>"$_dp_run/events/$_dp_name"
}

_dp_warn() {
    echo "dispatcher: '$2' returned $1" >&2
    _dp_event "warn '$2' returned $1"
}

_dp_die() {
    echo "dispatcher: $1" >&2
    _dp_event "warn $1"
    exit 1
}

_dp_prepended() {
    set +e
    ((!$1)) || _dp_text_is_valid || exit 2
    ((!$1)) || _dp_warn "$1" prepend_script
}

_dp_text_is_valid() { "$BASH" -O extglob -n -c "$_dp_text" 2>/dev/null; }

_dp_explain_prepend_script() {
    _dp_name_failed_part "$1"
    if ! _dp_text_is_valid; then
        _dp_event "warn prepend_script has a syntax error"
    elif [[ $_dp_failed_part ]]; then
        _dp_event "warn prepend_script: $_dp_failed_part"
    fi
}

# _dp_name_failed_part STATUS: sets $_dp_failed_part to words on the part of a command that failed so, if one did.
_dp_name_failed_part() {
    local note
    _dp_failed_part=''
    [[ -s $_dp_parts ]] || return 0
    while IFS= read -r -d '' note; do
        [[ $note == "$1 "* ]] || continue
        note=${note#* }
        [[ $note == 'return "$1"' || $note == _dp_end_relaxing* ]] && note="source"
        [[ -z $note || $note == *_dp_* ]] && continue
        _dp_failed_part="\`${note:0:150}\` returned $1; \`|| true\` after it, or strategy.strict_shell: false, allows that"
        break
    done <"$_dp_parts"
    : >|"$_dp_parts"
}

# The driver takes a script that has begun and not ended for a failure, whatever stopped it.
_dp_append() {
    local status
    ((_dp_failed)) && return
    [[ $_dp_is_strict ]] && _dp_event "append it did not come to its end"
    (cd "$_dp_tree" || exit; _dp_text=$1; set --; eval "$_dp_text")
    status=$?
    if [[ -z $_dp_is_strict ]]; then
        ((!status)) || _dp_warn "$status" append_script
    elif ((status)); then
        _dp_name_failed_part "$status"
        _dp_event "append ${_dp_failed_part:-it ended with status $status}"
        _dp_failed=1
    else
        _dp_event "append "
    fi
}

_dp_begin() {
    set +eu
    _dp_claim || {
        echo "dispatcher: $_dp_name is taken or withdrawn, so this copy runs nothing" >&2
        exit 0
    }
    [[ $EPOCHREALTIME ]] || _dp_epoch=$(($(date +%s) - SECONDS))
    [[ -s $_dp_run/events/$_dp_name ]] && _dp_requeued=1
    _dp_event "begin $_dp_id $HOSTNAME"
    ((_dp_replicas)) && _dp_event "replicas $_dp_replicas"
    trap _dp_exit EXIT
    trap '_dp_how=term; exit 143' TERM
    # shellcheck disable=SC2086
    trap '_dp_how=warned; exit 143' $_dp_warnings
    _dp_make_tmp || _dp_die "cannot create a temporary folder in ${TMPDIR:-/tmp} or $_dp_run/logs"
    _dp_open_pipes 2>/dev/null || { ulimit -Sn 256 2>/dev/null && _dp_open_pipes; } ||
        { rm -rf "$_dp_tmp"; _dp_tmp=''; _dp_die "a job needs 256 open files, and ulimit -n allows $(ulimit -n)"; }
    export DISPATCHER_JOB=$_dp_name
    # shellcheck disable=SC2034
    _dp_parts=$_dp_tmp/parts _dp_said=$_dp_tmp/said
    _dp_find_deadline
    # In a process group of its own and disowned: it must outlive a kill of this shell's group,
    # and a `wait` in the user's set-up must not wait for it.
    set -m
    _dp_watchdog </dev/null &
    disown $!
    set +m
    _dp_has_work || _dp_finish
    _dp_fetch || _dp_die "cannot fetch the job's files"
    cd "$_dp_tree" || _dp_die "cannot enter $_dp_tree"
    _dp_check_inputs
    # shellcheck disable=SC2034
    REMOTE_ROOT=$_dp_tree
}

_dp_open_pipes() { exec 192<>"$_dp_tmp/lock" 193<>"$_dp_tmp/wake" && _dp_open_dealers_pipe; }

_dp_run_tasks() {
    if [[ -o pipefail ]]; then _dp_pipefail=-o; else _dp_pipefail=+o; fi
    set +eEuCk +o pipefail
    IFS=$' \t\n'
    _dp_devices=() _dp_slot_pids=()
    trap - ERR
    # The user's set-up may have put its own clean-up in the place of ours.
    trap -p EXIT >"$_dp_tmp/trap"
    IFS= read -r -d '' _dp_user_trap <"$_dp_tmp/trap"
    [[ $_dp_user_trap == *_dp_exit* ]] && _dp_user_trap=
    trap _dp_exit EXIT
    trap '_dp_stop term' TERM HUP
    trap 'kill -WINCH "${_dp_slot_pids[@]}" 2>/dev/null' WINCH
    _dp_trap_warnings
    _dp_note_used_up
    _dp_watch_steps
    _dp_how=killed
    if ((_dp_gpus)); then
        _dp_find_devices "$_dp_gpus"
        ((_dp_gpus <= ${#_dp_devices[@]})) || _dp_gpus=${#_dp_devices[@]}
        _dp_slots=$((_dp_slots * _dp_gpus))
    fi
    _dp_open_tasks || _dp_die "cannot read the task list"
    printf x >&192
    for ((_dp_n = 0; _dp_n < _dp_slots; _dp_n++)); do
        ((_dp_gpus)) && _dp_device=${_dp_devices[_dp_n % _dp_gpus]}
        { _dp_run_slot "$_dp_n"; _dp_leave_slot $?; } &
        _dp_slot_pids[_dp_n]=$!
    done
    _dp_note slots "${_dp_slot_pids[*]}"
    for _dp_slot_pid in "${_dp_slot_pids[@]}"; do
        _dp_wait "$_dp_slot_pid"
        ((_dp_code == 0)) || _dp_failed=1
    done
    if [[ -e $_dp_tmp/stop || -e $_dp_tmp/told ]]; then exit 143; fi
}

_dp_find_devices() {
    # shellcheck disable=SC2206
    _dp_devices=(${CUDA_VISIBLE_DEVICES//,/ })
    ((${#_dp_devices[@]})) || for ((_dp_n = 0; _dp_n < $1; _dp_n++)); do _dp_devices[_dp_n]=$_dp_n; done
}

_dp_finish() {
    _dp_how="done"
    exit "$_dp_failed"
}

_dp_exit() {
    local status=$?
    trap '' TERM USR1 USR2 XCPU INT
    set +euCk +o pipefail
    trap - ERR
    if [[ $_dp_tmp ]]; then
        [[ -s $_dp_tmp/told ]] && read -r _dp_how <"$_dp_tmp/told"
        [[ -s $_dp_tmp/stop ]] && read -r _dp_how <"$_dp_tmp/stop"
        _dp_signal_tasks KILL
        _dp_tell_dealer left
    fi
    [[ $_dp_how == setup && $_dp_text ]] && _dp_explain_prepend_script "$status"
    [[ $_dp_user_trap ]] && (eval "$_dp_user_trap"; exit "$status")
    [[ $_dp_how == setup && $status == 0 ]] && status=1
    # Only the chief writes events, and the scheduler may forget how the other replicas ended.
    ((_dp_chief || !status)) || echo "dispatcher: a replica failed with status $status" >>"$_dp_run/logs/$_dp_name.replicas"
    [[ $_dp_how == "done" ]] && ((_dp_replicas && !status)) && : >"$_dp_run/logs/$_dp_name.ok.$_dp_replica"
    ((_dp_chief)) && _dp_keep_job
    _dp_event "exit $_dp_how $status"
    [[ $_dp_tmp ]] && echo bye >&193
    ((_dp_chief)) && _dp_last_words
    # The driver may now retry this job's failed tasks elsewhere, so a requeue must not run them.
    [[ $_dp_how == "done" || $_dp_how == setup ]] && ((!_dp_replicated)) && _dp_release 2>/dev/null
    # Twice, if the watchdog's last word lands in the middle of it.
    [[ -z $_dp_tmp ]] || PATH=$_dp_path rm -rf "$_dp_tmp" 2>/dev/null || PATH=$_dp_path rm -rf "$_dp_tmp"
    exit "$status"
}
