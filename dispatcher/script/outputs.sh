# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# What the runner learns of a task's outputs: that they are there, how many, and that nothing is still writing them.

# _dp_matching PATTERN...: NUL-ended names.
_dp_matching() (
    local pattern file IFS=
    set +efu
    shopt -u dotglob failglob nocaseglob
    for pattern; do
        if [[ -e $pattern ]]; then printf './%s\0' "$pattern"; continue; fi
        for file in ./$pattern; do [[ -e $file ]] && printf '%s\0' "$file"; done
    done
    return 0
)

# _dp_find FOLDER ACTIONS PATTERN...: `find` with those actions on each file that the patterns cover.
_dp_find() (
    PATH=$_dp_path
    cd "$1" 2>/dev/null || exit 0
    if ! { type -P find && type -P xargs; } >/dev/null; then
        _dp_matching "${@:3}" | _dp_find_by_hand "$2"
        exit
    fi
    # shellcheck disable=SC2016
    _dp_matching "${@:3}" | xargs -0 "$BASH" -c \
        '((!$#)) || exec find -L "$@" -name .dispatcher -prune -o -type f '"$2" find 2>/dev/null
)

# Slim images have no findutils. This takes the actions that are used here, but for the one that needs change times.
_dp_find_by_hand() {
    local file files=() next=0 command=${1#-exec }
    [[ $1 != *%C@* ]] || return
    shopt -s dotglob nullglob
    set +f
    while IFS= read -r -d '' file; do files+=("$file"); done
    while file=${files[next++]} && [[ $file ]]; do
        [[ $file == */.dispatcher ]] && continue
        [[ -d $file ]] && files+=("$file"/*)
        [[ -f $file ]] && case $1 in
            -print) printf '%s\n' "$file" ;;
            -print0) printf '%s\0' "$file" ;;
            -exec*) ${command%% \{*} "$file" ;;
            *%T@*) stat -L -c '%y %s %n' "$file" ;;
        esac
    done 2>/dev/null
    return 0
}

_dp_check_outputs() {
    [[ $_dp_more && $_dp_maybe ]] && { _dp_count_outputs; return; }
    for _dp_pattern in "${_dp_outputs[@]}"; do
        [[ -f $_dp_tree/$_dp_dir/$_dp_pattern ]] || { _dp_count_outputs; return; }
    done
}

# For folders and wildcards. The driver compares the count with what it finds, and so sees a later loss of a part.
_dp_count_outputs() {
    local pattern count total=0
    for pattern in "${_dp_outputs[@]}"; do
        count=1
        [[ -f $_dp_tree/$_dp_dir/$pattern ]] || count=$(_dp_count "$pattern") || { _dp_end="missing $pattern"; return; }
        total=$((total + count))
    done
    for pattern in ${_dp_more:+"${_dp_maybe[@]}"}; do
        count=$(_dp_count "$pattern") && total=$((total + count))
    done
    _dp_counted=" $total"
    # A purge by age that took files of this task as it ran took the older task list too. Later tasks are younger.
    if [[ $_dp_tree == "$_dp_run"/* && ! -e $_dp_run/jobs/$_dp_name.tasks ]] && ((!_dp_saw_purge)); then
        _dp_end="lost-folder $_dp_dir/" _dp_counted='' _dp_saw_purge=1
    fi
}

# Bash 3.2 does not know **, and later ones take exponential time over several.
_dp_can_expand() { [[ $1 != *'**'* ]] || { [[ $1 != *'**'*'**'* ]] && shopt -s globstar 2>/dev/null; }; }

# In a subshell. Prints no more than the number of files that match, and fails if nothing does.
_dp_count() {
    local file matches=() folders=() count=0 IFS=
    PATH=$_dp_path
    set +f
    shopt -u dotglob failglob nocaseglob
    cd "$_dp_tree/$_dp_dir" 2>/dev/null || return
    # The driver checks these when it collects.
    _dp_can_expand "$1" || { echo 0; return; }
    # shellcheck disable=SC2206
    if [[ -e ./$1 ]]; then matches=("./$1"); else matches=(./$1); fi
    [[ ${#matches[@]} -gt 1 || -e ${matches[0]} ]] || return
    for file in "${matches[@]}"; do
        [[ -f $file ]] && count=$((count + 1))
        [[ -d $file && $1 != *'**'* ]] && folders+=("$file")
    done
    if ((${#folders[@]})); then
        count=$((count + $(find -L "${folders[@]}" -name '.dispatcher*' -prune -o -type f -print0 2>/dev/null | tr -dc '\0' | wc -c)))
    fi
    echo "$count"
}

# Which common outputs change while a task runs: its part of them, and that of any task beside it.

_dp_list_common() {
    _dp_find "$_dp_tree" "-printf '%C@ %s %p\\0'" "${_dp_common_patterns[@]}" >|"$1"
}

# One listing serves as a task's "after" and the next one's "before". Without GNU find nothing is said.
_dp_before_part() {
    _dp_part_began=$SECONDS _dp_listing_is_own=''
    [[ -e $_dp_tmp/common.$_dp_slot ]] || { _dp_list_common "$_dp_tmp/common.$_dp_slot" && _dp_listing_is_own=1; }
}

_dp_report_part() {
    local PATH=$_dp_path before=$_dp_tmp/common.$_dp_slot after=$_dp_tmp/after.$_dp_slot line names='' count=0
    # Listing a large folder after each short task would cost more than the tasks.
    ((SECONDS - _dp_part_began >= _dp_listed_size / 100000)) || return 0
    if ! { _dp_list_common "$after" && LC_ALL=C sort -z "$before" "$before" "$after" | LC_ALL=C uniq -zu >|"$after.new"; }; then
        return 0
    fi
    _dp_listed_size=$(wc -c <"$after")
    mv -f "$before" "$before.old" && mv -f "$after" "$before"
    while IFS= read -r -d '' line; do
        line="${line%% *} ${line#* ./}" count=$((count + 1))
        if ((count > 100)) || [[ $line == *[[:cntrl:]]* ]]; then return 0; fi
        if [[ $_dp_listing_is_own ]] && ! grep -qaF -e " ./${line#* }" "$before.old"; then line=+$line; fi
        names=$names$'\037'${line/ .\// }
    done <"$after.new"
    _dp_event "wrote $_dp_i $names"
}

# Processes that a task has left in its process groups, which are in $_dp_left.

# `timeout` and `setsid` leave the group. On Linux, a task's processes also inherit a pipe, which says when all are gone.
_dp_make_tether() {
    _dp_tether=/dev/null _dp_is_tethered=0
    [[ -r /proc/$$/stat ]] && ((BASH_VERSINFO[0] > 3)) && exec 194< <(:) || return 0
    read -r -u 194
    if { : >/dev/fd/194; } 2>/dev/null; then _dp_tether=/dev/fd/194 _dp_is_tethered=1; fi
}

_dp_end_leftovers() {
    local PATH=$_dp_path pause before group
    if [[ $_dp_end == ok ]]; then
        # A `tee` on the task's output, or a program's helper, ends by itself in a moment.
        for pause in 0.02 0.2 0.8 1; do
            _dp_list_leftovers || break
            [[ $pause == 0.8 ]] && before=$(_dp_describe_outputs)
            sleep "$pause"
        done
        _dp_is_stopping || _dp_await_late_signal
        _dp_is_stopping && _dp_end=stopped _dp_stopped=1  # They may have ended for that reason.
    fi
    if [[ $_dp_end == ok ]] && _dp_list_leftovers; then
        _dp_event "warn task $_dp_dir left processes running in the background"
        if [[ $(_dp_describe_outputs) != "$before" ]] || _dp_has_output_open || _dp_has_more_to_run; then _dp_end=background; fi
    fi
    # One that has left the group may be meant to stay, unless it would spoil an output.
    [[ $_dp_end == background ]] && for group in $_dp_leftovers; do kill -KILL "${group##*/}" 2>/dev/null; done
    for group in $_dp_left; do kill -KILL -- "-$group" 2>/dev/null; done
    _dp_left=''
    _dp_make_tether
}

# Sets $_dp_leftovers, and fails if there are none. A dead process stays in its group until it is reaped.
_dp_list_leftovers() {
    local file line state group
    _dp_leftovers=''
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
        [[ "$_dp_left " == *" ${line%% *} "* || ${file%/stat}/fd/195 -ef /dev/fd/194 ]] && _dp_leftovers="$_dp_leftovers ${file%/stat}"
    done
    [[ $_dp_leftovers ]]
}

_dp_describe_outputs() { _dp_find "$_dp_tree/$_dp_dir" '-exec ls -lnL {} +' "${_dp_outputs[@]}" ${_dp_more:+"${_dp_maybe[@]}"}; }

# A shell that is about to be killed with the task's group is a part of the command that has yet to run.
_dp_has_more_to_run() {
    local process line
    [[ $_dp_is_strict ]] && for process in $_dp_leftovers; do
        [[ $process/exe -ef $BASH || $process/exe -ef /bin/sh ]] && read -r line 2>/dev/null <"$process/stat" || continue
        line=${line##*) } line=${line#* * }
        [[ "$_dp_left " == *" ${line%% *} "* ]] && return
    done
    return 1
}

# The logs do not count: every process of the task has them open.
_dp_has_output_open() {
    local process descriptor file key value open=()
    for process in $_dp_leftovers; do
        for descriptor in "$process"/fd/*; do
            [[ -f $descriptor && ! $descriptor -ef $_dp_tree/$_dp_dir/$_dp_out ]] || continue
            [[ $descriptor -ef $_dp_tree/$_dp_dir/$_dp_err ]] && continue
            while read -r key value; do
                [[ $key == flags: && $value == *[12] ]] && open+=("$descriptor")
            done 2>/dev/null <"${descriptor/\/fd\///fdinfo/}"
        done
    done
    ((${#open[@]})) || return 1
    _dp_is_one_of "$_dp_tree/$_dp_dir" "${_dp_outputs[@]}" ${_dp_more:+"${_dp_maybe[@]}"} ||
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
