# shellcheck shell=bash disable=SC2154,SC2034
# Noticing inputs that a scratch disk has purged. Tasks and set-ups may also use their inputs up.
#
# $_dp_begun exists once a set-up has begun in the tree. $_dp_begun.used exists once one is through, and
# names the common inputs that set-ups have used up.
# Owns: _dp_lacks (by the task's number), _dp_lacks_common, _dp_common_result.

_dp_lacks=() _dp_lacks_common='' _dp_common_result=lost-common

# Before the user's set-up.
_dp_check_inputs() {
    local entry list=$_dp_run/jobs/$_dp_name.inputs gone=''
    if [[ -e $_dp_begun.used ]]; then
        _dp_common_result="gone-common"
        _dp_report_lacking_common
    elif [[ ! -e $_dp_begun ]]; then
        _dp_each_lacking_common _dp_note_lacking
        _dp_refresh "$_dp_run/tags"
        [[ -e $_dp_begun ]] && _dp_lacks_common=''  # Another job's set-up has begun meanwhile.
    fi
    [[ $_dp_lacks_common ]] || : >"$_dp_begun"
    [[ ! -e $list ]] || ((_dp_requeued || _dp_replicated)) || while IFS= read -r -d '' entry; do
        _dp_is_there "$_dp_tree" "${entry#* }" && continue
        if [[ $entry == -* ]]; then gone=${entry#* }; else _dp_lacks[${entry%% *}]=${entry#* }; fi
    done <"$list"
    [[ -z $gone ]] || _dp_event "warn the input $gone is gone: a task has used it up, or it was purged"
}

# After it.
_dp_note_used_up() {
    [[ -e $_dp_common_list && -z $_dp_lacks_common ]] || return 0
    _dp_each_lacking_common printf '\037%s\037' >>"$_dp_begun.used"
}

# The driver sends these again.
_dp_report_lacking_common() { _dp_each_lacking_common _dp_report_lacking; }
_dp_report_lacking() { _dp_note_lacking "$1"; _dp_event "lacks $1"; }
_dp_note_lacking() { _dp_lacks_common="$1 (common)"; }

# _dp_each_lacking_common COMMAND...: give it each common input that is gone, unless a set-up has used it up.
_dp_each_lacking_common() {
    local entry used=''
    [[ -e $_dp_common_list ]] || return 0
    [[ -s $_dp_begun.used ]] && IFS= read -r -d '' used <"$_dp_begun.used"
    while IFS= read -r -d '' entry; do
        _dp_is_there "$_dp_tree" "$entry" || [[ $used == *$'\037'"$entry"$'\037'* ]] || "$@" "$entry"
    done <"$_dp_common_list"
}
