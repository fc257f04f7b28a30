# shellcheck shell=bash disable=SC2154,SC2034,SC2016
# The steps of main.sh, in the job's main shell.
#
# Owns: _dp_how (what to say if the script ends now), _dp_failed, _dp_requeued, _dp_path (as the job got it), _dp_epoch,
# _dp_text (the user's lines that are being run), _dp_user_trap, _dp_pipefail, _dp_devices, _dp_slot_pids.
# Descriptors: 187 and 188 the dealer's short lists, 189 and 190 those of a deputy, 191 the dealer's tasks, 192 a lock on those, 193 the watchdog's wake-up,
# 194 and 195 a slot's tether, 196 to 198 the dealer's.

_dp_how=setup _dp_failed=0 _dp_requeued=0 _dp_path=$PATH _dp_user_trap='' _dp_tmp='' _dp_text=''
_dp_before_exit=_dp_take_the_exit_trap_back  # See strict.sh.

# The submit ran in the C locale, which is not the tasks' business.
if [[ ${_DP_LC_ALL+set} && ${LC_ALL-} == C ]]; then
    if [[ $_DP_LC_ALL ]]; then LC_ALL=$_DP_LC_ALL; else unset LC_ALL; fi
fi
unset _DP_LC_ALL

_dp_claim_or_leave() {
    set +eu
    _dp_claim && return
    echo "dispatcher: $_dp_name is taken or withdrawn, so this copy runs nothing" >&2
    exit 0
}

# From here on, whatever ends the script also says so.
_dp_say_that_it_has_begun() {
    [[ $EPOCHREALTIME ]] || _dp_epoch=$(($(date +%s) - SECONDS))
    _dp_reach "$_dp_run" "events/$_dp_name"
    [[ -s $_dp_run/events/$_dp_name ]] && _dp_requeued=1
    export DISPATCHER_JOB=$_dp_name
    _dp_event "begin $_dp_id $HOSTNAME"
    ((_dp_replicas)) && _dp_event "replicas $_dp_replicas"
    trap _dp_exit EXIT
    trap '_dp_how=term; exit 143' TERM
    # shellcheck disable=SC2086
    trap '_dp_how=warned; exit 143' $_dp_warnings
}

_dp_open_own_folder() {
    _dp_make_tmp || _dp_die "cannot create a temporary folder in ${TMPDIR:-/tmp} or $_dp_run/logs"
    _dp_errors=$_dp_tmp/errors _dp_said=$_dp_tmp/said
    _dp_open_pipes 2>/dev/null && return
    ulimit -Sn 256 2>/dev/null && _dp_open_pipes && return
    rm -rf "$_dp_tmp"
    _dp_tmp=''
    _dp_die "a job needs 256 open files, and ulimit -n allows $(ulimit -n)"
}

_dp_open_pipes() { exec 192<>"$_dp_tmp/lock" 193<>"$_dp_tmp/wake" 196<>"$_dp_tmp/ended"; }

# In a process group of its own and disowned: it must outlive a kill of this shell's group, and a `wait` in the user's
# set-up must not wait for it.
_dp_start_watchdog() {
    set -m
    _dp_watchdog </dev/null &
    disown $!
    set +m
}

_dp_get_files() {
    _dp_fetch || _dp_die "cannot fetch the job's files"
    _dp_refresh "$_dp_run" "$_dp_run/jobs" "$_dp_run/tags" "$_dp_tree"
    cd "$_dp_tree" || _dp_die "cannot enter $_dp_tree"
    _dp_check_inputs
    REMOTE_ROOT=$_dp_tree
}

# _dp_prepended STATUS: the set-up calls it after prepend_script.
_dp_prepended() {
    set +e
    ((!$1)) || _dp_text_is_valid || exit 2
    ((!$1)) || _dp_warn "$1" prepend_script
}

_dp_text_is_valid() { "$BASH" -O extglob -n -c "$_dp_text" 2>/dev/null; }

_dp_explain_prepend_script() {
    _dp_name_failed_command "$1"
    if ! _dp_text_is_valid; then
        _dp_event "warn prepend_script has a syntax error"
    elif [[ $_dp_failed_command ]]; then
        _dp_event "warn prepend_script: $_dp_failed_command"
    fi
}

# The set-up may have changed options, and put its own traps in the place of ours.
_dp_take_the_shell_back() {
    if [[ -o pipefail ]]; then _dp_pipefail=-o; else _dp_pipefail=+o; fi
    set +eEuCk +o pipefail
    IFS=$' \t\n'
    trap - ERR
    _dp_take_the_exit_trap_back
    trap '_dp_stop term' TERM HUP
    trap 'kill -WINCH "${_dp_slot_pids[@]}" 2>/dev/null' WINCH
    _dp_trap_warnings
    _dp_note_used_up
    _dp_watch_steps
    _dp_how=killed
}

# Also when a line of the set-up has failed. The user's own then runs from ours.
_dp_take_the_exit_trap_back() {
    ((BASH_SUBSHELL == 0)) || return 0
    trap -p EXIT >|"$_dp_tmp/trap"
    IFS= read -r -d '' _dp_user_trap <"$_dp_tmp/trap" || :
    if [[ $_dp_user_trap == *_dp_exit* ]]; then _dp_user_trap=''; fi
    trap _dp_exit EXIT
}

