# shellcheck shell=bash disable=SC2154,SC2034
# The files that a task reads and that are not its own: its producers' results, and inputs outside its folder.
#
# Other tasks may be reading the same, so it must not change them. If its entry sets $_dp_is_fed, it also sets _dp_fed,
# the paths in the tree that must be there, and _dp_watched, further patterns. Owns: _dp_as_it_was.

_dp_list_fed_files() { _dp_find "$_dp_tree" "-printf '%T@ %s %p\\n'" "${_dp_fed[@]}" "${_dp_watched[@]}"; }

_dp_look_at_fed_files() {
    local path
    _dp_as_it_was=''
    for path in "${_dp_fed[@]}" "${_dp_watched[@]}"; do _dp_reach "$_dp_tree" "$path"; done
    for path in "${_dp_fed[@]}"; do
        [[ -e $_dp_tree/$path ]] || { _dp_lacks[_dp_i]=$path; return; }
    done
    _dp_as_it_was=$(_dp_list_fed_files)
}

# After an attempt that came to its own end.
_dp_check_fed_files() {
    local PATH=$_dp_path now line count=0 names=''
    [[ $_dp_as_it_was && ($_dp_end == ok || $_dp_end == exit) ]] || return 0
    now=$(_dp_list_fed_files)
    [[ $now != "$_dp_as_it_was" ]] || return 0
    while ((count++ < 20)) && IFS= read -r line; do  # layout.MOST_CHANGED
        names=$names$'\037'${line#* ./}
    done < <(printf '%s\n' "$_dp_as_it_was" "$now" "$now" | LC_ALL=C sort | LC_ALL=C uniq -u)
    [[ -z $names ]] || _dp_end="changed ${names#?}"
}
