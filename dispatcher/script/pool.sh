# shellcheck shell=bash disable=SC2154,SC2034,SC2329
# Running the tasks of a pool: the job's own list first, and then those of other jobs. This is part of the dealer.
#
# Only the claim decides who runs a task. The files in pools/ are hints, which any job may overwrite at any time. They
# keep a job from trying claims that are known to be taken. A wrong one can only hide a task until the driver frees it.
#
# Owns, of the lists: _dp_list (the open one's seat), _dp_visited, _dp_first_open, _dp_fruitless, _dp_hinted,
# _dp_has_passed. Of a requeue: _dp_unfinished, _dp_again_as. Of its own tasks: _dp_streak, _dp_patience, _dp_has_heard,
# _dp_began, _dp_timed, _dp_mean, _dp_spread.

_dp_most_fruitless=8  # So many lists without a task that is short enough, and a job looks no further.

# Hooks, which a context without a shared disk replaces. Names are relative to the run's folder.
_dp_get() { _dp_got=''; _dp_is_there "$_dp_run" "$1" && read -r _dp_got 2>/dev/null <"$_dp_run/$1"; }
_dp_put() { printf '%-63s\n' "$2" 2>/dev/null 1<>"$_dp_run/$1"; }

_dp_fetch_file() { _dp_is_there "$_dp_run" "$1"; }
_dp_has_tag() { _dp_is_there "$_dp_run" "tags/$1"; }

# _dp_take_claim NAME [TEXT]: 1 if it is taken, and 2 if it cannot be made. For the void, see engine/loop/pools.py.
_dp_take_claim() {
    { echo "${2:-$_dp_name}" >"$_dp_run/$1"; } 2>/dev/null || { _dp_why_not_claimed "$1"; return; }
    [[ ! -e $_dp_run/$1.void ]]
}

# Whether the claim is there says too little: NFS may remember its absence, and a full disk leaves it empty.
_dp_why_not_claimed() {
    [[ -s $_dp_run/$1 ]] && return 1
    { echo >|"$_dp_run/claims/$_dp_name.probe"; } 2>/dev/null && return 1
    return 2
}

# In a slot, before the task.
_dp_get_ready() {
    local input
    for input in "${_dp_required[@]}"; do _dp_is_there "$_dp_tree" "$input" || _dp_lacks[_dp_i]=$input; done
    for input in "${_dp_wanted[@]}"; do
        _dp_is_there "$_dp_tree" "$input" && continue
        _dp_event "warn the input $input is gone: a task has used it up, or it was purged"
        break
    done
    _dp_wanted=()
}

# Before the user's set-up. It claims nothing, so that no task waits for a set-up that is slow or broken.
_dp_has_work() {
    _dp_fetch_list "$_dp_name" || _dp_die "cannot fetch the task list"
    (
        trap - EXIT
        _dp_take_claim() { ! _dp_get "$1"; }
        _dp_event() { :; }
        _dp_write_hint() { :; }
        _dp_announce() { :; }
        _dp_node_cpus=0
        _dp_has_lost_patience() { return 1; }
        _dp_begin_dealing
        _dp_choose || ((_dp_is_through)) || { ((_dp_is_pipeline)) && _dp_has_waiting_tasks; }
    )
}

_dp_prepare_pool() {
    local word number rest
    set -C  # This is what makes a claim exclusive.
    _dp_list=$_dp_seat _dp_visited=() _dp_first_open=0 _dp_fruitless=0 _dp_hinted=0 _dp_has_passed=0 _dp_again_as=''
    _dp_streak=0 _dp_has_heard=0 _dp_timed=0 _dp_mean=0 _dp_spread=0 _dp_began=()
    _dp_next_number=10000000 _dp_unfinished=()  # Tasks from other lists get numbers beyond any list's.
    ((_dp_requeued)) || return 0
    while read -r _ word number rest; do
        [[ $number == [1-9]* && $number != *[!0-9]* ]] || continue
        case "$word $rest" in
            take\ *) _dp_unfinished[number]=$rest _dp_next_number=$((number + 1)) ;;
            end\ 0\ *\ ok* | kept\ *) unset "_dp_unfinished[$number]" ;;
        esac
    done <"$_dp_run/events/$_dp_name"
}

