# shellcheck shell=bash disable=SC2154,SC2034,SC2030,SC2031
# For a job whose disk does not outlast it: finding the files that its tasks made and nobody declared.
#
# A description of a file is its size, its time and its path in the tree, with a NUL after them. $_dp_run/known/ has
# those of the files that are taken care of: `common` for the job's, and a list for each task, by its tag.
# The context defines _dp_store_leftovers KEY PATH...
# Owns: _dp_made, _dp_results.

_dp_room_for_a_task=100000000

# A hook: whether this path in the tree is the job's own, and no task's.
_dp_is_the_jobs() { return 1; }

# _dp_describe FOLDER PATTERN...: the plain files that those cover. No link is followed.
_dp_describe() (
    local pattern path ahead=() files=() next=0
    export PATH=$_dp_path LD_LIBRARY_PATH=$_dp_libraries LC_ALL=C
    cd "$_dp_tree/$1" 2>/dev/null || exit 0
    while IFS= read -r -d '' path; do
        path=./$1/${path#./} path=${path//\/.\//\/} path=${path/#.\/.\//.\/}
        ahead+=("${path%/.}")
    done < <(for pattern in "${@:2}"; do [[ $pattern ]] && _dp_can_expand "$pattern" && _dp_matching "$pattern"; done)
    cd "$_dp_tree" || exit
    set +f
    shopt -s dotglob nullglob
    while path=${ahead[next++]} && [[ $path ]]; do
        if [[ -L $path || $path == */.dispatcher ]] || _dp_is_the_jobs "$path"; then continue; fi
        [[ -d $path ]] && ahead+=("$path"/*)
        [[ -f $path ]] && files+=("$path")
    done
    for ((next = 0; next < ${#files[@]}; next += 200)); do stat -c '%s %y %n//' "${files[@]:next:200}"; done 2>/dev/null |
        while IFS= read -r path; do  # A name may have line breaks, but no two slashes.
            if [[ $path == *// ]]; then printf '%s\0' "${path%//}"; else printf '%s\n' "$path"; fi
        done
)

# _dp_note_known LIST FOLDER PATTERN...
_dp_note_known() { _dp_describe "${@:2}" >>"$_dp_run/known/$1"; }

# What the task has just been given. In a folder of its own, that is all that is there.
_dp_note_sent() {
    if ((_dp_shared)); then _dp_note_known "$_dp_tag" "$_dp_dir" "${_dp_sent[@]}"; else _dp_note_known "$_dp_tag" "$_dp_dir" .; fi
}

# _dp_find_made FOLDER LIST...: fills $_dp_made with the descriptions that are on none of the lists, the smallest first.
_dp_find_made() {
    local description
    _dp_made=()
    while IFS= read -r -d '' description; do _dp_made+=("$description"); done < <(
        export PATH=$_dp_path LD_LIBRARY_PATH=$_dp_libraries LC_ALL=C
        { _dp_describe "$1" .; cat "${@:2}" "${@:2}" 2>/dev/null; } | sort -z | uniq -zu | sort -zn
    )
}

_dp_declares_outputs() { [[ ${_dp_keep[0]}${_dp_common_patterns[0]} ]]; }

# After each attempt. A task that declares no outputs gets all that it made in $_dp_results, from its folder.
_dp_see_to_undeclared() {
    local description path lists=("$_dp_run/known/common" "$_dp_run/known/$_dp_tag")
    _dp_results=("${_dp_keep[@]}")
    [[ $_dp_end != ok ]] && _dp_is_stopping && return  # Time is short, and its checkpoints come first.
    _dp_note_declared
    if [[ $_dp_end != ok ]]; then
        ((_dp_shared)) || _dp_note_known "$_dp_tag" "$_dp_dir" .  # What a failure leaves is for the next attempt.
        return 0
    fi
    ((_dp_shared)) && _dp_declares_outputs && return  # Neighbours may be at work there until the job's end.
    ((_dp_shared)) && lists=("$_dp_run"/known/*)
    _dp_find_made "$_dp_dir" "${lists[@]}"
    ((${#_dp_made[@]})) || return 0
    printf '%s\0' "${_dp_made[@]}" >>"$_dp_run/known/$_dp_tag"
    _dp_declares_outputs && { _dp_keep_leftovers "$_dp_tag" "$_dp_room_for_a_task"; return; }
    for description in "${_dp_made[@]}"; do
        path=${description#* ./}
        _dp_results+=("${path#"$_dp_dir"/}")
    done
}

# Of a very large log only the ends come home, so the whole is a leftover.
_dp_note_declared() {
    local description
    {
        _dp_describe "$_dp_dir" "${_dp_outputs[@]}" "${_dp_maybe[@]}"
        [[ -z $_dp_common_patterns ]] || _dp_describe . "${_dp_common_patterns[@]}"
        _dp_describe "$_dp_dir" "$_dp_out" "$_dp_err" | while IFS= read -r -d '' description; do
            ((${description%% *} > _dp_long_log)) || printf '%s\0' "$description"
        done
    } >>"$_dp_run/known/$_dp_tag"
}

# At the job's end: what lies in folders that tasks share, or in none of theirs.
_dp_see_to_the_rest() {
    local lists
    [[ $_dp_how == "done" && -e $_dp_run/known/common ]] || return 0
    [[ -z $_dp_common_patterns ]] || _dp_note_known common . "${_dp_common_patterns[@]}"
    set +f
    lists=("$_dp_run"/known/*)
    _dp_find_made . "${lists[@]}"
    _dp_keep_leftovers "$1" $((_dp_room_for_a_task * (${#lists[@]} > 1 ? ${#lists[@]} - 1 : 1)))
}

# _dp_keep_leftovers KEY BYTES: store as many of $_dp_made as there is room for, and name the rest.
_dp_keep_leftovers() {
    local description size=0 kept=() lost=() lost_size=0
    for description in "${_dp_made[@]}"; do
        if ((size + ${description%% *} <= $2)); then
            kept+=("${description#* ./}") size=$((size + ${description%% *}))
        else
            lost+=("${description#* ./}") lost_size=$((lost_size + ${description%% *}))
        fi
    done
    if ((${#kept[@]})) && ! _dp_store_leftovers "$1.${#kept[@]}.$size" "${kept[@]}"; then
        lost+=("${kept[@]}") lost_size=$((lost_size + size))
    fi
    ((!${#lost[@]})) || _dp_event "unstored ${#lost[@]} $lost_size $(printf '\037%s' "${lost[@]:0:100}")"
}
