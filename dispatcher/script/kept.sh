# shellcheck shell=bash
# Data that lives on the machine: remote inputs and outputs. It needs files.sh and leftovers.sh. Names are NUL-ended.

# facts FOLDER: names in; as `survey` for each file that is or lies below one of them, through links.
facts() {
    local name found=()
    enter "$1"
    while IFS= read -r -d '' name; do
        reach "$name"
        _dp_refresh "$name"
        [[ -e $name ]] && found+=("$name")
    done
    ((${#found[@]})) || return 0
    printf '%s\0' "${found[@]}" | xargs -0 "$BASH" -c "$(declare -f describe_below); describe_below -L \"\$@\"" facts
}

# twin FILE NAME: a second name where that can be had, or else a copy. It appears whole.
twin() {
    [[ -d ${2%/*} ]] || mkdir -p "${2%/*}" || return
    [[ ! -L $1 ]] && ln "$1" "$2" 2>/dev/null && return
    cp -p "$1" "${2%/*}/.dispatcher-$$.part" && mv -f "${2%/*}/.dispatcher-$$.part" "$2"
}

# keep_files ROOT ASIDE IS_PRIVATE: pairs in, of a file or nothing, and its name below ROOT. What had that goes aside.
keep_files() {
    local file name aside=$2.$$.$RANDOM
    mkdir -p "$1" && cd "$1" || return
    while IFS= read -r -d '' file && IFS= read -r -d '' name; do
        [[ -d ${name%%/*} ]] || { mkdir "${name%%/*}" && { ((!$3)) || chmod go-rwx "${name%%/*}"; }; } || return
        [[ $file -ef $name ]] && continue
        [[ ! -e $name ]] || { mkdir -p "$aside/${name%/*}" && mv -f "$name" "$aside/$name"; } || return
        [[ -z $file ]] || twin "$file" "$name" || return
    done
}

# lend_files TREE: such pairs in.
lend_files() {
    local file name
    mkdir -p "$1" && cd "$1" || return
    while IFS= read -r -d '' file && IFS= read -r -d '' name; do
        [[ -e $name ]] || twin "$file" "$name" || return
    done
}

# remove_files ROOT: with the folders that are then empty.
remove_files() {
    local name
    enter "$1"
    while IFS= read -r -d '' name; do
        rm -f "./$name" || return
        rmdir -p "${name%/*}" 2>/dev/null
    done
    return 0
}
