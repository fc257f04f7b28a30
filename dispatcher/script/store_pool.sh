# shellcheck shell=bash disable=SC2154,SC2034
# The hooks of pool.sh for a job that shares no disk with the others: claims and hints are objects in the store.

_dp_get() { _dp_got=''; _dp_store get "$1" "$_dp_run/got" && read -r _dp_got <"$_dp_run/got"; }
_dp_put() { echo "$2" >|"$_dp_run/put" && _dp_store hint "$_dp_run/put" "$1"; }

_dp_take_claim() {
    echo "${2:-$_dp_name}" >|"$_dp_run/put" || return 2
    _dp_store create "$_dp_run/put" "$1"
    _dp_status=$?
    ((_dp_status == 1 && !_dp_requeued)) || return "$_dp_status"
    # The reply to a first try may have been lost.
    _dp_get "$1" || return 2
    [[ $_dp_got == "${2:-$_dp_name}" ]]
}

_dp_fetch_file() { [[ -e $_dp_run/$1 ]] || _dp_store get "$1" "$_dp_run/$1" || { rm -f "$_dp_run/$1"; return 1; }; }

_dp_has_tag() {
    [[ -e $_dp_run/tags/$1 || -e $_dp_run/waiting/$1 ]] && return
    _dp_store get "tags/$1" "$_dp_run/got" && : >|"$_dp_run/waiting/$1"
}

_dp_get_ready() {
    local PATH=$_dp_path LD_LIBRARY_PATH=$_dp_libraries _dp_inputs=$_dp_run/inputs.$_dp_slot _dp_unpack_options=()
    printf '%s\0' "$_dp_next" >"$_dp_run/jobs/slot.$_dp_slot"  # For _dp_send_logs.
    [[ -d $_dp_inputs ]] && mv "$_dp_inputs" "$_dp_inputs.last"
    mkdir -p "$_dp_inputs"
    ((_dp_shared)) && _dp_unpack_options=(--skip-old-files)
    if ((_dp_shared || _dp_is_fed)); then  # A neighbour may be unpacking the same files, or at work on them.
        until mkdir "$_dp_run/unpacking" 2>/dev/null || _dp_is_stopping; do sleep 0.1; done
    fi
    { _dp_clear_for_task && _dp_fetch_task && _dp_note_inputs && _dp_restore_task; } || _dp_lacks[_dp_i]="in the store"
    ((_dp_shared || _dp_is_fed)) && rmdir "$_dp_run/unpacking"
    rm -rf "$_dp_inputs.last"
}

# This job may have tried the task before. All that it needs of that attempt is in the store.
_dp_clear_for_task() {
    _dp_marks=$_dp_run/marks/${_dp_tag%_*}
    [[ -e $_dp_run/tags/$_dp_tag ]] && return
    if [[ -e $_dp_marks.0 ]]; then
        [[ $_dp_retry_from == folder ]] && ((_dp_shared)) && return  # That is in no store.
        _dp_mark end && _dp_go_back_to 0 "${_dp_spare[@]}" && _dp_forget_attempts || return
    fi
    ((!_dp_is_pipeline)) || declare -p _dp_scope >|"$_dp_marks.scope"  # For store_fed.sh.
    _dp_mark 0
}

# Inputs that match a common output are not this job's work. The pause is as in _dp_fetch.
_dp_note_inputs() {
    [[ -e $_dp_run/stored && $_dp_pack ]] && ((!_dp_shared)) || return 0
    _dp_survey | grep -zF $'\t'"./$_dp_dir/" | tee -a "$_dp_run/fetched" >>"$_dp_run/stored"
    sleep 0.02
}
