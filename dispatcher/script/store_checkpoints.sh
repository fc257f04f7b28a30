# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# Getting checkpoints into the object store while there is time: a job that is told to stop may have 30 s left.
#
# $_dp_tmp/storing.N exists while slot N's are on their way, and $_dp_tmp/stored.N says which were the last to arrive.

# As the attempt ends. It waits for an older copy that is on its way, which is as good if its checkpoint is the same.
_dp_keep_checkpoints() {
    local PATH=$_dp_path stored=''
    while [[ -e $_dp_tmp/storing.$_dp_slot ]]; do sleep 0.1; done
    IFS= read -r -d '' stored 2>/dev/null <"$_dp_tmp/stored.$_dp_slot"
    [[ $listing && $stored == "$_dp_tag $listing" ]] || _dp_store_checkpoints
}

_dp_store_checkpoints() {
    ((_dp_chief)) && [[ $(_dp_find "$_dp_tree/$_dp_dir" -print "${_dp_saves[@]}") ]] || return 0
    _dp_pack_up "results/${_dp_tag%_*}.checkpoint.tar" "$_dp_tree/$_dp_dir" "${_dp_saves[@]}" "${_dp_keep[@]}"
}

# In the watchdog, whose clock is the argument. A host may vanish without notice, and a task that has saved its work
# may be slow to end. The caller's `listing` must be as at the last look, or a file may be half written.
_dp_keep_checkpoints_meanwhile() {
    local seen=${_dp_seen_listing[_dp_slot]} lock=$_dp_tmp/storing.$_dp_slot
    _dp_seen_listing[_dp_slot]=$listing
    [[ $listing == "$seen" && $listing != "${_dp_stored_listing[_dp_slot]}" && ! -e $lock ]] || return 0
    (($1 >= _dp_next_storing[_dp_slot])) || _dp_is_being_ended || return 0
    [[ -z $_dp_is_paced ]] || _dp_is_due "results/${_dp_tag%_*}.checkpoint.tar" || return 0
    _dp_stored_listing[_dp_slot]=$listing _dp_next_storing[_dp_slot]=$(($1 + ($1 < 1200 ? $1 / 4 : 300)))
    : >"$lock" || return
    {
        _dp_is_still_whole=_dp_checkpoints_are_unchanged
        [[ -e $_dp_tmp/saves.$_dp_slot ]] && _dp_store_checkpoints && printf %s "$_dp_tag $listing" >"$_dp_tmp/stored.$_dp_slot"
        rm -f "$lock"
    } &
}

_dp_checkpoints_are_unchanged() { [[ $(_dp_list_checkpoints) == "$listing" ]]; }

# Before a stopped task's folder and logs are stored: other slots' checkpoints need the link more.
_dp_let_checkpoints_go_first() {
    local PATH=$_dp_path deadline=$((SECONDS + 300))
    while _dp_is_being_ended && _dp_main_is_alive && _dp_has_checkpoints_to_come && ((SECONDS < deadline)); do sleep 0.2; done
}

_dp_has_checkpoints_to_come() {
    compgen -G "$_dp_tmp/saves.*" || compgen -G "$_dp_tmp/keeping.*" || compgen -G "$_dp_tmp/storing.*"
} >/dev/null
