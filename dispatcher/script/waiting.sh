# shellcheck shell=bash disable=SC2154,SC2034,SC2329
# The tasks of a pool that come after others. This is part of the dealer, and needs no driver.
#
# Such a task has a place at the end of a job's list, and its entry in waiting/. Nobody looks at it until one of its
# producers has finished. That one's job then sees whether all have, and *announces* it: claims/POOL.ready.N, with the
# next free N, names it. Each writes its tag before it looks for the others', so the last two cannot both miss it.
# Jobs go through those files when the lists are dry. One task may be announced twice, and its claim decides as ever.
#
# render.py sets _dp_linger, and _dp_first_waiting and _dp_last_waiting, the places in this job's own list.
# Owns: _dp_tags (by the task's number), _dp_ready_at, _dp_told, _dp_is_behind, _dp_is_offered, _dp_alarm, _dp_pause,
# _dp_idle_since.

_dp_ready_at=0 _dp_told=0 _dp_is_behind=0 _dp_is_offered=0 _dp_tags=() _dp_pause=0 _dp_idle_since=''
_dp_longest_pause=1000  # In hundredths of a second.

_dp_note_dealt() {
    local head=${_dp_entry:0:200}
    head=${head#* _dp_tag=}
    _dp_tags[_dp_number]=${head%% *} _dp_pause=0 _dp_idle_since=''
}

# _dp_wake_consumers HOW NUMBER
_dp_wake_consumers() {
    local tag=${_dp_tags[$2]}
    unset "_dp_tags[$2]"
    _dp_pause=0
    [[ $1 == ok || $1 == kept || $1 == revoked ]] || ((_dp_is_open)) || _dp_linger=0  # The driver may need its end to judge that.
    if [[ $1 == ok ]] || { [[ $1 == kept ]] && _dp_has_tag "$tag"; }; then _dp_announce "$tag"; fi
}

# _dp_announce TAG or JOB. A line of its file has a task, and a `+` if that has other producers too.
_dp_announce() {
    local task has_others
    _dp_fetch_file "waiting/$_dp_pool.$1" || return 0
    while read -r -u 188 task has_others; do
        if [[ -z $has_others ]] || _dp_is_ready "$task"; then _dp_add_to_ready "$task"; fi
    done 188<"$_dp_run/waiting/$_dp_pool.$1"
}

# The tags are hashes, and sorted. So whatever the order in which thousands finish, one that is lacking comes early.
_dp_is_ready() {
    local tag
    _dp_fetch_file "waiting/$1.after" || return
    while read -r -u 187 tag; do _dp_has_tag "$tag" || return; done 187<"$_dp_run/waiting/$1.after"
}

_dp_add_to_ready() {
    _dp_get "pools/$_dp_pool.told" && _dp_is_number "$_dp_got" && ((_dp_got > _dp_told)) && _dp_told=$_dp_got
    until _dp_take_claim "claims/$_dp_pool.ready.$_dp_told" "$1"; do
        (($? == 1)) || return
        _dp_told=$((_dp_told + 1))
    done
    _dp_told=$((_dp_told + 1))
    _dp_put "pools/$_dp_pool.told" "$_dp_told"
}

# Opens the next task that has been announced and not claimed, as a list of one.
_dp_open_ready_task() {
    local task
    ((_dp_is_offered)) || _dp_see_whether_offered
    _dp_get "pools/$_dp_pool.taken" && _dp_is_number "$_dp_got" && ((_dp_got > _dp_ready_at)) && _dp_ready_at=$_dp_got
    while :; do
        if _dp_get "claims/$_dp_pool.ready.$_dp_ready_at"; then
            task=$_dp_got _dp_ready_at=$((_dp_ready_at + 1))
            [[ $task == d* && $task != *[!a-z0-9.-]* ]] && ! _dp_get "claims/$task" && _dp_open_waiting "$task" && return
        elif [[ -e $_dp_run/claims/$_dp_pool.ready.$_dp_ready_at && -e $_dp_run/claims/$_dp_pool.ready.$((_dp_ready_at + 1)) ]]; then
            _dp_ready_at=$((_dp_ready_at + 1)) _dp_is_behind=1  # Its writer has died, or is slow and will read it itself.
        else
            return 1
        fi
    done
}

# The driver names the tasks whose producers had finished before their jobs could know of them.
_dp_see_whether_offered() {
    _dp_get "pools/$_dp_pool" && _dp_is_number "$_dp_got" && ((_dp_got > _dp_seat)) || return 0
    _dp_is_offered=1
    _dp_announce "$_dp_name"
}

# _dp_open_waiting HOME.POSITION
_dp_open_waiting() {
    _dp_fetch_file "waiting/$1" && { exec 197<"$_dp_run/waiting/$1"; } 2>/dev/null || return
    _dp_home=${1%.*} _dp_list_file=waiting/$1 _dp_count=${1##*.} _dp_skip_to=0 _dp_last=${1##*.} _dp_hinted=-16
}

# Not if this job has left one for the others.
_dp_write_ready_hint() {
    ((_dp_is_behind)) && return
    ((!_dp_ready_at)) || _dp_put "pools/$_dp_pool.taken" "$_dp_ready_at"
    ((!_dp_is_open)) || _dp_write_fed_hint
}

# Lingering.

# The driver deals the stages out like cards. So about as many jobs stay as the stages to come can use.
_dp_has_waiting_tasks() {
    if ((_dp_is_open)) && ! _dp_is_released; then return 0; fi
    while ((_dp_last_waiting >= _dp_first_waiting)) && _dp_get "claims/$_dp_name.$_dp_last_waiting"; do
        _dp_last_waiting=$((_dp_last_waiting - 1))
    done
    ((_dp_last_waiting >= _dp_first_waiting))
}

# If the job has room for a task, another job may make one ready.
_dp_will_look_again() {
    local left=$_dp_longest_pause
    _dp_cancel_alarm
    ((_dp_busy < _dp_slots * _dp_nodes && !_dp_is_through)) && [[ ! -e $_dp_tmp/stop ]] && ! _dp_has_lost_patience || return
    if ((!_dp_busy)); then
        _dp_read_clock
        left=$(((${_dp_idle_since:=$_dp_ms} + 1000 * _dp_linger - _dp_ms) / 10))
        ((left > 0 && (!_dp_deadline || _dp_ms + 20 * _dp_pause + 2000 < _dp_deadline))) && _dp_has_waiting_tasks || return
    fi
    _dp_pause=$((_dp_pause < _dp_longest_pause ? _dp_pause * 5 / 4 + 2 : _dp_pause))
    _dp_ring_after $((_dp_pause < left ? _dp_pause : left)) </dev/null >/dev/null 2>&1 191<&- 197<&- 198>&- &
    _dp_alarm=$!
}

# _dp_ring_after HUNDREDTHS. A `read` that times out could lose a part of a line, so the dealer has no clock of its own.
_dp_ring_after() {
    local PATH=$_dp_path hundredths=$((100 + $1 % 100))
    trap 'kill $! 2>/dev/null; exit' TERM
    sleep "$(($1 / 100)).${hundredths#1}" &
    wait $! || sleep 1
    _dp_tell_dealer look
}
