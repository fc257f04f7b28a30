# shellcheck shell=bash disable=SC2154,SC2034
# When the job must end. $_dp_lifetime is in seconds from the script's start and $_dp_deadline in milliseconds since 1970.
# Once _dp_find_deadline has run, both are for the tasks, and so come `warn_before` earlier. 0 means that nobody knows.
# Owns: _dp_lifetime, _dp_deadline, _dp_ms.

_dp_read_clock() {
    if [[ $EPOCHREALTIME ]]; then _dp_ms=$((${EPOCHREALTIME/[.,]/} / 1000)); else _dp_ms=$((1000 * (_dp_epoch + SECONDS))); fi
}

_dp_find_deadline() {
    _dp_deadline=0
    unset DISPATCHER_DEADLINE
    _dp_ask_lifetime
    if ((!_dp_lifetime)); then
        ((!_dp_warn_before)) || _dp_event "warn warn_before does nothing, as the job's time limit is not known: set walltime"
        _dp_warn_before=0
        return 0
    fi
    ((_dp_warn_before < _dp_lifetime)) || _dp_die "warn_before is not shorter than the job's time limit of $_dp_lifetime s"
    _dp_read_clock
    export DISPATCHER_DEADLINE=$((_dp_ms / 1000 + _dp_lifetime - SECONDS))
    _dp_lifetime=$((_dp_lifetime - _dp_warn_before))
    _dp_deadline=$((_dp_ms + 1000 * (_dp_lifetime - SECONDS)))
}

# In the watchdog, once.
_dp_warn_tasks() {
    _dp_warn_before=0
    [[ -e $_dp_tmp/stop ]] && return
    _dp_note stop warned
    _dp_signal_tasks "$_dp_warn_signal"
}
