# shellcheck shell=bash disable=SC2154,SC2034
# On some disks, appends from two hosts overwrite each other. There a task does not write to a log that it shares with
# others. It has a file of its own, which is added to the log after each step, by one host at a time.
#
# A task's entry may set _dp_shared_logs, to `out`, `err` or both.
# Owns: _dp_appends_may_clash, and for the attempt _dp_own_out and _dp_own_err.

_dp_lock_patience=600  # Tenths of a second, after which the lock's holder is taken for dead.

_dp_look_at_disk() {
    ((_dp_is_one_host)) || [[ $_dp_is_alone_on_its_disk ]] && return
    _dp_is_cached_by_hosts . && _dp_appends_may_clash=1 && _dp_event "disk local-appends"
}

_dp_open_own_logs() {
    [[ $_dp_shared_logs == *out* ]] && _dp_own_out=$_dp_run/logs/own.${_dp_tag%_*}.out
    [[ $_dp_shared_logs == *err* ]] && _dp_own_err=$_dp_run/logs/own.${_dp_tag%_*}.err
    [[ $_dp_err == "$_dp_out" ]] && _dp_own_err=$_dp_own_out
}

_dp_add_to_shared_logs() {
    local PATH=$_dp_path lock=$_dp_run/logs/adding tries=0
    until (set -C; : >"$lock") 2>/dev/null || ((++tries > _dp_lock_patience)); do
        sleep 0.1
        _dp_refresh "$_dp_run/logs"
    done
    _dp_reach "$_dp_tree/$_dp_dir" "$_dp_out"
    _dp_reach "$_dp_tree/$_dp_dir" "$_dp_err"
    [[ $_dp_own_out && $_dp_own_err ]] && _dp_note_log_sizes  # Its last words begin here.
    _dp_add_to_log "$_dp_own_out" "$_dp_out"
    _dp_add_to_log "$_dp_own_err" "$_dp_err"
    rm -f "$lock"
}

_dp_add_to_log() { [[ ! -e $1 ]] || { cat "$1" >>"$_dp_tree/$_dp_dir/$2" && : >|"$1"; }; }