# Claiming.

_dp_win() {
    ((_dp_position >= _dp_skip_to)) || return
    ((_dp_has_heard && _dp_deadline)) && _dp_is_too_long && return 1
    _dp_take_claim "claims/$_dp_home.$_dp_position" || _dp_after_no_claim $? || return
    # A purge takes a list before the younger claims, whose absence then proves nothing.
    [[ -e $_dp_run/$_dp_list_file ]] || { _dp_last=-1; return 1; }
    _dp_number=$_dp_position _dp_fruitless=0
    _dp_is_its_own_list || _dp_number_taken_task
    ((_dp_position < _dp_hinted + 16)) || _dp_write_hint
    ((!_dp_deadline)) || _dp_note_start
}

_dp_is_its_own_list() { [[ $_dp_list_file == "jobs/$_dp_name.tasks" ]]; }

# Succeeds if the claim is this job's own, from before a requeue. What it had taken from others, its events name.
_dp_after_no_claim() {
    if (($1 == 2)); then
        _dp_cannot_deal "cannot claim a task in $_dp_run/claims: is the disk full?"
        return 1
    fi
    if ((_dp_requeued)) && { [[ $_dp_again_as ]] || _dp_is_its_own_list; } &&
        _dp_get "claims/$_dp_home.$_dp_position" && [[ $_dp_got == "$_dp_name" ]]; then
        _dp_entry="$_dp_entry _dp_required=()"  # It may have used its inputs up.
        return 0
    fi
    _dp_read_hint
    return 1
}

_dp_number_taken_task() {
    _dp_number=${_dp_again_as:-$((_dp_next_number++))}
    [[ $_dp_again_as ]] || _dp_event "take $_dp_number $_dp_home $_dp_position"
}

_dp_is_gone() { (($1 < _dp_skip_to)) || { _dp_get "claims/$_dp_home.$1" && [[ $_dp_got != "$_dp_name" ]]; }; }

