# shellcheck shell=bash disable=SC2154,SC2034
# A slot: a process that takes tasks from the dealer one after another, runs them, and says how each ended.
#
# A task's entry ($_dp_next) sets its own values; see `_task` in render.py. Its number in events is $_dp_i.
# Bash copies a function to call it, so what few tasks need stands behind a small test.
# Owns, for the slot: _dp_has_failed, _dp_known, _dp_exec. For the attempt: _dp_end (a word of layout.TaskEnd, and any
# detail), _dp_code, _dp_step, _dp_step_began, _dp_pid, _dp_untagged.

_dp_eval='eval --' _dp_cpus=''

_dp_run_slot() {
    _dp_open_slot
    while _dp_take_task; do
        _dp_is_stopping && return 1
        _dp_refresh "$_dp_run/tags" "$_dp_run/marks"
        _dp_reach "$_dp_tree" "$_dp_dir"
        _dp_get_ready
        if _dp_is_settled; then _dp_end=kept; else _dp_run_task; fi
        _dp_tell_dealer "${_dp_end%% *} $_dp_i"
    done
    return "$_dp_has_failed"
}

_dp_run_task() {
    _dp_end=ok _dp_code=0 _dp_detail='' _dp_step=0 _dp_log_sizes='0 0' _dp_is_marked='' _dp_has_just_saved='' _dp_own_out='' _dp_own_err=''
    # The driver may revoke a task just as it starts. Each side writes before it reads, so one sees the other.
    _dp_announce_start
    _dp_refresh "$_dp_run"
    [[ $_dp_is_fed ]] && _dp_look_at_fed_files
    _dp_may_be_kept_from_starting && _dp_check_start
    [[ $_dp_end == ok ]] && _dp_begin_attempt
    _dp_has_logs_already && _dp_note_log_sizes
    [[ $_dp_shared_logs && $_dp_appends_may_clash ]] && _dp_open_own_logs
    [[ $_dp_saves ]] && _dp_before_checkpoints
    [[ $_dp_common_patterns ]] && _dp_before_part
    while [[ $_dp_end == ok ]]; do
        _dp_run_step
        [[ $_dp_end == ok && ${_dp_step_tags[_dp_step]} ]] || break  # Every step but the last has a tag of its own.
        _dp_finish_step
    done
    _dp_end_task
}

_dp_announce_start() { _dp_event "start $_dp_i"; }

_dp_open_slot() {
    _dp_known='' _dp_exec='' _dp_stopped=0 _dp_has_failed=0 _dp_pid='' _dp_untagged='' _dp_errors=$_dp_tmp/errors.$_dp_slot
    ((_dp_gpus)) && _dp_device=${_dp_devices[_dp_slot % _dp_gpus]}
    _dp_confine_launchers
    [[ $_DP_TMP ]] && export _DP_SLOT=$_dp_slot  # For steps.sh.
    _dp_note "slot.$_dp_slot" 0
    _dp_trap_in_slot
    _dp_note_glob_options
    _dp_make_tether
    set -m
}

# _dp_leave_slot STATUS
_dp_leave_slot() {
    _dp_note "left.$_dp_slot" ''
    _dp_tell_dealer left
    _dp_main_is_alive || PATH=$_dp_path rm -f "$_dp_tmp/slot.$_dp_slot"  # The watchdog is waiting for that.
    exit "$1"
}

# Fails when there is no more.
_dp_take_task() {
    until read -r -n 1 -u 192; do ((_dp_stopped)) && return 1; done
    until IFS= read -r -d '' -u 191 _dp_next; do
        (($? > 128 && !_dp_stopped)) || { _dp_next=''; break; }  # A TMOUT of the user's may end the wait.
    done
    printf x >&192
    _dp_scope=(.) _dp_given=() _dp_sent_before=() _dp_originals=() _dp_shared_logs='' _dp_is_fed=''
    [[ $_dp_next ]] && eval "$_dp_next"
}

# Whether the task has had its turn already, with success or not. The dealer hears `kept` for both.
_dp_is_settled() {
    if [[ -e $_dp_run/tags/$_dp_tag ]]; then
        _dp_event "kept $_dp_i"
    elif ((_dp_requeued && !_dp_replicated)) && _dp_failed_before; then
        _dp_has_failed=1
    else
        return 1
    fi
}

# _dp_is_revoked TAG NUMBER: by its tag for good, or by its number from this job alone.
_dp_is_revoked() {
    [[ -s $_dp_run/revoked ]] && PATH=$_dp_path grep -qxF -e "$1" -e "$_dp_name:$2" "$_dp_run/revoked"
}

_dp_may_be_kept_from_starting() { [[ -s $_dp_run/revoked || $_dp_lacks_common || ${_dp_lacks[_dp_i]} ]]; }

# Sets $_dp_end if the task must not start.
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

