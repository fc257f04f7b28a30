# shellcheck shell=bash disable=SC2154,SC2015
# Finding the files that a task's patterns cover.

# _dp_expand PATTERN: sets the caller's `matches`, from the current folder. A name that exists is no pattern.
# Only for a subshell, as it changes options.
_dp_expand() {
    local file IFS=
    set +efu
    shopt -u dotglob failglob nocaseglob
    matches=()
    if [[ $1 && -e ./$1 ]]; then
        matches=("./$1")
    elif [[ $1 ]]; then
        for file in ./$1; do [[ -e $file ]] && matches+=("$file"); done
    fi
    return 0
}

# Bash 3.2 does not know **, and later ones take exponential time over several.
_dp_can_expand() { [[ $1 != *'**'* ]] || { [[ $1 != *'**'*'**'* ]] && shopt -s globstar 2>/dev/null; }; }

# _dp_matching PATTERN...: NUL-ended names.
_dp_matching() (
    local pattern matches
    for pattern; do
        _dp_expand "$pattern"
        ((!${#matches[@]})) || printf '%s\0' "${matches[@]}"
    done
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
