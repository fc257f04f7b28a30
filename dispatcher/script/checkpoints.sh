# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# Telling whether an attempt has changed its task's checkpoint files, whose patterns are in $_dp_saves.
#
# While it runs, $_dp_tmp/saves.N holds the task's entry and the files' first listing, for the watchdog.
# After a failure, $_dp_tmp/keeping.N exists until the files are safe.
# Owns: _dp_first_listing, _dp_first_sum, _dp_first_identities, _dp_has_saved, _dp_has_just_saved.
# The checkpoint and the outputs so far are one *unit*: they are stored, fetched and sent together.

_dp_list_checkpoints() { _dp_find "$_dp_tree/$_dp_dir" "-printf '%T@ %s %p\\n'" "${_dp_saves[@]}"; }
_dp_sum_checkpoints() { _dp_find "$_dp_tree/$_dp_dir" '-exec cksum {} +' "${_dp_saves[@]}" | PATH=$_dp_path sort; }
_dp_identify_checkpoints() { _dp_find "$_dp_tree/$_dp_dir" '-exec stat -L -c %y/%i:%w:%n {} +' "${_dp_saves[@]}"; }

# A task that a signal has ended may have been half way through a file, unless it puts each in place by renaming.
_dp_checkpoints_are_whole() {
    local PATH=$_dp_path both same_files untouched
    ((_dp_code > 128)) && [[ $_dp_first_sum ]] || return 0
    both=$_dp_first_identities$'\n'$(_dp_identify_checkpoints)
    same_files=$(cut -d / -f 2- <<<"$both" | sort | uniq -d | wc -l) untouched=$(sort <<<"$both" | uniq -d | wc -l)
    [[ $_dp_first_identities ]] && ((same_files == untouched))
} 2>/dev/null

# So that the driver knows whether it has fetched all of it.
_dp_count_unit() {
    local PATH=$_dp_path
    [[ $_dp_is_marked && -z $_dp_is_alone_on_its_disk ]] || return 0
    _dp_event "unit $_dp_i $(($(_dp_find "$_dp_tree/$_dp_dir" -print "${_dp_saves[@]}" "${_dp_outputs[@]}" | sort -u | wc -l)))"
}

_dp_before_checkpoints() {
    _dp_first_listing=$(_dp_list_checkpoints) _dp_first_sum=$(_dp_sum_checkpoints) _dp_first_identities=$(_dp_identify_checkpoints)
    printf '%s _dp_first_listing=%q' "$_dp_next" "$_dp_first_listing" 2>/dev/null >|"$_dp_tmp/saves.$_dp_slot"
}

# Files that were only written again are no progress. The job may be killed before it has read them to see that.
_dp_after_checkpoints() {
    [[ $_dp_end == ok ]] || : 2>/dev/null >|"$_dp_tmp/keeping.$_dp_slot"
    PATH=$_dp_path rm -f "$_dp_tmp/saves.$_dp_slot"
    [[ $_dp_end == ok ]] && return
    local listing sum
    listing=$(_dp_list_checkpoints)
    [[ $listing && $listing != "$_dp_first_listing" ]] && _dp_has_just_saved=1 && _dp_event "saved $_dp_i 1"
    _dp_checkpoints_are_whole && _dp_event "whole $_dp_i"
    [[ $_dp_has_just_saved ]] && _dp_keep_checkpoints
    _dp_count_unit
    PATH=$_dp_path rm -f "$_dp_tmp/keeping.$_dp_slot"
    sum=$(_dp_sum_checkpoints)
    if [[ $sum && $sum != "$_dp_first_sum" ]]; then _dp_event "saved $_dp_i 1"; else _dp_event "saved $_dp_i 0"; fi
}

# In the watchdog: a job may die with no chance of a last word.
_dp_watch_checkpoints() {
    local file entry listing _dp_slot
    for file in "$_dp_tmp"/saves.*; do
        entry='' _dp_slot=${file##*.}
        IFS= read -r -d '' entry 2>/dev/null <"$file"
        [[ $entry == *_dp_first_listing=* ]] && eval "$entry" 2>/dev/null || continue
        listing=$(_dp_list_checkpoints)
        [[ $listing && $listing != "$_dp_first_listing" && -e $file ]] || continue
        [[ ${_dp_has_saved[_dp_i]} ]] || _dp_event "saved $_dp_i 1"
        _dp_has_saved[_dp_i]=1
        _dp_keep_checkpoints_meanwhile "$1"
    done
}
