# shellcheck shell=bash disable=SC2154,SC2034,SC2329
# What is different on the other nodes of a job: see nodes.sh. Words come in on descriptor 189, and lines go out on 190.

_dp_become_deputy() {
    exec 189<&0 190>&1 >&2 </dev/null
    _dp_was_requeued=${_DP_DEPUTY% *} _dp_fence=${_DP_DEPUTY#* } _dp_append_script=''
    unset _DP_DEPUTY

    _dp_claim() { :; }
    _dp_release() { :; }
    _dp_has_work() { :; }
    _dp_find_deadline() { _dp_warn_before=0 _dp_deadline=0; }
    _dp_start_nodes() { _dp_requeued=$_dp_was_requeued; }
    _dp_wait_for_nodes() { :; }
    _dp_tell_dealer() { [[ $1 == look ]] || echo "tell $1" >&190; }

    # Once its tasks are killed, nothing is left to listen for.
    _dp_signal_nodes() {
        local pid
        [[ $1 == KILL ]] && read -r pid 2>/dev/null <"$_dp_tmp/reader" && : >|"$_dp_tmp/reader" && kill -KILL "$pid" 2>/dev/null
    }

    _dp_give_up() { _dp_set_stop killed; _dp_signal_tasks KILL; }

    # The watchdog calls this every second.
    _dp_send_events() {
        ((SECONDS < _dp_next_look)) && return
        _dp_next_look=$((SECONDS + _dp_fence_seen_in))
        _dp_is_there "$_dp_run" "$_dp_fence" && _dp_give_up
    }

    # Several processes write, and a pipe keeps a line whole only up to 4,096 bytes. Only `wrote` can be longer.
    _dp_event() {
        local LC_ALL=C text=${1//[$'\n\r\001']/ }
        case $text in
            begin\ * | alive\ * | replicas\ * | expired\ *) return ;;
            wrote\ *) ((${#text} < 4000)) || return 0 ;;
        esac
        printf 'event %s\n' "${text:0:4000}" >&190
    }

    # A line can be lost with the node, and a task that had begun unknown to the driver would not start afresh.
    _dp_announce_start() {
        local PATH=$_dp_path heard=$_dp_tmp/heard.$_dp_slot
        rm -f "$heard"
        _dp_event "start $_dp_i $HOSTNAME"
        echo "ask $_dp_slot" >&190
        until [[ -e $heard || -e $_dp_tmp/dealt || ! -d $_dp_tmp ]] || _dp_is_stopping; do sleep 0.01; done
        [[ -e $heard ]] || _dp_end=stopped _dp_stopped=1
    }

    _dp_deal() {
        local word
        trap - EXIT
        trap '' TERM HUP USR1 USR2 XCPU INT
        unset TMOUT
        # shellcheck disable=SC2016
        "$BASH" -c 'echo $PPID' >|"$_dp_tmp/reader"
        echo "ready $_dp_node_gpus" >&190
        exec 190>&-
        while IFS= read -r -d '' -u 189 word; do
            case $word in
                '') _dp_note dealt ''; exec >&- ;;
                +*) _dp_note "heard.${word#+}" '' ;;
                !KILL) _dp_give_up ;;
                !TERM) _dp_is_being_ended || _dp_stop term ;;
                !*) [[ -e $_dp_tmp/stop ]] || { _dp_set_stop warned; _dp_signal_tasks "${word#!}"; } ;;
                *) [[ -e $_dp_tmp/dealt ]] || printf '%s\0' "$word" ;;
            esac
        done
        [[ -d $_dp_tmp ]] && _dp_give_up  # It is cut off from its job.
    }
}

[[ -z $_DP_DEPUTY ]] || _dp_become_deputy
