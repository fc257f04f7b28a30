# shellcheck shell=bash disable=SC2154,SC2034
# A slot: the process that takes a job's tasks one after another, runs them, and says how each ended.

# For tiny tasks, this loop is most of the cost. Bash copies a function to call it, and after a fork each page that it
# writes to is a page fault. So the usual task is run right here, and all that is rare costs it one test.
#
# The list is read as tasks start: a shell that held all of it would be slow to fork.
_dp_run_slot() {
    _dp_open_slot "$1"
    while :; do
        if ((_dp_sprinting)); then
            _dp_sprint_on || continue
        else
            ((_dp_slots == 1)) || read -r -n 1 -u 192 || { ((_dp_stopped)) && return 1; continue; }
            IFS= read -r -d '' -u 191 _dp_next || _dp_next=''
            ((_dp_slots == 1)) || printf x >&192
            [[ $_dp_next ]] || return "$_dp_result"
            [[ $_dp_stopped == 1 || -e $_dp_tmp/stop ]] && return 1
            eval "$_dp_next"
            ((_dp_has_dealer)) && ! _dp_take_dealt_task && continue
        fi

        _dp_end=ok _dp_code=0 _dp_counted='' _dp_step=0 _dp_log_sizes='0 0' _dp_folder=$_dp_tree/$_dp_dir
        [[ -e $_dp_run/tags/$_dp_tag || $_dp_requeued == 1 ]] && _dp_pass_over && continue
        # The driver may revoke a task just as it starts. Each side writes before it reads, so one sees the other.
        echo "${EPOCHREALTIME:-$((_dp_epoch + SECONDS))} start $_dp_i" >>"$_dp_events"
        [[ -s $_dp_run/revoked || ${_dp_lacks[_dp_i]}$_dp_lacks_common$_dp_more$_dp_common_patterns ||
            -s $_dp_folder/$_dp_err || -s $_dp_folder/$_dp_out ]] && _dp_before_task

        while [[ $_dp_end == ok ]]; do
            [[ $_dp_marks ]] && _dp_skip_finished_steps
            [[ $_dp_program == "$_dp_known" ]] || _dp_look_up_program
            _dp_command </dev/null 191<&- 192<&- 193<&- 196<&- 197<&- 195>"$_dp_tether" 194<&- &
            _dp_pid=$! _dp_step_began=$SECONDS
            # Overwritten in place: truncating a file makes some file systems flush it.
            echo "$_dp_pid $_dp_i $_dp_tag" 1<>"$_dp_file"
            [[ $_dp_stopped == 1 || -e $_dp_tmp/stop ]] && kill -TERM -- "-$_dp_pid"
            wait "$_dp_pid"
            _dp_code=$?
            [[ $_dp_code$_dp_stopped$_dp_steps_are_watched$SECONDS != "000$_dp_step_began" ||
                -e $_dp_tmp/why.$_dp_tag || -e $_dp_tmp/stop || -e $_dp_tmp/continued ]] && _dp_judge_step
            if kill -0 -- "-$_dp_pid" 2>/dev/null || { ((_dp_is_tethered)) && ! read -r -t 0 -u 194; }; then
                _dp_left="$_dp_left $_dp_pid"
            fi
            disown -a  # Bash keeps a job that was sent a signal after its end, and each that it keeps slows every fork.
            _dp_pid=''
            echo 0 1<>"$_dp_file"
            [[ ${_dp_marks[_dp_step]} ]] || break
            [[ $_dp_end == ok ]] && _dp_finish_step
        done

        # The usual end is a success with one output, which is a file.
        if [[ $_dp_end$_dp_left$_dp_more$_dp_has_more_to_do${_dp_outputs[1]} == ok && -f $_dp_folder/$_dp_outputs ]]; then
            : >|"$_dp_run/tags/$_dp_tag"
            echo "${EPOCHREALTIME:-$((_dp_epoch + SECONDS))} end $_dp_i 0 $_dp_step ok" >>"$_dp_events"
        else
            _dp_after_task
        fi
        ((_dp_has_dealer && !_dp_sprinting)) && echo "${_dp_end%% *} $_dp_i" >&196
    done
}

