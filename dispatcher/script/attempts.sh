# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# An attempt starts afresh or goes on, never half of each. A requeued job has no driver to see to that, so it is done here.
#
# The marks of marks.sh are `0` before the task's first step, `N` before a later one, `on` when an attempt builds on an
# earlier one, and `end` after an attempt that failed. What a task has changed cannot be put back from here. It is then
# *spoilt*: the driver sends its inputs again, with a new tag.
# A task's entry may set _dp_scope, _dp_given (its checkpoint, as the driver has put it back), _dp_sent_before (its inputs,
# if it has run here before) and _dp_spare (its logs that are no outputs).
# Owns: _dp_is_marked, _dp_base, _dp_spoilt.

# A context may replace these.
_dp_aside=$_dp_run/work.aside _dp_in_place='' _dp_is_audited='' _dp_is_alone_on_its_disk=''

# Sets $_dp_end if the task cannot start as things are.
_dp_begin_attempt() {
    ((_dp_replicated)) && return  # Its other copies may be at work already.
    _dp_marks=$_dp_run/marks/${_dp_tag%_*}
    if [[ -e $_dp_marks.0 || $_dp_sent_before ]]; then _dp_meet_earlier_attempt; else _dp_mark_start; fi
    [[ $_dp_end == ok ]] && _dp_is_marked=1
}

_dp_mark_start() {
    _dp_mark 0 || _dp_end="exit cannot write in $_dp_run/marks" _dp_code=1
    [[ $_dp_given ]] || return 0
    local PATH=$_dp_path  # Those are its own work.
    printf '/%s\n' "${_dp_given[@]}" | LC_ALL=C grep -avxFf - "$_dp_marks.0" >|"$_dp_marks.now"
    mv -f "$_dp_marks.now" "$_dp_marks.0"
}

# File times advance in ticks, and what the step before wrote must be older than the mark.
_dp_mark_step() {
    local PATH=$_dp_path tries
    : >|"$_dp_marks.now"
    _dp_mark "$_dp_step"
    for ((tries = 0; tries < 500; tries++)); do
        [[ $_dp_marks.$_dp_step -nt $_dp_marks.now ]] && return
        sleep 0.004 2>/dev/null || sleep 1
        touch "$_dp_marks.$_dp_step"
    done
}

_dp_meet_earlier_attempt() {
    local PATH=$_dp_path tag name
    _dp_refresh "$_dp_marks".{0,end}
    if [[ ! -s $_dp_marks.0 ]]; then  # It was purged, so anything may have been changed.
        printf '%s\n' "${_dp_tag%_*}" "${_dp_sent_before[@]}" >|"$_dp_marks.0" && touch -t 198001010000 "$_dp_marks.0"
    fi
    [[ -e $_dp_marks.end ]] || _dp_mark end  # It was killed.
    while IFS= read -r name; do _dp_refresh "$_dp_tree/$_dp_dir$name"; done < <(LC_ALL=C _dp_names_in end)
    read -r tag <"$_dp_marks.0"
    if [[ $tag != "$_dp_tag" ]]; then
        _dp_start_from 0 "${_dp_given[@]}"
    elif _dp_is_to_go_on && _dp_check_what_it_left; then
        [[ $_dp_end == ok ]] && _dp_build_on_it
    elif [[ $_dp_spoilt ]] || ! _dp_find_base; then
        _dp_event "spoilt $_dp_i $_dp_spoilt"
        _dp_end=spoilt
    else
        _dp_start_from "$_dp_base"
    fi
}

_dp_is_to_go_on() {
    _dp_spoilt=''
    [[ $_dp_retry_from == folder ]] || { [[ $_dp_saves ]] && _dp_has_a_checkpoint; }
}

# One of its own: a starting state that it has not written to is none.
_dp_has_a_checkpoint() {
    local PATH=$_dp_path name
    while IFS= read -r name; do
        [[ $_dp_is_alone_on_its_disk || ! $_dp_marks.0 -nt $_dp_tree/$_dp_dir/$name ]] && return
        LC_ALL=C grep -qaxF -e "${name#.}" "$_dp_marks.0" || return 0
    done < <(_dp_find "$_dp_tree/$_dp_dir" -print "${_dp_saves[@]}")
    return 1
}

# Fails if a checkpoint or an output has gone since. An input that has gone is only sent again.
_dp_check_what_it_left() {
    local name pattern
    while IFS= read -r name; do
        name=${name//$'\037'/$'\n'}
        [[ -e $_dp_tree/$_dp_dir$name || -L $_dp_tree/$_dp_dir$name ]] && continue
        for pattern in "${_dp_saves[@]}" "${_dp_outputs[@]}" "${_dp_maybe[@]}"; do
            # shellcheck disable=SC2053
            [[ $pattern == . || $name == /$pattern || $name == /$pattern/* ]] || continue
            [[ $_dp_in_place ]] || _dp_spoilt=${name#/}
            _dp_end=ok
            return 1
        done
        [[ -z $_dp_in_place ]] && _dp_is_among "$name" "${_dp_sent_before[@]#/}" && _dp_end="lost-input $_dp_dir$name"
    done < <(LC_ALL=C _dp_names_in end)
    return 0
}

_dp_build_on_it() {
    ((_dp_requeued)) || _dp_mark on  # After a requeue, the driver has yet to audit the attempt before.
    rm -f "$_dp_marks.end"
}

# Sets $_dp_base to the step that failed if that can be undone, or else to 0. Fails if the task is spoilt.
_dp_find_base() {
    _dp_base=0
    while [[ ${_dp_step_tags[_dp_base]} && -e $_dp_run/tags/${_dp_step_tags[_dp_base]} ]]; do _dp_base=$((_dp_base + 1)); done
    ((_dp_base)) && [[ -e $_dp_marks.$_dp_base && -z $(_dp_changed_since "$_dp_base") ]] && return
    _dp_base=0 _dp_spoilt=$(_dp_changed_since 0) _dp_spoilt=${_dp_spoilt%%$'\n'*}
    [[ -z $_dp_spoilt ]]
}

# _dp_start_from STEP NAME...
_dp_start_from() {
    _dp_go_back_to "$@" "${_dp_spare[@]}" || { _dp_end="exit what its last attempt left cannot be set aside" _dp_code=1; return; }
    if (($1)); then _dp_build_on_it; else _dp_forget_attempts && _dp_mark_start; fi
}

_dp_forget_attempts() {
    local mark
    for mark in "${_dp_step_tags[@]}"; do rm -f "$_dp_run/tags/$mark"; done
    rm -f "$_dp_marks".{0,on,end}
}

# To say now that it is spoilt saves a turn in the queue.
_dp_close_attempt() {
    _dp_mark end "${_dp_is_audited:+$_dp_run/manifest.json}"
    [[ -z $_dp_originals ]] || _dp_mark_originals
    [[ $_dp_end == ok || $_dp_is_alone_on_its_disk ]] || _dp_is_to_go_on || _dp_find_base || _dp_event "spoilt $_dp_i $_dp_spoilt"
}
