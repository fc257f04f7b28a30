# shellcheck shell=bash
# What SSHContext does on the far side, with bash and POSIX tools alone, in the C locale. Lists come on standard input.
# It needs shared_disk.sh.

# A folder that is not there has no files. One that cannot be entered may have: status 75 means try later.
enter() {
    cd "$1" 2>/dev/null || { _dp_reach / "$1" && cd "$1" 2>/dev/null; } && return
    # shellcheck disable=SC2164
    case $(cd "$1" 2>&1) in *'No such file'* | *'Not a directory'*) exit 0 ;; esac
    cd "$1" || exit 75
}

# The folders on the way to a file. Lists have a folder's names together.
reach() {
    [[ ./${1%/*} == "$reached" ]] && return
    reached=./${1%/*}
    _dp_reach . "${1%/*}"
}

# Each line: OFFSET NAME. Prints \001 NAME \001 SIZE \001 and that many bytes for each file that exists.
# One wc sizes them all, so only files with news cost a process.
read_files() {
    local offset name size names=() offsets=() i=0
    enter "$1"
    while read -r offset name; do
        reach "$name"
        [[ -f $name ]] && names+=("$name") offsets+=("$offset")
    done
    ((${#names[@]})) || return 0
    printf '%s\n' "${names[@]}" | xargs wc -c | while read -r size name; do
        while ((i < ${#names[@]})) && [[ $name != total && ${names[i]} != "$name" ]]; do i=$((i + 1)); done
        [[ ${names[i]} == "$name" ]] || continue
        offset=${offsets[i]}
        ((offset >= 0)) || offset=$((size + offset < 0 ? 0 : size + offset))
        size=$((size > offset ? size - offset : 0))
        printf '\001%s\001%s\001' "$name" "$size"
        ((size == 0)) || tail -c "+$((offset + 1))" "$name" | head -c "$size"
    done
}

# create_files FOLDER CONTENT, with lines as for read_files.
create_files() {
    local offset name
    enter "$1"
    set -C
    while read -r offset name; do
        { printf %s "$2" >"$name"; } 2>/dev/null
        _dp_is_there . "$name" || [[ ! -d ${name%/*} ]] || printf %s "$2" >"$name" || return
        echo "$offset $name"
    done | read_files .
    return "${PIPESTATUS[0]}"
}

# NUL-ended starting points in, up to an empty one; the NUL-ended files below them, an empty name, then the folders, out.
list_files() {
    local name found=()
    enter "$1"
    while IFS= read -r -d '' name && [[ $name ]]; do
        reach "$name"
        [[ -e $name ]] && found+=("$name")
    done
    ((${#found[@]})) || return 0
    for name in f d; do
        # Any complaint but of a loop of links, or of a file that has just gone, means that the list is short.
        # shellcheck disable=SC2016
        printf '%s\0' "${found[@]}" |
            xargs -0 "$BASH" -c 'find -L "$@" -name .dispatcher -prune -o -type "$0" -print0' "$name" 2>&1 >&3 |
            grep -viE 'loop|cycle|levels of symbolic|no such file' | grep '^find:' >&2 && return 1
        printf '\0'
    done 3>&1
}

# list_logs FOLDER MOST_BYTES: NUL-ended names in; those of the files that are neither empty nor longer out.
list_logs() {
    local name found=()
    enter "$1"
    while IFS= read -r -d '' name; do
        reach "$name"
        _dp_refresh "$name"
        [[ -f $name && -s $name && -r $name ]] && found+=("$name")
    done
    ((${#found[@]})) || return 0
    # shellcheck disable=SC2016
    printf '%s\0' "${found[@]}" | xargs -0 "$BASH" -c 'find -L "$@" ! -size "+$0c" -print0' "$2" 2>/dev/null || :
}

# send_files FOLDER MAY_COMPRESS: NUL-ended names in, an archive out. The list is kept in
# memory, so that results can leave a disk that is full.
send_files() {
    local name kind status names=() raw=0 packed=0
    cd "$1" || return
    while IFS= read -r -d '' name; do names+=("$name"); done
    _dp_refresh "${names[@]}"  # tar does not open a file that seems to be empty.
    kind=$(kind_of_tar)
    archive() {
        if [[ $kind == plain ]]; then
            # It takes no list of names, so there may be several archives, one after another.
            printf '%s\0' "${names[@]}" | xargs -0 tar --no-recursion -chf -
        else  # The POSIX format keeps the fractions of times.
            printf '%s\0' "${names[@]}" | COPYFILE_DISABLE=1 tar --format=posix --no-recursion -chf - --null -T -
        fi
    }
    if (($2)); then raw=$(archive 2>/dev/null | head -c 262144 | wc -c); fi
    if ((raw == 262144)); then packed=$(archive 2>/dev/null | head -c 262144 | gzip -1 | wc -c); fi
    if ((packed && packed * 10 < raw * 6)); then archive | gzip -1; else archive; fi
    status=${PIPESTATUS[0]}
    # GNU tar gives 1 for a file that grew meanwhile, as a log that tasks share does. For the others it is a failure.
    [[ $status == 0 || $kind$status == gnu1 ]]
}

kind_of_tar() {
    case $(tar --version 2>&1) in
        *'GNU tar'*) echo gnu ;;
        *bsdtar*) echo bsd ;;
        *) echo plain ;;
    esac
}

# set_time TIME FILE, with a time such as 2020-01-02T03:04:05.678Z. BusyBox takes only whole seconds.
set_time() {
    local digits=${1%.*}
    digits=${digits//[!0-9]/}
    touch -d "$1" "$2" 2>/dev/null || TZ=UTC0 touch -t "${digits:0:12}.${digits:12}" "$2"
}

# take_blob FILE SIZE: the input becomes FILE only if all of it came.
take_blob() {
    mkdir -p "${1%/*}" || return
    cat >"$1.$$" || { rm -f "$1.$$"; return 1; }
    [[ -e $1.$$ ]] || { echo "$1 was removed as it arrived" >&2; return 75; }
    (($(wc -c <"$1.$$") == $2)) && mv -f "$1.$$" "$1" && return
    rm -f "$1.$$"
    return 1
}

# take_blobs FOLDER: all that has come whole into it moves up.
take_blobs() {
    cd "$1" || return 75
    # shellcheck disable=SC2016
    printf '%s\0' * | xargs -0 "$BASH" -c 'mv -f "$@" ..' mv && cd .. && rmdir "${1##*/}"
}

# place HOW BLOB FILE MODE TIME. A file that is there goes first, as a task may have made it a link.
place() {
    rm -f "$3" && $1 "$2" "$3" && chmod "$4" "$3" && set_time "$5" "$3" && return
    [[ -e $2 ]] || return 75
    return 1
}

# The copy is private until its caller gives it a mode.
copy() (
    umask 077
    cp -f --reflink=auto "$1" "$2" 2>/dev/null || cp -f "$1" "$2"
)