_dp_open_slot() {
    _dp_slot=$1 _dp_file=$_dp_tmp/slot.$1 _dp_known='' _dp_exec='' _dp_stopped=0 _dp_result=0
    _dp_parts=$_dp_tmp/parts.$1
    _dp_pid='' _dp_left='' _dp_saw_purge=0 _dp_listed_size=0 _dp_keeps_tasks='' _dp_untagged=''
    ((_dp_chief)) && declare -F _dp_keep_task >/dev/null && _dp_keeps_tasks=1
    _dp_has_more_to_do=$_dp_keeps_tasks${_dp_common_patterns:+1}
    ((_dp_replicated)) && _dp_has_more_to_do=1
    if ((_dp_chief)); then _dp_events=$_dp_run/events/$_dp_name; else _dp_events=/dev/null; fi
    ((_dp_steps_are_watched)) && export _DP_SLOT=$1
    _dp_note "slot.$1" 0
    _dp_trap_in_slot
    _dp_make_tether
    set -m
}

_dp_leave_slot() {
    _dp_note "left.$_dp_slot" ''
    _dp_tell_dealer left
    _dp_main_is_alive || PATH=$_dp_path rm -f "$_dp_file"  # The watchdog is waiting for that.
    exit "$1"
}

# Fails if the task is to run after all.
_dp_pass_over() {
    if [[ -e $_dp_run/tags/$_dp_tag ]]; then
        _dp_event "kept $_dp_i"
    elif ((!_dp_replicated)) && _dp_failed_before; then
        _dp_result=1
    else
        return 1
    fi
    _dp_end=kept
    ((_dp_sprinting)) || _dp_tell_dealer "kept $_dp_i"
    return 0
}

# A task that failed by itself before a requeue is the driver's to retry, perhaps in another job by now.
_dp_failed_before() {
    local PATH=$_dp_path
    grep -E "^[^ ]+ end $_dp_i [0-9]+ [0-9]+ (exit|missing|timeout|background|lost-|gone-)" "$_dp_run/events/$_dp_name" |
        grep -qvE ' (137|143) [0-9]+ exit'
}

# _dp_is_revoked TAG NUMBER: by its tag for good, or by its number from this job alone.
_dp_is_revoked() {
    [[ -s $_dp_run/revoked ]] && PATH=$_dp_path grep -qxF -e "$1" -e "$_dp_name:$2" "$_dp_run/revoked"
}

_dp_check_start() {
    if _dp_is_revoked "$_dp_name:rest" rest; then
        _dp_end=revoked _dp_stopped=1
    elif _dp_is_revoked "$_dp_tag" "$_dp_i"; then
        _dp_end=revoked
    elif [[ $_dp_lacks_common ]]; then
        _dp_end="$_dp_common_result $_dp_lacks_common"
    elif [[ ${_dp_lacks[_dp_i]} == */ ]]; then
        _dp_end="lost-folder ${_dp_lacks[_dp_i]}"
    elif [[ ${_dp_lacks[_dp_i]} ]]; then
        _dp_end="lost-input ${_dp_lacks[_dp_i]}"
    fi
}

_dp_before_task() {
    [[ -s $_dp_run/revoked || ${_dp_lacks[_dp_i]}$_dp_lacks_common ]] && _dp_check_start
    [[ ($_dp_err && -s $_dp_folder/$_dp_err) || ($_dp_out && -s $_dp_folder/$_dp_out) ]] && _dp_note_log_sizes
    [[ $_dp_more ]] && _dp_before_checkpoints
    [[ $_dp_common_patterns ]] && _dp_before_part
}

# Every step but the last has a tag of its own.
_dp_skip_finished_steps() {
    while [[ ${_dp_marks[_dp_step]} && -e $_dp_run/tags/${_dp_marks[_dp_step]} ]]; do _dp_step=$((_dp_step + 1)); done
}

