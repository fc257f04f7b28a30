# shellcheck shell=bash disable=SC2154,SC2034,SC2329
# A pool that the driver feeds: that of an open run, or of one of several machines. This is part of the dealer.
#
# A task that comes later gets a place at the end of a live job's list, and an entry as in waiting.sh. The driver then
# names it in waiting/POOL.fed.N, with the next N. A job with nothing to do lingers until it is released, or for
# $_dp_linger. Owns: _dp_fed_at.

_dp_is_open=1 _dp_fed_at=0 _dp_longest_pause=100

# Opens the next such task that is ready and not claimed, as a list of one. One that is not, its producer announces.
_dp_open_fed_task() {
    local task
    _dp_get "pools/$_dp_pool.fed" && _dp_is_number "$_dp_got" && ((_dp_got > _dp_fed_at)) && _dp_fed_at=$_dp_got
    while _dp_get "waiting/$_dp_pool.fed.$_dp_fed_at"; do
        task=${_dp_got% +} _dp_fed_at=$((_dp_fed_at + 1))
        [[ $task == d* && $task != *[!a-z0-9.-]* ]] || continue
        [[ $_dp_got == "$task" ]] || _dp_is_ready "$task" || continue
        ! _dp_get "claims/$task" && _dp_open_waiting "$task" && return
    done
    return 1
}

_dp_write_fed_hint() { _dp_put "pools/$_dp_pool.fed" "$_dp_fed_at"; }

_dp_is_released() { _dp_get "pools/$_dp_name.go"; }
