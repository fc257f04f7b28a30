# shellcheck shell=bash disable=SC2154
# The process beside the runner that keeps time, heeds the driver, and outlives a kill of the main shell.
#
# Owns: _dp_looks_until_forgotten, _dp_first_seen.

_dp_main_is_alive() {
    local line
    kill -0 $$ 2>/dev/null || return
    read -r line 2>/dev/null <"/proc/$$/stat"
    [[ ${line##*) } != Z* ]]
}

# Enforces time-outs and the driver's orders, and ends the tasks if the main shell is killed.
_dp_watchdog() {
    local word step orders=0 beat=0 alive=30 stopping='' awake=$SECONDS clock=$SECONDS running=0 unclaimed=0
    trap '' TERM HUP USR1 USR2 XCPU INT
    trap - EXIT
    # See _dp_await_late_signal. In a slot, a trap could make `wait` lose a task's exit code.
    trap ': 2>/dev/null >"$_dp_tmp/continued"; _dp_looks_until_forgotten=3' CONT
    until read -r -t 1 -u 193 word && [[ $word == bye ]]; do
        # `clock` cannot go back, as SECONDS can. `running` leaves out the time in which the job was suspended.
        step=$((SECONDS < awake ? 1 : SECONDS - awake)) awake=$SECONDS
        clock=$((clock + step)) running=$((running + (step > 3 ? 1 : step)))
        ((_dp_looks_until_forgotten && !--_dp_looks_until_forgotten)) && rm -f "$_dp_tmp/continued"
        [[ $word == steps ]] && _dp_listen_to_steps
        if ! _dp_main_is_alive; then
            _dp_stop killed
            read -r -t 1 -u 193
            _dp_signal_tasks KILL
            _dp_tell_dealer left
            _dp_event "exit killed 137"
            _dp_send_events
            _dp_remove_tmp_after_slots
            return
        fi
        # The main shell removes them itself after its "bye", which may have come since the last read.
        [[ -e $_dp_tmp/lock ]] || read -r -t 0 -u 193 || _dp_restore_tmp
        if ((clock >= orders)); then
            # Seldom once the job is under way: thousands of jobs may share the file system.
            orders=$((clock + (clock < 60 ? 1 : 15)))
            _dp_fetch_orders
            _dp_refresh "$_dp_run" "$_dp_run/claims"
            read -r word 2>/dev/null <"$_dp_run/claims/$_dp_name"
            [[ $word == fenced ]] && _dp_halt term
            # Nobody knows of this job any more, so its tasks may be started again. A disk may be away for a moment.
            if _dp_claim_is_gone; then ((unclaimed++)) && _dp_halt killed; orders=$clock; else unclaimed=0; fi
            _dp_watch_tasks 1
            _dp_watch_slots
            _dp_watch_checkpoints "$clock"
        else
            _dp_watch_tasks 0
            _dp_is_being_ended && _dp_watch_checkpoints "$clock"
        fi
        ((_dp_warn_before && clock >= _dp_lifetime)) && _dp_warn_tasks
        ((_dp_walltime && clock > _dp_walltime)) && _dp_halt walltime
        # After a warning, tasks have until the scheduler ends the job.
        if _dp_is_being_ended; then
            ((clock - ${stopping:=$clock} < _dp_kill_after)) || _dp_signal_tasks KILL
        fi
        if ((clock >= beat)); then
            beat=$((clock + 60))
            # If the job dies without a word, this is how long it is known to have cost.
            ((clock < alive)) || { _dp_event "alive $clock"; alive=$((clock + clock / 20)); }
            ((clock < 60)) || touch -c "$_dp_run/claims/$_dp_name" 2>/dev/null  # Against a purge by age.
            _dp_tell_dealer look
            echo "$_dp_tmp" 2>/dev/null >"$_dp_run/logs/$_dp_name.beat"
        fi
        _dp_send_events
        # The time that those calls took is no suspension.
        step=$((SECONDS < awake ? 0 : SECONDS - awake)) awake=$SECONDS
        clock=$((clock + step)) running=$((running + step))
    done
    : 2>/dev/null >"$_dp_tmp/watchdog-gone"
}

# The slots outlive the main shell, and must first have seen that the job is stopping.
_dp_remove_tmp_after_slots() {
    local tries
    for ((tries = 0; tries < 30; tries++)); do
        compgen -G "$_dp_tmp/slot.*" >/dev/null || { PATH=$_dp_path rm -rf "$_dp_tmp"; return; }
        read -r -t 1 -u 193
    done
}

# A task or a cleaner has removed the runner's files. The pipes are still open, and each slot writes its file again.
_dp_restore_tmp() {
    _dp_event "warn something removed the runner's own files from ${_dp_tmp%/*}; they were made again"
    _dp_note lock ''
    kill -WINCH $$
}

_dp_halt() {
    _dp_is_being_ended && return
    _dp_note stop "$1"
    [[ $1 == walltime ]] && _dp_event "expired $_dp_walltime"  # The scheduler may kill the job before its tasks have ended.
    kill -TERM $$
}

_dp_watch_tasks() {
    local file pid number tag why since
    for file in "$_dp_tmp"/slot.*; do
        if ! read -r pid number tag 2>/dev/null <"$file" || ((!pid)); then continue; fi
        if read -r why since 2>/dev/null <"$_dp_tmp/why.$tag"; then
            ((clock - since < 5)) || kill -KILL -- "-$pid" 2>/dev/null
            continue
        fi
        why=
        ((_dp_timeout && running - ${_dp_first_seen[number]:=$running} > _dp_timeout)) && why="timeout"
        (($1)) && _dp_is_revoked "$tag" "$number" && why=revoked
        if [[ $why ]]; then
            _dp_note "why.$tag" "$why $clock"
            _dp_signal_group TERM "$pid"
        fi
    done
}

# A slot that was killed has told nobody, and the others would wait for it for ever.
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