# Tasks see every local from here to _dp_command, so those have the prefix too.
_dp_run_tasks() {
    local _dp_slot _dp_slot_pid
    _dp_slot_pids=()
    ((_dp_gpus)) && _dp_give_each_gpu_its_slots
    ((_dp_node_gpus)) && _dp_count_devices
    exec 191< <(_dp_deal) || _dp_die "cannot start the dealer"
    printf x >&192
    for ((_dp_slot = 0; _dp_slot < _dp_slots; _dp_slot++)); do
        { _dp_run_slot; _dp_leave_slot $?; } &
        _dp_slot_pids[_dp_slot]=$!
    done
    _dp_note slots "${_dp_slot_pids[*]}"
    for _dp_slot_pid in "${_dp_slot_pids[@]}"; do
        _dp_wait "$_dp_slot_pid"
        ((_dp_code == 0)) || _dp_failed=1
    done
    _dp_wait_for_nodes
    [[ -e $_dp_tmp/dealt ]] || _dp_failed=1  # The dealer was killed, or a slot left early.
    if [[ -e $_dp_tmp/stop || -e $_dp_tmp/told ]]; then exit 143; fi
}

_dp_give_each_gpu_its_slots() {
    _dp_find_devices "$_dp_gpus"
    ((_dp_gpus <= ${#_dp_devices[@]})) || _dp_gpus=${#_dp_devices[@]}
    _dp_slots=$((_dp_slots * _dp_gpus))
}

_dp_count_devices() {
    _dp_find_devices "$_dp_node_gpus"
    ((_dp_node_gpus <= ${#_dp_devices[@]})) || _dp_node_gpus=${#_dp_devices[@]}
}

# _dp_find_devices COUNT: sets $_dp_devices to those that the job was given, or else to the first so many.
_dp_find_devices() {
    local number
    # shellcheck disable=SC2206
    _dp_devices=(${CUDA_VISIBLE_DEVICES//,/ })
    ((${#_dp_devices[@]})) || for ((number = 0; number < $1; number++)); do _dp_devices[number]=$number; done
}

# The driver takes a script that has begun and not ended for a failure, whatever stopped it.
_dp_run_append_script() {
    local _dp_status
    [[ $_dp_append_script ]] && ((!_dp_failed)) || return 0
    [[ $_dp_is_strict ]] && _dp_event "append it did not come to its end"
    (cd "$_dp_tree" || exit; eval "$_dp_append_script")
    _dp_status=$?
    if [[ -z $_dp_is_strict ]]; then
        ((!_dp_status)) || _dp_warn "$_dp_status" append_script
    elif ((_dp_status)); then
        _dp_name_failed_command "$_dp_status"
        _dp_event "append ${_dp_failed_command:-it ended with status $_dp_status}"
        _dp_failed=1
    else
        _dp_event "append "
    fi
}

_dp_finish() {
    _dp_how="done"
    exit "$_dp_failed"
}

# The trap on EXIT.
_dp_exit() {
    local status=$?
    trap '' TERM USR1 USR2 XCPU INT
    set +euCk +o pipefail
    trap - ERR
    [[ $_dp_tmp ]] && _dp_end_tasks
    [[ $_dp_how == setup && $_dp_text ]] && _dp_explain_prepend_script "$status"
    [[ $_dp_user_trap ]] && (eval "$_dp_user_trap"; exit "$status")
    [[ $_dp_how == setup && $status == 0 ]] && status=1
    _dp_leave_replicas_word "$status"
    ((_dp_chief)) && _dp_keep_job
    _dp_event "exit $_dp_how $status"
    [[ $_dp_tmp ]] && echo bye >&193
    ((_dp_chief)) && _dp_send_last_events
    _dp_must_not_run_again && _dp_release 2>/dev/null
    # Twice, if the watchdog's last word lands in the middle of it.
    [[ -z $_dp_tmp ]] || PATH=$_dp_path rm -rf "$_dp_tmp" 2>/dev/null || PATH=$_dp_path rm -rf "$_dp_tmp"
    exit "$status"
}

_dp_end_tasks() {
    [[ -s $_dp_tmp/told ]] && read -r _dp_how <"$_dp_tmp/told"
    [[ -s $_dp_tmp/stop ]] && read -r _dp_how <"$_dp_tmp/stop"
    _dp_signal_tasks KILL
    _dp_tell_dealer left
}

# _dp_leave_replicas_word STATUS. Only the chief writes events, and the scheduler may forget how the others ended.
_dp_leave_replicas_word() {
    if (($1 && !_dp_chief)); then
        echo "dispatcher: a replica failed with status $1" >>"$_dp_run/logs/$_dp_name.replicas"
    elif ((!$1 && _dp_replicas)) && [[ $_dp_how == "done" ]]; then
        : >"$_dp_run/logs/$_dp_name.ok.$_dp_replica"
    fi
}

# The script has ended by itself, so the driver may retry its failed tasks elsewhere.
_dp_must_not_run_again() { [[ $_dp_how == "done" || $_dp_how == setup ]] && ((!_dp_replicated)); }
