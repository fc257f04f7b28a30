# shellcheck shell=bash disable=SC2154,SC2034
# The dealer: a process between a job's list and its slots, for a job that must choose what to start next.
# shares.sh makes it fit tasks into the node, and pool.sh makes it claim them and go on to other jobs' lists.
#
# It writes a task on the slots' pipe (198 here, 191 there) only when a slot is free, and hears on 196 how each ended.
# 197 is the list that it is reading.

_dp_has_dealer=1 _dp_node_cpus=0 _dp_next_entry=_dp_read_entry _dp_streak=0 _dp_patience=1
_dp_may_sprint=0 _dp_sprint_from=''

# Hooks, which pool.sh replaces.
_dp_next_list() { return 1; }
_dp_prepare_pool() { :; }
_dp_win() { _dp_number=$_dp_position; }
_dp_is_gone() { return 1; }
_dp_count_result() { :; }
_dp_get_ready() { :; }

_dp_open_dealers_pipe() { { [[ -p $_dp_tmp/ended ]] || mkfifo "$_dp_tmp/ended"; } && exec 196<>"$_dp_tmp/ended"; }
_dp_open_tasks() { exec 191< <(_dp_deal); }
_dp_tell_dealer() { echo "$1" >&196; }

# In a slot. Fails if what the dealer has sent is no task.
_dp_take_dealt_task() {
    [[ $_dp_sprint_from ]] && { _dp_begin_sprint; return 1; }
    _dp_get_ready
    return 0
}

# In the watchdog. A slot that was killed has told nobody, and the others would wait for it for ever.
_dp_watch_slots() {
    local pids=() slot
    read -r -a pids 2>/dev/null <"$_dp_tmp/slots"
    for slot in "${!pids[@]}"; do
        if kill -0 "${pids[slot]}" 2>/dev/null || [[ -e $_dp_tmp/left.$slot || ! -e $_dp_tmp/slots ]]; then continue; fi
        _dp_note "left.$slot" ''
        _dp_stop killed
        _dp_tell_dealer left
        printf x >&192
    done
}

# As in slot.sh, what runs for each task is kept short, and leaves rare cases to other functions.
_dp_deal() {
    exec 198>&1 >&2
    trap - EXIT
    LC_ALL=C
    _dp_begin_dealing
    ((_dp_node_cpus)) && _dp_prepare_shares
    while :; do
        while ((_dp_busy < _dp_slots && _dp_streak < _dp_patience)) && _dp_choose; do
            ((_dp_busy++, _dp_node_cpus)) && _dp_give_share
            printf '%s _dp_i=%s\0' "$_dp_entry" "$_dp_number" >&198
        done
        ((_dp_busy)) || break
        read -r -u 196 _dp_word _dp_ended
        [[ $_dp_word == left ]] && return
        [[ $_dp_ended ]] || continue  # The watchdog only says to look for new lists.
        ((_dp_busy--, _dp_node_cpus)) && _dp_take_share_back "$_dp_ended"
        [[ $_dp_word$_dp_streak$_dp_deadline == ok00 ]] || _dp_count_result "$_dp_word" "$_dp_ended"
        ((_dp_may_sprint)) && _dp_consider_sprint
    done
    ((_dp_streak < _dp_patience)) || _dp_event "sick ${_dp_node:-unknown}"
}

_dp_begin_dealing() {
    _dp_busy=0 _dp_is_through=0 _dp_first_held=() _dp_count=0
    _dp_open_list "$_dp_name" || _dp_cannot_deal "cannot read the task list"
    _dp_prepare_pool
}

_dp_open_list() {
    _dp_last=-1
    { exec 197<"$_dp_run/jobs/$1.tasks"; } 2>/dev/null || return
    _dp_home=$1 _dp_count=0 _dp_skip_to=0 _dp_last=1000000000
}

# Sets $_dp_entry and $_dp_number to the task that is to start now, or fails.
_dp_choose() {
    [[ -e $_dp_tmp/stop ]] && return 1
    until ((_dp_is_through)); do
        if $_dp_next_entry; then _dp_win && return; else ((!_dp_node_cpus)) && _dp_next_list || return; fi
    done
    return 1
}

_dp_read_entry() {
    while ((_dp_count <= _dp_last)) && read -r -d '' -u 197 _ _dp_expected _dp_task_cpus _dp_task_gpus _ _dp_entry; do
        _dp_position=$((_dp_count++))
        ((_dp_position < _dp_skip_to)) || return 0
    done
    return 1
}

# The tasks that are running finish, and the job then ends as one whose set-up has failed.
_dp_cannot_deal() {
    echo "dispatcher: $1" >&2
    _dp_event "warn $1"
    _dp_note told setup
    _dp_is_through=1
}
