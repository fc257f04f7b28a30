# shellcheck shell=bash disable=SC2154,SC2034,SC2329
# A job of several nodes, whose tasks have shares. Each other node runs this script too, as a *deputy* (deputy.sh): with
# the set-up, slots and a watchdog, but with no dealer and no events of its own. The scheduler carries its input and output.
#
# To deputy K, through the pipe $_dp_tmp/node.K, go NUL-ended words: a task's entry, `!SIGNAL`, `+SLOT` when that slot's
# start has been written, or nothing when there are no more tasks. From it come lines, which a *relay* here hands on. So
# one host alone appends to the job's events.
# $_dp_tmp/working.K exists from the end of its set-up until it has gone.
# Owns, in the dealer: _dp_is_closing, _dp_failures_on, _dp_rests_until, _dp_successes.

_dp_fence_seen_in=5  # Seconds.
_dp_patience_with_node=$_dp_patience  # The job's own grows, as the other nodes' successes end each series.

_dp_start_nodes() {
    local name number=0
    for name in $(_dp_list_other_nodes); do
        number=$((number + 1))
        mkfifo "$_dp_tmp/node.$number" || _dp_die "cannot make a pipe in $_dp_tmp"
        set -m  # As for the watchdog.
        _dp_relay "$number" "$name" <>"$_dp_tmp/node.$number" 192<&- 193<&- &
        disown $!
        set +m
    done
    ((number + 1 >= _dp_nodes)) || _dp_event "warn the job is to use $_dp_nodes nodes, and has found $((number + 1))"
}

# _dp_relay NUMBER NODE. `unended` has each task that has started there: with its last event, if that says `stopped`.
_dp_relay() {
    local word rest ending='' unended=() fence=claims/$_dp_name.${_dp_tmp##*.}.$1
    trap - EXIT
    trap '' TERM HUP USR1 USR2 XCPU INT
    LC_ALL=C
    exec 194<&0
    while [[ -z $ending ]] && IFS=' ' read -r word rest; do
        [[ -d $_dp_tmp ]] || return
        case $word in
            ready) _dp_note "working.$1" ''; _dp_pass_on "ready $1 $rest" ;;
            event) _dp_hand_on "$rest" ;;
            ask) _dp_pass_on "heard $1 $rest" ;;  # By way of the dealer, or it could land within a long entry.
            tell)
                if [[ $rest == left || $rest == stopped\ * ]]; then _dp_send_to_node "$1" ''; _dp_pass_on "closing $1"; fi
                [[ $rest == left ]] || _dp_pass_on "$rest" ;;
        esac
    done < <(_dp_start_deputy "$2" <&194 194<&- 196<&-)
    _dp_after_deputy "$@"
    _dp_pass_on "gone $1"
    rm -f "$_dp_tmp/working.$1"
}

_dp_start_deputy() {
    trap - TERM HUP USR1 USR2 XCPU INT
    export _DP_DEPUTY="$_dp_requeued $fence"
    _dp_run_on_node "$1" "$_dp_run/jobs/${_dp_names[0]}.sh"
}

_dp_pass_on() { [[ -e $_dp_tmp/no-dealer ]] || _dp_tell_dealer "$1"; }

_dp_hand_on() {
    local number=${1#* }
    number=${number%% *}
    case $1 in
        exit\ *) ending=${1#* }; return ;;
        start\ *) unended[number]='' ;;
        end\ * | kept\ *)
            [[ $1 == *[0-9]\ stopped && ! -e $_dp_tmp/stop ]] && unended[number]=$1 && return  # With the job, or the node?
            unset "unended[$number]" ;;
    esac
    _dp_event "$1"
}

