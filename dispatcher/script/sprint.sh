# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# For a tiny task, asking the dealer costs a quarter as much again. So in a pool on a shared disk, a job's only slot may
# sprint: it goes down the job's own list and claims each task itself, until anything calls for a decision.

_dp_may_sprint=1 _dp_sprint_read=''

# In the dealer, after each task.
_dp_consider_sprint() {
    local word seconds number
    ((SECONDS == _dp_second)) || _dp_second=$SECONDS _dp_quick=0
    ((++_dp_quick >= 4 && !(_dp_has_passed || _dp_streak || _dp_requeued || _dp_is_through) && _dp_last >= 0)) || return
    [[ $_dp_home == "$_dp_name" ]] || return
    _dp_quick=0
    printf '_dp_sprint_from=%s\0' $((_dp_count > _dp_skip_to ? _dp_count : _dp_skip_to)) >&198
    while read -r -u 196 word number seconds && [[ $word == look ]]; do :; done
    [[ $word == left ]] && exit
    _dp_skip_to=$number
    ((_dp_deadline)) && _dp_read_clock && _dp_began[number]=$((_dp_ms - 1000 * seconds))
    _dp_count_result "$word" "$number"
}

# The rest is the slot's.
_dp_begin_sprint() {
    [[ $_dp_sprint_read ]] || { exec 197<"$_dp_run/jobs/$_dp_name.tasks"; _dp_sprint_read=0; } 2>/dev/null
    while ((_dp_sprint_read < _dp_sprint_from)) && read -r -d '' -u 197 _; do ((_dp_sprint_read++)); done
    _dp_sprint_at=$_dp_sprint_from _dp_sprint_from='' _dp_sprinting=1 _dp_end=kept _dp_lap_began=$SECONDS
    _dp_sprint_until=$((_dp_lifetime ? _dp_lifetime - 10 : 1 << 30))
    set -C  # For the claims. So whatever a slot writes over, it writes with >|.
}

# Takes the next task, or fails. One that is expected to take a second or more is for the dealer.
_dp_sprint_on() {
    [[ ($_dp_end == ok || $_dp_end == kept) && ! -e $_dp_tmp/stop ]] &&
        ((SECONDS - _dp_lap_began < 2 && SECONDS < _dp_sprint_until && !_dp_stopped)) &&
        IFS= read -r -d '' -u 197 _dp_next && ((++_dp_sprint_read)) && [[ $_dp_next != ': '[1-9][0-9][0-9][0-9]* ]] &&
        _dp_take_claim "claims/$_dp_name.$_dp_sprint_at" && [[ -e $_dp_run/jobs/$_dp_name.tasks ]] ||
        { _dp_end_sprint; return 1; }
    ((++_dp_sprint_at % 16)) || _dp_put "pools/$_dp_pool.$_dp_seat" "$_dp_name $_dp_sprint_at"
    _dp_lap_began=$SECONDS
    eval "$_dp_next"
    [[ -e $_dp_tree/$_dp_required && -z ${_dp_required[1]}$_dp_wanted ]] || _dp_get_ready
    return 0
}

# It tells the dealer how its last task ended, where it has got to, and how long that task took.
_dp_end_sprint() {
    _dp_sprinting=0
    set +C
    echo "${_dp_end%% *} $_dp_sprint_at $((SECONDS - _dp_lap_began))" >&196
}