# The first that has not finished.
_dp_run_step() {
    while [[ ${_dp_step_tags[_dp_step]} && -e $_dp_run/tags/${_dp_step_tags[_dp_step]} ]]; do _dp_step=$((_dp_step + 1)); done
    ((_dp_step && _dp_is_marked)) && _dp_mark_step
    [[ $_dp_program == "$_dp_known" ]] || _dp_look_up_program
    _dp_command </dev/null 189<&- 190<&- 191<&- 192<&- 193<&- 196<&- 195>"$_dp_tether" 194<&- &
    _dp_pid=$! _dp_step_began=$SECONDS
    # Overwritten in place: truncating a file makes some file systems flush it.
    echo "$_dp_pid $_dp_i $_dp_tag" 1<>"$_dp_tmp/slot.$_dp_slot"
    _dp_is_stopping && kill -TERM -- "-$_dp_pid"
    _dp_wait "$_dp_pid"
    _dp_step_ended_plainly || _dp_judge_step  # stopping.sh: a failure is set here.
    _dp_note_strays
    disown -a  # Bash keeps a job that was sent a signal after its end, and each that it keeps slows every fork.
    _dp_pid=''
    echo 0 1<>"$_dp_tmp/slot.$_dp_slot"
}

# The task's own shell.
_dp_command() {
    set +m "$_dp_pipefail" pipefail
    trap - TERM
    [[ -d $_dp_tree/$_dp_dir && $_dp_out$_dp_err != */* ]] || _dp_make_folders
    cd "$_dp_tree/$_dp_dir" || exit
    if [[ $_dp_out ]]; then exec >>"${_dp_own_out:-./$_dp_out}" || exit; fi
    if [[ $_dp_err ]]; then exec 2>>"${_dp_own_err:-./$_dp_err}" || exit; fi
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

_dp_finish_step() {
    [[ $_dp_own_out$_dp_own_err ]] && _dp_add_to_shared_logs
    ((_dp_replicated)) || _dp_untagged="$_dp_untagged ${_dp_step_tags[_dp_step]}"
    _dp_tag_steps
    _dp_step=$((_dp_step + 1))
}

# A step has not finished while the task has processes in the background, as those may yet be killed.
_dp_tag_steps() {
    local mark
    [[ $_dp_untagged ]] || return 0
    if [[ $_dp_left ]]; then
        _dp_list_strays && PATH=$_dp_path sleep 0.1  # Time for a `tee` to end.
        if _dp_list_strays || _dp_is_stopping; then return 0; fi
    fi
    for mark in $_dp_untagged; do : >|"$_dp_run/tags/$mark"; done
    _dp_untagged=''
    _dp_keep_step
    _dp_event "step $_dp_i"
}

# What the earlier steps wrote in the background could not be told from the failed step's work, which may be undone.
_dp_end_steps() {
    [[ $_dp_end == exit && $_dp_retry_from == folder ]] && _dp_tag_steps
    _dp_untagged=''
}

_dp_end_task() {
    [[ $_dp_untagged ]] && _dp_end_steps
    [[ $_dp_left ]] && _dp_end_strays
    [[ $_dp_own_out$_dp_own_err ]] && _dp_add_to_shared_logs
    [[ $_dp_is_fed ]] && _dp_check_fed_files
    [[ $_dp_end == ok ]] && ((!_dp_replicated)) && _dp_check_outputs
    [[ $_dp_is_marked && ($_dp_end != ok || $_dp_is_audited) ]] && _dp_close_attempt
    [[ $_dp_common_patterns ]] && ((!_dp_replicated)) && _dp_report_part
    [[ $_dp_saves ]] && _dp_after_checkpoints
    [[ $_dp_end == ok ]] || _dp_after_failure
    ((!_dp_chief)) || _dp_keep_task || _dp_after_failure_to_keep
    [[ -s $_dp_errors ]] && _dp_tell_of_failed_command
    [[ $_dp_end == ok ]] && ((!_dp_replicated)) && : >"$_dp_run/tags/$_dp_tag"
    _dp_event "end $_dp_i $_dp_code $_dp_step $_dp_end$_dp_detail"
}

_dp_after_failure_to_keep() {
    [[ $_dp_end != ok ]] || _dp_end="exit its results could not be stored" _dp_code=1 _dp_detail='' _dp_has_failed=1
}

_dp_tell_of_failed_command() {
    _dp_name_failed_command "$_dp_code"
    [[ $_dp_end == exit && $_dp_failed_command ]] && _dp_detail=" $_dp_failed_command"
}

_dp_after_failure() {
    _dp_has_failed=1
    [[ -e $_dp_tmp/why.$_dp_tag ]] && PATH=$_dp_path rm -f "$_dp_tmp/why.$_dp_tag"  # A pool may bring the task back.
    [[ $_dp_end == revoked || $_dp_end == spoilt || $_dp_end == lost-* || $_dp_end == gone-* ]] || _dp_report_words
    [[ $_dp_end == exit || $_dp_end == missing* ]] || return 0
    # A purge in the middle of the job may be why it failed. If so, the job's other tasks do not start either.
    _dp_common_result=gone-common
    _dp_report_lacking_common
}
