# shellcheck shell=sh disable=SC2154,SC3028
# What the lines of environment.py call. Any sh can run this. It needs _dp_warn and _dp_die.

# _dp_module VERB NAME...: some module systems report a failure only in words.
_dp_module() {
    module "$@" 2>|"$_dp_said"
    _dp_status=$? _dp_words=''
    while IFS= read -r _dp_line || [ "$_dp_line" ]; do
        printf '%s\n' "$_dp_line" >&2
        [ -z "$_dp_line" ] || _dp_words="$_dp_words $_dp_line"
    done <"$_dp_said"
    case $_dp_status$_dp_words in 0*ERROR:* | [1-9]*) ;; *) return 0 ;; esac
    if [ "$1" = load ] || [ "$_dp_is_strict" ]; then _dp_die "module $* failed:$_dp_words"; fi
    _dp_warn "$_dp_status" "module $*"
}

# _dp_not_activated STATUS ENTRY: the tasks would run with whatever programs the node has.
_dp_not_activated() {
    [ -z "$_dp_is_strict" ] || _dp_die "source_list: '$2' returned $1; strategy.strict_shell: false allows that"
    _dp_warn "$@"
}

# Like source, look on PATH for a name without a slash.
_dp_need() {
    [ -r "$1" ] && return
    _dp_rest=$PATH:
    case $1 in */*) _dp_rest='' ;; esac
    while [ "$_dp_rest" ]; do
        [ -f "${_dp_rest%%:*}/$1" ] && return
        _dp_rest=${_dp_rest#*:}
    done
    _dp_die "source_list: $1 does not exist${HOSTNAME:+ on $HOSTNAME}"
}
