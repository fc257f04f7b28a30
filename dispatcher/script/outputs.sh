# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# Whether a task's outputs are there, and how many.
#
# Owns: _dp_detail, _dp_saw_purge.

_dp_check_outputs() {
    local pattern
    [[ $_dp_maybe ]] && { _dp_count_outputs; return; }
    for pattern in "${_dp_outputs[@]}"; do
        [[ -f $_dp_tree/$_dp_dir/$pattern ]] || { _dp_count_outputs; return; }
    done
}

# For folders and wildcards. The driver compares the count with what it finds, and so sees a later loss of a part.
_dp_count_outputs() {
    local pattern count total=0
    # Its ranks on other nodes may have made them.
    for pattern in "${_dp_outputs[@]}" "${_dp_maybe[@]}"; do _dp_reach "$_dp_tree/$_dp_dir" "$pattern"; done
    for pattern in "${_dp_outputs[@]}"; do
        count=1
        [[ -f $_dp_tree/$_dp_dir/$pattern ]] || count=$(_dp_count "$pattern") || { _dp_end="missing $pattern"; return; }
        total=$((total + count))
    done
    for pattern in "${_dp_maybe[@]}"; do
        count=$(_dp_count "$pattern") && total=$((total + count))
    done
    _dp_detail=" $total"
    # A purge by age that took files of this task as it ran took the older task list too. Later tasks are younger.
    if [[ $_dp_tree == "$_dp_run"/* && ! -e $_dp_run/jobs/$_dp_name.tasks ]] && ((!_dp_saw_purge)); then
        _dp_end="lost-folder $_dp_dir/" _dp_detail='' _dp_saw_purge=1
    fi
}

# In a subshell. Prints no more than the number of files that match, and fails if nothing does.
_dp_count() {
    local file matches folders=() count=0
    PATH=$_dp_path
    cd "$_dp_tree/$_dp_dir" 2>/dev/null || return
    # The driver checks these when it collects.
    _dp_can_expand "$1" || { echo 0; return; }
    _dp_expand "$1"
    ((${#matches[@]})) || return
    for file in "${matches[@]}"; do
        [[ -f $file ]] && count=$((count + 1))
        [[ -d $file && $1 != *'**'* ]] && folders+=("$file")
    done
    if ((${#folders[@]})); then
        count=$((count + $(find -L "${folders[@]}" -name '.dispatcher*' -prune -o -type f -print0 2>/dev/null | tr -dc '\0' | wc -c)))
    fi
    echo "$count"
}
