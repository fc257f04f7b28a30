# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# Strays: the processes that a task has left running.
#
# Owns: _dp_left (the groups of its steps that may have some), _dp_strays, _dp_tether, _dp_is_tethered.

_dp_left=''

# After a step.
_dp_note_strays() {
    if kill -0 -- "-$_dp_pid" 2>/dev/null || { ((_dp_is_tethered)) && ! read -r -t 0 -u 194; }; then
        _dp_left="$_dp_left $_dp_pid"
    fi
}

# `timeout` and `setsid` leave the group. On Linux, a task's processes also inherit a pipe, which says when all are gone.
_dp_make_tether() {
    _dp_tether=/dev/null _dp_is_tethered=0
    [[ -r /proc/$$/stat ]] && ((BASH_VERSINFO[0] > 3)) && exec 194< <(:) || return 0
    read -r -u 194
    if { : >/dev/fd/194; } 2>/dev/null; then _dp_tether=/dev/fd/194 _dp_is_tethered=1; fi
}

_dp_end_strays() {
    local PATH=$_dp_path pause before group
    if [[ $_dp_end == ok ]]; then
        # A `tee` on the task's output, or a program's helper, ends by itself in a moment.
        for pause in 0.02 0.2 0.8 1; do
            _dp_list_strays || break
            [[ $pause == 0.8 ]] && before=$(_dp_describe_outputs)
            sleep "$pause"
        done
        _dp_await_late_signal
        _dp_is_stopping && _dp_end=stopped _dp_stopped=1  # They may have ended for that reason.
    fi
    if [[ $_dp_end == ok ]] && _dp_list_strays; then
        _dp_event "warn task $_dp_dir left processes running in the background"
        if [[ $(_dp_describe_outputs) != "$before" ]] || _dp_has_output_open || _dp_has_more_to_run; then _dp_end=background; fi
    fi
    [[ $_dp_end == ok || $_dp_end == background ]] || _dp_list_strays
    _dp_end_launchers
    # One that has left the group may be meant to stay, unless it would spoil an output.
    [[ $_dp_end == background ]] && for group in $_dp_strays; do kill -KILL "${group##*/}" 2>/dev/null; done
    for group in $_dp_left; do kill -KILL -- "-$group" 2>/dev/null; done
    _dp_left=''
    _dp_make_tether
}

# Killed outright, `srun` and `mpirun` would leave their ranks running.
_dp_end_launchers() {
    local process tries
    for process in $_dp_strays; do _dp_is_a_launcher "$process" && kill -TERM "${process##*/}" 2>/dev/null; done
    for process in $_dp_strays; do
        for ((tries = 0; tries < 50; tries++)); do _dp_is_a_launcher "$process" || break; sleep 0.1; done
    done
}

_dp_is_a_launcher() {
    local line
    read -r line 2>/dev/null <"$1/stat" && [[ ${line##*) } != Z* ]] || return
    case ${line#*(} in srun\)* | mpirun\)* | mpiexec* | orterun\)* | prterun\)*) ;; *) return 1 ;; esac
}

# Sets $_dp_strays, and fails if there are none. A dead process stays in its group until it is reaped.
_dp_list_strays() {
    local file line state group
    _dp_strays=''
    if [[ ! -r /proc/$$/stat ]]; then
        for group in $_dp_left; do kill -0 -- "-$group" 2>/dev/null && return; done
        return 1
    fi
    set +f
    for file in /proc/[0-9]*/stat; do
        read -r line 2>/dev/null <"$file" || continue
        line=${line##*) }
        state=${line%% *} line=${line#* * }
        [[ $state == Z ]] && continue
        [[ "$_dp_left " == *" ${line%% *} "* || ${file%/stat}/fd/195 -ef /dev/fd/194 ]] && _dp_strays="$_dp_strays ${file%/stat}"
    done
    [[ $_dp_strays ]]
}

_dp_describe_outputs() { _dp_find "$_dp_tree/$_dp_dir" '-exec ls -lnL {} +' "${_dp_outputs[@]}" "${_dp_maybe[@]}"; }

# A launcher, or a shell that is about to be killed with the task's group, is a part of the command that has yet to run.
_dp_has_more_to_run() {
    local process line
    [[ $_dp_is_strict ]] && for process in $_dp_strays; do
        _dp_is_a_launcher "$process" && return
        [[ $process/exe -ef $BASH || $process/exe -ef /bin/sh ]] && read -r line 2>/dev/null <"$process/stat" || continue
        line=${line##*) } line=${line#* * }
        [[ "$_dp_left " == *" ${line%% *} "* ]] && return
    done
    return 1
}

# The logs do not count: every process of the task has them open.
_dp_has_output_open() {
    local process descriptor file key value open=()
    for process in $_dp_strays; do
        for descriptor in "$process"/fd/*; do
            [[ -f $descriptor && ! $descriptor -ef $_dp_tree/$_dp_dir/$_dp_out ]] || continue
            [[ $descriptor -ef $_dp_tree/$_dp_dir/$_dp_err ]] && continue
            while read -r key value; do
                [[ $key == flags: && $value == *[12] ]] && open+=("$descriptor")
            done 2>/dev/null <"${descriptor/\/fd\///fdinfo/}"
        done
    done
    ((${#open[@]})) || return 1
    _dp_is_one_of "$_dp_tree/$_dp_dir" "${_dp_outputs[@]}" "${_dp_maybe[@]}" ||
        _dp_is_one_of "$_dp_tree" "${_dp_common_patterns[@]}"
}

# _dp_is_one_of FOLDER PATTERN...: whether one of those files is among the caller's `open`.
_dp_is_one_of() {
    _dp_find "$1" -print0 "${@:2}" | {
        while IFS= read -r -d '' file; do
            for descriptor in "${open[@]}"; do [[ $descriptor -ef $1/$file ]] && exit 0; done
        done
        exit 1
    }
}
