# shellcheck shell=bash disable=SC2154,SC2034
# Slurm sends some signals to a job's steps and not to its script: `--signal` without `B:`, `scancel --signal`, and
# preemption with a grace time. To hear them, the job runs a small step of its own, from the first `srun` of a task on.
#
# $_dp_tmp/steps.N exists once the task in slot N has begun a step, and holds the name of a signal once one has come.

# srun runs $SLURM_PROLOG just before it launches a step, however it was called.
_dp_watch_steps() {
    local script=$_dp_run/logs/$_dp_name.${_dp_tmp##*.}.prolog
    _dp_write_program "$script" _dp_prolog || return
    export _DP_OWN_PROLOG=${_DP_OWN_PROLOG-$SLURM_PROLOG} SLURM_PROLOG=$script _DP_TMP=$_dp_tmp
}

# _dp_write_program FILE FUNCTION [FIRST_ARGUMENT]
_dp_write_program() {
    { echo "#!$BASH"; declare -f "$2"; printf '%q ' "${@:2}"; echo '"$@"'; } >"$1" && PATH=$_dp_path chmod +x "$1"
}

_dp_prolog() {
    local tries next=$_DP_OWN_PROLOG
    if [[ -d $_DP_TMP && $_DP_SLOT ]]; then
        : >>"$_DP_TMP/steps.$_DP_SLOT"
        [[ -e $_DP_TMP/listening ]] || echo steps >>"$_DP_TMP/wake"
        for ((tries = 0; tries < 200; tries++)); do [[ -s $_DP_TMP/listening ]] && break; sleep 0.05; done
        [[ $next ]] || read -r next 2>/dev/null <"$_DP_TMP/listening"
    fi
    [[ ! -x $next ]] || exec "$next" "$@"
}

# In the watchdog, whose environment the user's set-up has not changed.
_dp_listen_to_steps() {
    local job=$SLURM_JOB_ID node=$SLURMD_NODENAME name site
    [[ -e $_dp_tmp/listening ]] && return
    : >"$_dp_tmp/listening"
    (
        for name in "${!SLURM_@}" "${!SRUN_@}"; do [[ $name == SLURM_CONF* ]] || unset "$name"; done
        site=$(scontrol show config | sed -n 's/^SrunProlog *= *//p')
        # Before 22.05, such a step would keep a CPU from the task's own steps.
        if [[ ! $(srun --version) =~ \ (1[0-9]|2[01])\. ]]; then
            srun --jobid="$job" --overlap --nodes=1 --ntasks=1 --cpus-per-task=1 --mem=0 --gres=none --mpi=none \
                --nodelist="$node" --job-name=dispatcher-listener --prolog=none \
                "$BASH" -c "$(declare -f _dp_listener); _dp_listener \"\$@\"" listener "$_dp_tmp" "$site"
        fi
        if [[ -d $_dp_tmp && ! -s $_dp_tmp/listening ]]; then
            _dp_event "warn a signal that Slurm sends only to a task's steps would go unnoticed here"
            echo "$site" >"$_dp_tmp/listening"
        fi
    ) </dev/null >/dev/null 2>&1 192<&- 193<&- &
}

_dp_listener() {
    local signal tmp=$1
    # shellcheck disable=SC2329
    tell() { for file in "$tmp"/steps.*; do [[ -e $file ]] && echo "$1" >"$file"; done; }
    # shellcheck disable=SC2064
    for signal in USR1 USR2 XCPU INT HUP QUIT ALRM; do trap "tell $signal" "$signal"; done
    trap 'tell TERM; exit' TERM
    echo "$2" >"$tmp/listening"
    while [[ -d $tmp ]]; do sleep 5 & wait; done
}

_dp_steps_were_told() {
    local PATH=$_dp_path file=$_dp_tmp/steps.$_dp_slot signal=''
    [[ -e $file ]] || return 1
    [[ -s $file ]] || sleep 0.2  # The steps get their signal one after another.
    read -r signal <"$file"
    rm -f "$file"
    [[ $signal ]] || return 1
    if [[ $(scontrol show job "$SLURM_JOB_ID" 2>/dev/null) == *\ PreemptTime=[0-9]* ]]; then
        _dp_note told preempted
    elif [[ $signal == TERM ]]; then
        _dp_note told term
    else
        _dp_note told warned
    fi
}
