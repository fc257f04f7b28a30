# shellcheck shell=bash disable=SC2154,SC2034
# Only Slurm knows a job's time limit: it may come from the user's flags or the partition, and is rounded up.

_dp_ask_lifetime() {
    local left part seconds=0 days=0
    if [[ $SLURM_JOB_END_TIME == [1-9]* && $SLURM_JOB_END_TIME != *[!0-9]* ]]; then  # From 23.02 on.
        _dp_lifetime=$((SLURM_JOB_END_TIME - ${EPOCHSECONDS:-$(date +%s)} + SECONDS))
        return
    fi
    left=$(unset "${!SQUEUE_@}"; squeue -h -j "${_dp_id%;*}" -o %L 2>/dev/null)
    [[ $left == UNLIMITED ]] && _dp_lifetime=0
    [[ $left == [0-9]*:* && $left != *[!0-9:-]* ]] || return 0
    [[ $left == *-* ]] && days=${left%-*} left=${left#*-}
    for part in ${left//:/ }; do seconds=$((60 * seconds + 10#$part)); done
    _dp_lifetime=$((86400 * days + seconds + SECONDS))
}
