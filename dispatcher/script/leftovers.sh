# shellcheck shell=bash disable=SC2016
# Keeping the files that a run has left, on the far side. It needs files.sh. A lot is a run's folder that has been rid
# of all that has a copy, and renamed.

# survey RUN_FOLDER: NUL-ended folders in, or none for the trees and the logs; SIZE TIME NAME of each plain file out.
survey() {
    local name starts=() has_any=''
    enter "$1"
    while IFS= read -r -d '' name; do
        has_any=1
        _dp_is_there . "$name" && [[ -d $name ]] && starts+=("$name")
    done
    [[ $has_any ]] || for name in work.* logs; do [[ -d $name ]] && starts+=("$name"); done
    ((${#starts[@]})) || return 0
    # By an old size, a file would pass for one that has a copy.
    _dp_is_cached_by_hosts . && printf '%s\0' "${starts[@]}" | xargs -0 "$BASH" -c 'find "$@" -type f -print0' find 2>/dev/null |
        while IFS= read -r -d '' name; do _dp_refresh "$name"; done
    printf '%s\0' "${starts[@]}" | xargs -0 "$BASH" -c "$(declare -f describe_below); describe_below \"\$@\"" survey
}

# A task may have closed a folder. Any complaint but of a file that has just gone means that the list is short.
describe_below() {
    local facts=(-printf '%s %T@ %p\0') format=(-c '%s %Y')
    if ! find . -prune -printf '' 2>/dev/null; then
        stat "${format[@]}" . >/dev/null 2>&1 || format=(-f '%z %m')
        facts=(-exec "$BASH" -c 'for name in "${@:3}"; do facts=$(stat "$1" "$2" "$name") && printf "%s %s\0" "$facts" "$name"; done; :' stat "${format[@]}" {} +)
    fi
    { ! find "$@" -type d ! -perm -500 -exec chmod u+rwx {} \; -o -type f "${facts[@]}" 2>&1 >&3 | grep -vi 'no such file' >&2; } 3>&1
}

# ends FILE SIZE
ends() { head -c "$2" "$1" && tail -c "$2" "$1"; }

# home_of_lots ROOT: in a root that several users share, each has one.
home_of_lots() {
    if [[ -e $1/leftovers && ! -O $1/leftovers ]]; then echo "leftovers.$(id -u)"; else echo leftovers; fi
}

# keep_lot RUN_FOLDER LOT: the NUL-ended names of the files that have a copy in. It may be repeated after a kill.
keep_lot() {
    local name lot=$2
    [[ -d $1 ]] || { cat >/dev/null; return; }
    cd "$1" || return
    rm -rf claims  # First: without that folder, a late copy of a job runs nothing.
    xargs -0 rm -f --  2>/dev/null
    for name in *; do [[ $name == work.* || $name == logs ]] || rm -rf "./$name"; done
    find . -depth -type d ! -name . -exec rmdir {} + 2>/dev/null
    # Between two disks mv copies, and a kill may have left a part of the files on each.
    while [[ -e $lot ]]; do lot=$lot+; done
    cd .. && (umask 077 && mkdir -p "${lot%/*}") && chmod go-rwx "$1" && touch "$1" && mv "$1" "$lot"
}

# list_lots ROOT: the time and the name of each.
list_lots() {
    local home
    home=$(home_of_lots "$1")
    enter "$1"
    set -- "$home"/*
    [[ ! -e $1 ]] || stat -c '%Y %n' "$@" 2>/dev/null || stat -f '%m %N' "$@" 2>/dev/null || :
}

# remove_lots ROOT LOT...
remove_lots() {
    enter "$1"
    rm -rf "${@:2}" 2>/dev/null || { chmod -R u+rwx "${@:2}" 2>/dev/null; rm -rf "${@:2}"; } || return
    rmdir "${2%/*}" 2>/dev/null || :
}