_dp_read_hint() {
    _dp_hinted=-16  # Another job is at work on this list, so the next claim is told at once.
    [[ $_dp_list ]] || return
    ((_dp_requeued)) && [[ $_dp_home == "$_dp_name" ]] && return  # It is looking for its own claims.
    _dp_get "pools/$_dp_pool.$_dp_list" || return
    [[ $_dp_got == - ]] && _dp_last=-1
    _dp_is_number "${_dp_got#* }" && _dp_skip_to=${_dp_got#* }
}

_dp_write_hint() {
    ((_dp_has_passed || ${#_dp_first_held[@]})) || [[ $_dp_again_as ]] && return
    [[ $_dp_list ]] || { _dp_write_ready_hint; return; }
    _dp_hinted=$_dp_position
    _dp_put "pools/$_dp_pool.$_dp_list" "$_dp_home $((_dp_position + 1))"
}

_dp_is_number() { [[ $1 == 0 || ($1 == [1-9]* && $1 != *[!0-9]*) ]]; }

# Finding another list.

_dp_next_list() {
    if [[ $_dp_list ]]; then
        _dp_visited[_dp_list]=$_dp_has_passed _dp_fruitless=$((_dp_fruitless + _dp_has_passed))
        ((_dp_has_passed)) || _dp_put "pools/$_dp_pool.$_dp_list" -
    elif ((_dp_has_passed)); then
        _dp_is_behind=1  # See waiting.sh.
    fi
    _dp_list='' _dp_again_as='' _dp_has_passed=0 _dp_last=-1
    _dp_open_unfinished || { ((_dp_fruitless < _dp_most_fruitless)) && _dp_find_list; } ||
        { ((_dp_is_pipeline)) && { _dp_open_ready_task || { ((_dp_is_open)) && _dp_open_fed_task; }; }; }
}

# After a requeue: a task that this job had taken, and was stopped in.
_dp_open_unfinished() {
    local number home position
    for number in "${!_dp_unfinished[@]}"; do
        home=${_dp_unfinished[number]% *} position=${_dp_unfinished[number]#* }
        unset "_dp_unfinished[$number]"
        _dp_is_number "$position" || continue
        if { ((_dp_is_pipeline)) && _dp_open_waiting "$home.$position"; } || { _dp_fetch_list "$home" && _dp_open_list "$home"; }; then
            _dp_again_as=$number _dp_skip_to=$position _dp_last=$position
            return 0
        fi
    done
    return 1
}

# Two tries at random keep the jobs apart. Then in order, from the first list that no job has yet seen to be dry.
_dp_find_list() {
    local count list told=0 is_first=1
    _dp_count_lists
    ((_dp_first_open < count)) || return
    _dp_get "pools/$_dp_pool.first" && _dp_is_number "$_dp_got" && told=$_dp_got
    ((told > _dp_first_open)) && _dp_first_open=$told
    if ((count - _dp_first_open > 2)); then
        for _ in 1 2; do
            _dp_try_list $((_dp_first_open + (RANDOM * 32768 + RANDOM) % (count - _dp_first_open))) && return
        done
    fi
    for ((list = _dp_first_open; list < count; list++)); do
        _dp_try_list "$list" && break
        ((_dp_visited[list])) && is_first=0
        ((is_first)) && _dp_first_open=$((list + 1))
    done
    ((_dp_first_open > told)) && _dp_put "pools/$_dp_pool.first" "$_dp_first_open"
    [[ $_dp_list ]]
}

# Sets the caller's `count`. A job may be through its own list before the driver has offered those of its launch.
_dp_count_lists() {
    while :; do
        count=0
        _dp_get "pools/$_dp_pool" && _dp_is_number "$_dp_got" && count=$_dp_got
        ((count > _dp_seat || SECONDS > 10)) && return
        PATH=$_dp_path sleep 0.1
    done
}

# $_dp_visited holds 0 for a list that is dry, and 1 for one whose other tasks are too long for this job.
_dp_try_list() {
    [[ -z ${_dp_visited[$1]} ]] || return
    _dp_visited[$1]=0
    _dp_get "pools/$_dp_pool.$1" || return
    local home=${_dp_got% *} position=${_dp_got#* }
    _dp_is_number "$position" && [[ $home == d* && $home != *[!a-z0-9-]* ]] || return
    _dp_fetch_list "$home" && _dp_open_list "$home" || return
    _dp_list=$1 _dp_skip_to=$position _dp_hinted=-16
}

# What the job learns from its own tasks.

# A task with checkpoints has -1 for its time: it keeps what it gets done.
_dp_is_too_long() {
    ((_dp_expected >= 0)) || return
    _dp_read_clock
    ((_dp_ms + (_dp_expected ? _dp_expected : _dp_mean + _dp_spread) > _dp_deadline)) && _dp_has_passed=1
}

_dp_note_start() {
    _dp_read_clock
    _dp_began[_dp_number]=$_dp_ms
}

_dp_has_lost_patience() { ((_dp_streak >= _dp_patience)); }

# _dp_count_result HOW NUMBER
_dp_count_result() {
    case $1 in
        ok) _dp_has_heard=1 _dp_patience=$((3 * _dp_streak > _dp_patience ? 3 * _dp_streak : _dp_patience)) _dp_streak=0
            ((_dp_deadline)) && _dp_note_time "$2" ;;
        exit | missing | timeout | background) _dp_has_heard=1 _dp_streak=$((_dp_streak + 1)) ;;
        lost-common | gone-common) _dp_is_through=1 ;;  # Every task would lack it, until the driver sends it again.
    esac
    unset "_dp_began[$2]"
}

# The mean of the tasks' times, and their mean distance from it.
_dp_note_time() {
    _dp_read_clock
    local distance=$((_dp_ms - _dp_began[$1] - _dp_mean))
    _dp_timed=$((_dp_timed < 50 ? _dp_timed + 1 : 50))
    _dp_mean=$((_dp_mean + distance / _dp_timed))
    ((_dp_timed == 1)) || _dp_spread=$((_dp_spread + (${distance#-} - _dp_spread) / _dp_timed))
}
