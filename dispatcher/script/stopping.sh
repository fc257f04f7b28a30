# shellcheck shell=bash disable=SC2154,SC2034
# How a job is told to stop, and how it tells its tasks. A task that was told is no success, whatever it exits with.
#
# $_dp_tmp/stop holds the reason once the job is stopping. $_dp_tmp/slot.N names the task in each slot.
# Owns: _dp_tmp, _dp_warnings, _dp_own_SIGNAL, and in a slot _dp_stopped.

# Schedulers send these ahead of a job's end, so that programs can save their work.
_dp_warnings='USR1 USR2 XCPU INT'
_dp_kill_after=20  # Seconds from SIGTERM to SIGKILL.
_dp_long_step=10 _dp_late_by=0.2  # See _dp_await_late_signal.

# The runner's own folder. Its name is hidden from a task's `rm -rf $TMPDIR/*`, and it keeps some room in reserve.
_dp_make_tmp() {
    _dp_tmp=$(mktemp -d "${TMPDIR:-/tmp}/.dispatcher.XXXXXX" 2>/dev/null) && _dp_furnish_tmp && return
    [[ $_dp_tmp ]] && rm -rf "$_dp_tmp"
    _dp_tmp=$_dp_run/logs/.dispatcher.$$$RANDOM
    mkdir -m 700 "$_dp_tmp" && _dp_furnish_tmp
}

_dp_furnish_tmp() {
    { printf '%65536s' '' >"$_dp_tmp/reserve" && mkfifo "$_dp_tmp/lock" "$_dp_tmp/wake" "$_dp_tmp/ended"; } 2>/dev/null
}

# _dp_note NAME TEXT: write one of the runner's own files, even if the disk has filled up or a cleaner has been by.
_dp_note() {
    { echo "$2" >|"$_dp_tmp/$1"; } 2>/dev/null && return
    PATH=$_dp_path rm -f "$_dp_tmp/reserve"
    [[ -d $_dp_tmp ]] || PATH=$_dp_path mkdir -m 700 "$_dp_tmp"
    echo "$2" >|"$_dp_tmp/$1" || _dp_event "warn the runner cannot write in $_dp_tmp"
}

# The first reason stays, unless it was only a warning.
_dp_set_stop() {
    local reason=''
    [[ -s $_dp_tmp/stop ]] && read -r reason <"$_dp_tmp/stop"
    [[ $reason && $reason != warned ]] || _dp_note stop "$1"
}

_dp_is_stopping() { ((_dp_stopped)) || [[ -e $_dp_tmp/stop ]]; }

# After a mere warning, it may have a long time yet.
_dp_is_being_ended() {
    local reason
    read -r reason 2>/dev/null <"$_dp_tmp/stop" && [[ $reason != warned ]]
}

_dp_stop() {
    _dp_set_stop "$1"
    _dp_signal_tasks TERM
    _dp_tell_dealer look  # It may be lingering.
}

_dp_signal_tasks() {
    local file pid rest
    set +f
    for file in "$_dp_tmp"/slot.*; do
        read -r pid rest 2>/dev/null <"$file" && ((pid)) && _dp_signal_group "$1" "$pid"
    done
    _dp_signal_nodes "$1"
}

# _dp_signal_group SIGNAL GROUP. container.sh replaces it.
_dp_signal_group() { kill "-$1" -- "-$2" 2>/dev/null; }

# After the user's set-up, which may ignore a warning or handle it in its own way.
_dp_trap_warnings() {
    local signal text heeded=''
    for signal in $_dp_warnings; do
        trap -p "$signal" >"$_dp_tmp/trap"
        IFS= read -r -d '' text <"$_dp_tmp/trap"
        eval "set -- $text"
        [[ $text && -z $3 ]] && continue
        [[ $3 == *_dp_how* ]] || printf -v "_dp_own_$signal" %s "$3"
        # shellcheck disable=SC2064
        trap "_dp_warned $signal" "$signal"
        heeded="$heeded $signal"
    done
    _dp_warnings=$heeded
}

_dp_warned() {
    local own=_dp_own_$1
    _dp_set_stop warned
    if [[ ${!own} ]]; then eval "${!own}"; else _dp_signal_tasks "$1"; fi
}

# A scheduler signals a job's processes one by one, and the main shell may come last.
_dp_trap_in_slot() {
    trap '_dp_stopped=1; _dp_set_stop term' TERM
    # shellcheck disable=SC2086
    [[ -z $_dp_warnings ]] || trap '_dp_stopped=1; _dp_set_stop warned' $_dp_warnings
    trap '_dp_note "slot.$_dp_slot" "${_dp_pid:-0} $_dp_i $_dp_tag"' WINCH  # See _dp_restore_tmp.
}

# A trapped signal makes `wait` return early.
_dp_wait() {
    wait "$1"
    _dp_code=$?
    while ((_dp_code > 128)) && kill -0 "$1" 2>/dev/null; do
        wait "$1"
        _dp_code=$?
    done
}

# By the watchdog, which has written why, or along with its job. A note that is still empty has had no signal after it.
_dp_task_was_told() { [[ -s $_dp_tmp/why.$_dp_tag ]] || _dp_is_stopping; }

# With success, at once, and with no sign of a signal. Slurm's steps have their own: see steps.sh.
_dp_step_ended_plainly() {
    ((_dp_code == 0 && SECONDS == _dp_step_began && !_dp_stopped)) &&
        [[ ! (-e $_dp_tmp/stop || -e $_dp_tmp/why.$_dp_tag || -e $_dp_tmp/continued || -e $_dp_tmp/steps.$_dp_slot) ]]
}

# Sets $_dp_end, once a step's shell has ended.
_dp_judge_step() {
    _dp_await_late_signal
    if _dp_task_was_told; then
        _dp_wait_for_group
        _dp_end=stopped
        if [[ -s $_dp_tmp/why.$_dp_tag ]]; then read -r _dp_end _ <"$_dp_tmp/why.$_dp_tag"; else _dp_stopped=1; fi
    elif _dp_steps_were_told; then
        _dp_end=stopped _dp_stopped=1
    elif ((_dp_code)); then
        _dp_end="exit"
    fi
}

# The task's signal may be the first of the whole job's, and the task may have answered it with any exit code. To wait
# after every short task would cost too much, but Slurm sends SIGCONT to all of a job before it sends SIGTERM to any.
_dp_await_late_signal() {
    local pause=''
    ((SECONDS - _dp_step_began >= _dp_long_step)) && pause=$_dp_late_by
    [[ -e $_dp_tmp/continued ]] && pause=2
    ((_dp_code > 128)) && [[ "TERM $_dp_warnings " == *"$(kill -l "$_dp_code" 2>/dev/null || echo none) "* ]] && pause=2
    [[ -z $pause ]] || _dp_task_was_told && return
    local PATH=$_dp_path
    { sleep "$pause" || _dp_is_stopping || sleep "$pause"; } 2>/dev/null
}

# The task's shell dies of the signal at once, while the program that it started may still be saving its work.
# The watchdog or the scheduler ends one that takes too long.
_dp_wait_for_group() {
    local _dp_left=" $_dp_pid" PATH=$_dp_path
    while kill -0 -- "-$_dp_pid" 2>/dev/null && _dp_list_strays; do sleep 0.2; done
}
