# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# The dealer: the process between a job's list and its slots. Whenever a slot is free, it chooses the next task.
#
# pool.sh claims tasks and finds other jobs' lists; alone.sh is for a pool of one. shares.sh fits tasks into the node,
# and waiting.sh has the tasks that come after others.
# It writes a task on the slots' pipe (198 here, 191 there), and hears on 196 how each ended. 197 is the open list.
#
# Owns: _dp_busy, _dp_is_through, _dp_at (the node). Of the open list: _dp_home, _dp_list_file, _dp_count, _dp_skip_to, _dp_last. Of the entry
# at hand: _dp_entry, _dp_position, _dp_number, _dp_expected, _dp_task_cpus, _dp_task_gpus.

_dp_deal() {
    local how number
    exec 198>&1 >&2
    trap - EXIT
    LC_ALL=C
    _dp_begin_dealing
    while :; do
        while ((_dp_busy < _dp_slots * _dp_nodes)) && _dp_choose; do
            ((_dp_node_cpus)) && _dp_give_share
            ((_dp_is_pipeline)) && _dp_note_dealt
            _dp_busy=$((_dp_busy + 1)) _dp_entry="$_dp_entry _dp_i=$_dp_number"
            if ((_dp_at)); then _dp_send_to_node "$_dp_at" "$_dp_entry"; else printf '%s\0' "$_dp_entry" >&198; fi
        done
        ((_dp_is_pipeline)) && _dp_will_look_again || ((_dp_busy)) || break
        read -r -u 196 how number
        case $how in
            left) _dp_cancel_alarm; return ;;
            ready | heard | closing | gone) "_dp_node_is_$how" "$number" ;;
            *) [[ -z $number ]] || _dp_after_task "$how" "$number" ;;  # The watchdog only says to look for new lists.
        esac
    done
    _dp_cancel_alarm
    if _dp_has_lost_patience; then _dp_event "sick ${_dp_node:-unknown}"; fi
    _dp_note dealt ''
}

_dp_after_task() {
    _dp_busy=$((_dp_busy - 1))
    ((_dp_nodes > 1)) && _dp_count_result_of_node "$@"
    ((_dp_node_cpus)) && _dp_take_share_back "$2"
    ((_dp_is_pipeline)) && _dp_wake_consumers "$@"
    _dp_count_result "$@"
}

_dp_cancel_alarm() { [[ -z $_dp_alarm ]] || kill "$_dp_alarm" 2>/dev/null; _dp_alarm=''; }

# From any process of the job.
_dp_tell_dealer() { echo "$1" >&196; }

_dp_begin_dealing() {
    _dp_alarm='' _dp_busy=0 _dp_at=0 _dp_is_through=0 _dp_count=0
    _dp_open_list "$_dp_name" || _dp_cannot_deal "cannot read the task list"
    _dp_prepare_pool
    if ((_dp_node_cpus)); then _dp_prepare_shares; fi
}

# _dp_open_list JOB. It is read as tasks start: a shell that held all of it would be slow to fork.
_dp_open_list() {
    _dp_last=-1
    _dp_is_there "$_dp_run" "jobs/$1.tasks" || return
    { exec 197<"$_dp_run/jobs/$1.tasks"; } 2>/dev/null || return
    _dp_home=$1 _dp_list_file=jobs/$1.tasks _dp_count=0 _dp_skip_to=0 _dp_last=1000000000
}

# Sets $_dp_entry and $_dp_number to the task that is to start now, or fails.
_dp_choose() {
    if [[ -e $_dp_tmp/stop ]] || _dp_has_lost_patience; then return 1; fi
    until ((_dp_is_through)); do
        if ((_dp_node_cpus)); then _dp_fitting_entry || return; else _dp_next_entry || return; fi
        _dp_win && return
    done
    return 1
}

# Of this list, or of the next.
_dp_next_entry() {
    until _dp_read_entry; do _dp_next_list || return; done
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
