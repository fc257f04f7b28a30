# shellcheck shell=bash disable=SC2154,SC2034,SC2016
# Marks: what a task's folder held at some moment. attempts.sh says when they are made, and the driver's audit reads them.
#
# A mark has the task's tag, and then a line for each file and folder: `/` and its name, with 0x1f for a line break. Its
# own time says when that was, by the clock of the disk. It covers $_dp_scope, which is `.` or, in a folder that tasks
# share, the patterns that are this one's alone. Making one takes only built-ins.
# Owns: _dp_marks (the path that the task's marks begin with), _dp_glob_options, _dp_can_note.

_dp_note_glob_options() { _dp_glob_options=$(shopt -p dotglob nullglob failglob nocaseglob; shopt -po noglob); }

# _dp_mark NAME [FILE]: with FILE, a line `+/NAME` is added for each that is not older than that.
_dp_mark() { { echo "$_dp_tag"; _dp_list_scope "$2"; } 2>/dev/null >|"$_dp_marks.$1"; }

# How an attempt has left the user's files that $_dp_originals covers, as lines `=TIME ./PATH` in its mark `end`. Small
# ones that were written since the run began also get `DIGEST  ./PATH`, as the same content may have been written again.
# A line `=` says that this `find` can tell.
_dp_mark_originals() {
    local -x _DP_FROM=$_dp_run/manifest.json
    : "${_dp_can_note:=$(PATH=$_dp_path find / -maxdepth 0 -printf yes 2>/dev/null || echo no)}"
    [[ $_dp_can_note == yes ]] || return 0
    echo '=' 2>/dev/null >>"$_dp_marks.end"
    _dp_find "$_dp_tree" '-printf "=%T@ %p\n" -newer "$_DP_FROM" -size -1025k -exec sha256sum {} +' \
        "${_dp_originals[@]}" 2>/dev/null >>"$_dp_marks.end"
}

_dp_list_scope() {
    local root=$_dp_tree/$_dp_dir reference=$1 pattern IFS=
    set +f
    shopt -s dotglob nullglob
    shopt -u failglob nocaseglob
    for pattern in "${_dp_scope[@]}"; do
        if [[ $pattern == . ]]; then
            _dp_list_paths "$root"/*
        elif [[ -e $root/$pattern || -L $root/$pattern ]]; then
            _dp_list_paths "$root/$pattern"
        elif [[ $pattern == *[*?[]* ]]; then
            # shellcheck disable=SC2086
            _dp_list_paths "$root"/$pattern
        fi
    done
    eval "$_dp_glob_options"
    return 0
}

# With all that is below them. No link is followed.
_dp_list_paths() {
    local path name
    for path; do
        [[ $path == */.dispatcher || $path == */.dispatcher-*.part ]] && continue
        name=${path:${#root}} name=${name//$'\n'/$'\037'}
        printf '%s\n' "$name"
        [[ $reference && ! $reference -nt $path ]] && printf '+%s\n' "$name"
        [[ -d $path && ! -L $path && ! $path -ef $_dp_run ]] && _dp_list_paths "$path"/*
    done
}

# _dp_names_in MARK [BUT_NOT_IN]
_dp_names_in() {
    if [[ $2 ]]; then grep -a '^/' "$_dp_marks.$1" | grep -avxFf "$_dp_marks.$2"; else grep -a '^/' "$_dp_marks.$1"; fi
}

# _dp_is_among /NAME NAME...
_dp_is_among() {
    local other
    for other in "${@:2}"; do [[ $other && ($1 == "/$other" || "/$other" == "$1"/*) ]] && return; done
    return 1
}

# _dp_changed_since MARK: those of its files that were written or removed before the mark `end`, but for the logs.
_dp_changed_since() (
    export PATH=$_dp_path LC_ALL=C _DP_FROM=$_dp_marks.$1 _DP_UNTIL=$_dp_marks.end
    {
        _dp_names_in "$1" end
        _dp_names_in "$1" | while IFS= read -r name; do
            path=$_dp_tree/$_dp_dir${name//$'\037'/$'\n'}
            if [[ ! -e $path && ! -L $path ]]; then
                [[ $_dp_in_place ]] || printf '%s\n' "$name"  # Purged. In place, that is its user's business.
            elif [[ -f $path && ! $_DP_FROM -nt $path && ! $path -nt $_DP_UNTIL ]]; then
                printf '%s\n' "$name"
            fi
        done
        # `mv` and `cp -p` leave an old modification time.
        {
            _dp_find "$_dp_tree/$_dp_dir" '-cnewer "$_DP_FROM" ! -cnewer "$_DP_UNTIL" -print' "${_dp_scope[@]}"
            _dp_moved_since "$1"
        } | sed 's|^[./]*/|/|' | grep -axFf "$_DP_FROM"
    } 2>/dev/null | while IFS= read -r name; do
        _dp_is_among "$name" "$_dp_out" "$_dp_err" || [[ $name == */__pycache__/* ]] || printf '%s\n' "${name#/}"
    done
)

# _dp_moved_since MARK: those of its links that are new, and folders that were moved. What they lead to keeps its times.
_dp_moved_since() (
    cd "$_dp_tree/$_dp_dir" || exit
    _dp_names_in "$1" | while IFS= read -r name; do
        name=.${name//$'\037'/$'\n'}
        [[ -L $name || -d $name ]] && printf '%s\0' "$name"
    done | xargs -0 "$BASH" -c '((!$#)) || exec find "$@" -prune -cnewer "$_DP_FROM" ! -cnewer "$_DP_UNTIL" \
        \( -type l -o ! -newer "$_DP_FROM" \) -print' find
)

# _dp_go_back_to MARK NAME...: set aside what came between that mark and `end`, but for those names.
_dp_go_back_to() (
    export PATH=$_dp_path LC_ALL=C
    umask 077
    aside=$_dp_aside/$_dp_name.$_dp_i.$SECONDS/$_dp_dir folder='' moved=/ batch=()
    move() { ((!${#batch[@]})) || { mkdir -p "$aside$folder" && mv -f "${batch[@]}" "$aside$folder/"; } || exit; batch=(); }
    _dp_mark now  # The scope may have narrowed since.
    while IFS= read -r name; do
        name=${name//$'\037'/$'\n'}
        if [[ $name == "$moved"/* ]] || _dp_is_among "$name" "${@:2}"; then continue; fi
        [[ ${name%/*} == "$folder" && ${#batch[@]} -lt 200 ]] || move
        folder=${name%/*} moved=$name batch+=("$_dp_tree/$_dp_dir$name")
    done < <(_dp_names_in end "$1" | grep -axFf "$_dp_marks.now")
    move
)
