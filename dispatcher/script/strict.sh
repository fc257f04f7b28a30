# shellcheck shell=sh disable=SC3028,SC3040,SC3041,SC3045,SC3047
# A command fails when a part of it fails. strict.py puts the calls into users' text. Any sh can run this, as an
# image may have no bash.
#
# Each part that fails adds its status and its text to the file $_dp_parts, with a NUL after them.

_dp_be_strict() {
    if [ "${BASH_VERSION-}" ]; then
        set -E -o pipefail
        trap '_dp_note_part $? "$BASH_COMMAND"' ERR
    elif (set -o pipefail) 2>/dev/null; then
        set -o pipefail
    fi
    set -e
}

_dp_note_part() {
    case $- in *e*) printf '%s %s\0' "$1" "$2" 2>/dev/null >>"${_dp_parts:-/dev/null}" || : ;; esac
}

# _dp_lost_its_reader STATUS, with the writer's standard error on 3. A program that ignores SIGPIPE, as Python does,
# has an ordinary status. Then it must have said why, and the pipe must be closed, which makes it ready to read.
_dp_lost_its_reader() {
    [ "$1" -eq 0 ] && return 0
    if [ "$1" -ne 141 ]; then
        [ -f /dev/fd/3 ] && read -r -t 0 <&1 || return 1
        case $(tail -n 2 /dev/fd/3) in *[Bb]roken*[Pp]ipe* | *EPIPE*) ;; *) return 1 ;; esac
    fi
    : >|"${_dp_parts:-/dev/null}" || :
}

# Around `source`: what happens inside a sourced file is its own business.
_dp_relax() {
    _dp_was_strict=''
    case $- in *e*) _dp_was_strict=1 ;; esac
    set +e
    [ -z "${BASH_VERSION-}" ] || set +o pipefail
}

_dp_end_relaxing() {
    [ -z "$_dp_was_strict" ] || _dp_be_strict
    return "$1"
}