_dp_finish_step() {
    ((_dp_replicated)) || _dp_untagged="$_dp_untagged ${_dp_marks[_dp_step]}"
    _dp_tag_steps
    _dp_step=$((_dp_step + 1))
}

# A step has not finished while the task has processes in the background, as those may yet be killed.
_dp_tag_steps() {
    local mark
    [[ $_dp_untagged ]] || return 0
    if [[ $_dp_left ]]; then
        _dp_list_leftovers && PATH=$_dp_path sleep 0.1  # Time for a `tee` to end.
        if _dp_list_leftovers || _dp_is_stopping; then return 0; fi
    fi
    for mark in $_dp_untagged; do : >|"$_dp_run/tags/$mark"; done
    _dp_untagged=''
    _dp_keep_step
    _dp_event "step $_dp_i"
}

_dp_command() {
    set +mC "$_dp_pipefail" pipefail
    trap - TERM
    [[ -d $_dp_folder && $_dp_out$_dp_err != */* ]] || _dp_make_folders
    cd "$_dp_folder" || exit
    if [[ $_dp_out ]]; then exec >>"./$_dp_out" || exit; fi
    if [[ $_dp_err ]]; then exec 2>>"./$_dp_err" || exit; fi
    export DISPATCHER_TASK_INDEX=$_dp_index DISPATCHER_ATTEMPT=$_dp_attempt
    ((_dp_gpus)) && export CUDA_VISIBLE_DEVICES=$_dp_device
    [[ $_dp_cpus ]] && _dp_export_share
    $_dp_eval "$_dp_exec${_dp_steps[_dp_step]}"
}

# For a short task, a second fork is a third of the cost. It can be saved if the name is a program's,
# and not a function's or a built-in's.
_dp_look_up_program() {
    local kind=''
    _dp_known=$_dp_program _dp_exec=''
    type -t -- "$_dp_program" 1<>"$_dp_tmp/type.$_dp_slot" && read -r kind <"$_dp_tmp/type.$_dp_slot"
    [[ $kind == file ]] && _dp_exec='exec '
}

_dp_make_folders() {
    local PATH=$_dp_path file
    for file in "$_dp_out" "$_dp_err"; do
        file=$_dp_tree/$_dp_dir/$file
        [[ -d ${file%/*} ]] || mkdir -p "${file%/*}"
    done
}

_dp_after_task() {
    [[ $_dp_end == exit ]] && _dp_tag_steps
    _dp_name_failed_part "$_dp_code"
    _dp_untagged=''
    [[ $_dp_left ]] && _dp_end_leftovers
    [[ $_dp_end == ok ]] && ((!_dp_replicated)) && _dp_check_outputs
    [[ $_dp_common_patterns ]] && ((!_dp_replicated)) && _dp_report_part
    [[ $_dp_more ]] && _dp_after_checkpoints
    [[ $_dp_end == ok ]] || _dp_after_failure
    if [[ $_dp_keeps_tasks ]] && ! _dp_keep_task && [[ $_dp_end == ok ]]; then
        _dp_end="exit its results could not be stored" _dp_code=1 _dp_counted=''
    fi
    [[ $_dp_end == ok ]] && ((!_dp_replicated)) && : >|"$_dp_run/tags/$_dp_tag"
    [[ $_dp_end == exit && $_dp_failed_part ]] && _dp_counted=" $_dp_failed_part"
    _dp_event "end $_dp_i $_dp_code $_dp_step $_dp_end$_dp_counted"
    [[ $_dp_end == ok ]] || _dp_result=1
}

_dp_after_failure() {
    [[ -e $_dp_tmp/why.$_dp_tag ]] && PATH=$_dp_path rm -f "$_dp_tmp/why.$_dp_tag"  # A pool may bring the task back.
    [[ $_dp_end == revoked || $_dp_end == lost-* || $_dp_end == gone-* ]] || _dp_report_words
    [[ $_dp_end == exit || $_dp_end == missing* ]] || return 0
    # A purge in the middle of the job may be why it failed. If so, the job's other tasks do not start either.
    _dp_common_result=gone-common
    _dp_report_lacking_common
}