_dp_after_deputy() {
    local number
    case $ending in
        'done 0') return ;;
        done\ *) _dp_note failed ''; return ;;
        warned\ * | preempted\ *) _dp_note told "${ending% *}" ;;
        '') _dp_fence_deputy "$1" ;;
        *) [[ -e $_dp_tmp/stop ]] || sleep 1 ;;  # It may only have heard first that the job is ending.
    esac
    if [[ ! -d $_dp_tmp ]]; then
        return
    elif [[ -e $_dp_tmp/stop || -e $_dp_tmp/told ]]; then
        for number in "${!unended[@]}"; do _dp_event "${unended[number]:-end $number 143 0 stopped}"; done
    elif [[ -e $_dp_tmp/working.$1 ]]; then
        _dp_event "warn the node $2 has gone, and the job goes on without it"
        for number in "${!unended[@]}"; do _dp_event "end $number 0 0 lost-node $2"; done
    else
        _dp_event "warn the node $2 takes no tasks, as the script or its set-up failed there; see the job's log"
    fi
}

# The scheduler has lost it, but it may still be at work, and its tasks must not start again beside it.
_dp_fence_deputy() {
    local seconds
    _dp_pass_on "closing $1"
    echo fenced 2>/dev/null >|"$_dp_run/$fence"
    for ((seconds = 0; seconds < (${#unended[@]} ? _dp_fence_seen_in + 2 : 1); seconds++)); do [[ -e $_dp_tmp/stop ]] || sleep 1; done
}

# _dp_send_to_node NUMBER WORD
_dp_send_to_node() { printf '%s\0' "$2" 1<>"$_dp_tmp/node.$1"; }

_dp_send_to_nodes() {
    local pipe
    set +f
    for pipe in "$_dp_tmp"/node.*; do [[ -p $pipe ]] && _dp_send_to_node "${pipe##*.}" "$1"; done
}

_dp_signal_nodes() { _dp_send_to_nodes "!$1"; }

# Once this node's slots are through. One that is still in its set-up has no task, and ends with the job.
_dp_wait_for_nodes() {
    local PATH=$_dp_path looks=0
    _dp_note no-dealer ''
    _dp_send_to_nodes ''
    while compgen -G "$_dp_tmp/working.*" >/dev/null; do
        if ((looks++ < 100)); then sleep 0.03; else sleep 0.5; fi
    done
    [[ ! -e $_dp_tmp/failed ]] || _dp_failed=1
}

# In the dealer.

# With its number and how many GPUs it has, in one word.
_dp_node_is_ready() { _dp_free_cpus[${1% *}]=$_dp_node_cpus _dp_free_gpus[${1% *}]=${1#* }; }

# With its number and a slot's.
_dp_node_is_heard() { _dp_send_to_node "${1% *}" "+${1#* }"; }

_dp_node_is_closing() { _dp_is_closing[$1]=1; }

_dp_node_is_gone() {
    local number
    for number in "${!_dp_node_of[@]}"; do
        ((_dp_node_of[number] == $1)) || continue
        _dp_take_share_back "$number"
        _dp_busy=$((_dp_busy - 1))
        _dp_note failed ''
    done
    unset "_dp_free_cpus[$1]" "_dp_free_gpus[$1]"
}

# A bad node fails its tasks at once, and so would get most of them. After a series of failures it rests until the others
# have had some successes, twice as many after each further failure.
_dp_count_result_of_node() {
    local node=${_dp_node_of[$2]} beyond
    [[ $1 == ok || $1 == kept ]] || _dp_note failed ''
    case $1 in
        ok) _dp_successes=$((_dp_successes + 1)) _dp_failures_on[node]=0 _dp_rests_until[node]=0 ;;
        exit | missing | timeout | background)
            beyond=$((++_dp_failures_on[node] - _dp_patience_with_node))
            [[ $_dp_pool ]] && ((beyond >= 0)) && _dp_rests_until[node]=$((_dp_successes + (1 << (beyond < 20 ? beyond : 20)))) ;;
    esac
}

_dp_node_rests() { ((_dp_is_closing[$1] || _dp_rests_until[$1] > _dp_successes)); }

_dp_has_lost_patience() {
    local node
    for node in "${!_dp_free_cpus[@]}"; do _dp_node_rests "$node" || return 1; done
}
