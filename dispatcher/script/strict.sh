# shellcheck shell=bash disable=SC2016,SC2034
# A command fails when a part of it fails. strict.py puts the calls into users' text. Any sh can read this, as an
# image may have no bash.
#
# Each part that fails adds its status and its text to the file $_dp_errors, with a NUL after them. The shell
# then runs $_dp_before_exit, and ends.
# Owns: _dp_piped, _dp_failed_writer, _dp_trap_exits, _dp_excused_at, _dp_was_strict.

_dp_be_strict() {
    if [ "${BASH_VERSION-}" ]; then
        _dp_piped='_dp_check_writers "${PIPESTATUS[@]}"'
        set -E
        trap '_dp_on_error $? "$BASH_COMMAND"' ERR
    else
        _dp_use_pipefail
    fi
    set -e
}

_dp_use_pipefail() { if (set -o pipefail) 2>/dev/null; then set -o pipefail; fi; }

_dp_note_error() { printf '%s %s\0' "$1" "$2" 2>/dev/null >>"${_dp_errors:-/dev/null}" || :; }

# _dp_on_error STATUS TEXT. Within a writer, such as a loop, a program that loses its reader has not failed, and the rest
# must run. Only `set +e` lets it, so from then on this trap does the work of errexit.
_dp_on_error() {
    case $-${_dp_trap_exits-} in *e*) ;; *) return 0 ;; esac
    if _dp_reader_has_left && { [ "$1" = 141 ] || _dp_blames_the_pipe; }; then
        set +e
        _dp_trap_exits=e
    else
        case $2 in *_dp_piped* | 'return "${!last}"') _dp_note_error "$1" "${_dp_failed_writer-}" ;; *) _dp_note_error "$1" "$2" ;; esac
        ${_dp_before_exit-:}
        [ -z "${_dp_trap_exits-}" ] || exit "$1"
    fi
}

# A closed pipe is ready to read. Bash 3.2 cannot ask that.
_dp_reader_has_left() { [ -p /dev/stdout ] && { [ "${BASH_VERSION%%.*}" = 3 ] || read -r -t 0 <&1; }; }

# _dp_check_writers STATUS... WRITER...: returns the last status of a pipeline that is a failure. See strict.py.
_dp_check_writers() {
    local last=$((($# + 1) / 2)) writer
    [ "${!last}" = 0 ] || { _dp_failed_writer=''; return "${!last}"; }
    while [ "$((last -= 1))" -gt 0 ]; do
        writer=${*:last+($# + 1)/2:1}
        case ${!last}:$writer in 0:* | 141:*) continue ;; *:1*) _dp_blames_the_pipe && continue ;; esac
        writer=${writer#?}
        _dp_failed_writer=$(printf %b "${writer//%/\\x}")
        return "${!last}"
    done
}

# A program that ignores SIGPIPE, as Python does, has an ordinary status. Then it must just have said why.
_dp_blames_the_pipe() {
    [ -f /dev/stderr ] && [ "$(wc -c </dev/stderr)" != "${_dp_excused_at-}" ] || return 1
    case $(tail -n 2 /dev/stderr) in *[Bb]roken*[Pp]ipe* | *EPIPE* | *'signal 13'*) ;; *) return 1 ;; esac
    _dp_excused_at=$(wc -c </dev/stderr)
}

# _dp_hear_the_background STATUS: errexit may have stopped lines in the background, which a plain `wait` does not tell.
_dp_hear_the_background() {
    case $1$- in 0*e*) ;; *) exit "$1" ;; esac
    [ -s "${_dp_errors:-/dev/null}" ] || return 0
    IFS=' ' read -r _dp_status _ <"$_dp_errors" || :
    exit "$_dp_status"
}

# Around `source`: what happens inside a sourced file is its own business.
_dp_relax() {
    _dp_was_strict=''
    case $- in *e*) _dp_was_strict=1 ;; esac
    set +e
}

_dp_end_relaxing() {
    [ -z "$_dp_was_strict" ] || _dp_be_strict
    return "$1"
}
