# shellcheck shell=bash disable=SC2154,SC2016
# Telling the driver and the user.
#
# Owns: _dp_time, _dp_failed_command.

_dp_now() {
    if [[ $EPOCHREALTIME ]]; then _dp_time=${EPOCHREALTIME/,/.}; else _dp_time=$((_dp_epoch + SECONDS)); fi
}

# Opened for each event: on NFS, closing is what lets other hosts see it.
_dp_event() {
    ((_dp_chief)) || return 0
    _dp_now
    printf '%s %s\n' "$_dp_time" "${1//[$'\n\r\001']/ }" >>"$_dp_run/events/$_dp_name"
}

_dp_warn() {
    echo "dispatcher: '$2' returned $1" >&2
    _dp_event "warn '$2' returned $1"
}

_dp_die() {
    echo "dispatcher: $1" >&2
    _dp_event "warn $1"
    exit 1
}

# _dp_name_failed_command STATUS: sets $_dp_failed_command to words on the part of a command that failed so, if one did.
_dp_name_failed_command() {
    local note
    _dp_failed_command=''
    [[ -s $_dp_errors ]] || return 0
    while IFS= read -r -d '' note; do
        [[ $note == "$1 "* ]] || continue
        note=${note#* }
        [[ $note == 'return "$1"' || $note == _dp_end_relaxing* ]] && note="source"
        [[ -z $note || $note == *_dp_* ]] && continue
        _dp_failed_command="\`${note:0:150}\` returned $1; \`|| true\` after it, or strategy.strict_shell: false, allows that"
        break
    done <"$_dp_errors"
    : >|"$_dp_errors"
}
