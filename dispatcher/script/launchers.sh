# shellcheck shell=bash disable=SC2154,SC2034
# Tasks that run side by side each have a part of the node. This tells their programs: thread pools, MPI and, through a
# scheduler's hook, its own launcher. A variable that `envs` or the set-up has set is the user's, and is left alone.
#
# Owns: _dp_was_NAME (as the job got it), _dp_givable (the names that may be set here).

# PBS and HTCondor set these to the CPUs of the whole job.
_dp_thread_counts='OMP_NUM_THREADS OMP_THREAD_LIMIT MKL_NUM_THREADS OPENBLAS_NUM_THREADS NUMEXPR_NUM_THREADS NCPUS
    JULIA_NUM_THREADS TF_NUM_THREADS TF_LOOP_PARALLEL_ITERATIONS GOMAXPROCS PYTHON_CPU_COUNT ROOT_MAX_THREADS CUBACORES'
_dp_givable=$_dp_thread_counts _dp_inherited_counts=''

# Before the set-up.
_dp_note_inherited() {
    local name
    ((_dp_node_cpus || _dp_slot_cpus)) || return 0
    for name in $_dp_givable; do [[ ${!name} ]] && printf -v "_dp_was_$name" %s "${!name}"; done
}

_dp_is_users() {
    local was=_dp_was_$1
    [[ " $_dp_envs " == *" $1 "* || ${!1} != "${!was}" ]]
}

# _dp_give NAME=VALUE...: with no value, it is unset.
_dp_give() {
    local pair
    for pair; do
        _dp_is_users "${pair%%=*}" && continue
        # shellcheck disable=SC2163
        if [[ ${pair#*=} ]]; then export "$pair"; else unset "${pair%=}"; fi
    done
}

# After it.
_dp_prepare_launchers() {
    local name
    ((_dp_node_cpus || _dp_slot_cpus)) || return 0
    for name in $_dp_thread_counts; do
        [[ ${!name} == [1-9]* && ${!name} != *[!0-9]* ]] && ! _dp_is_users "$name" && _dp_inherited_counts="$_dp_inherited_counts $name"
    done
    _dp_prepare_launcher
}

# In each slot, so that append_script still has the whole job.
_dp_confine_launchers() {
    ((_dp_is_one_host || _dp_node_cpus || _dp_slot_cpus)) || return 0
    # Each launcher would bind its ranks to the first cores: Open MPI 4 and 5, Intel MPI, MVAPICH.
    export OMPI_MCA_hwloc_base_binding_policy=${OMPI_MCA_hwloc_base_binding_policy-none} I_MPI_PIN=${I_MPI_PIN-0} \
        PRTE_MCA_hwloc_default_binding_policy=${PRTE_MCA_hwloc_default_binding_policy-none} MV2_ENABLE_AFFINITY=${MV2_ENABLE_AFFINITY-0}
    ((_dp_node_cpus || _dp_slot_cpus)) && _dp_confine_launcher
    ((_dp_slot_cpus)) && _dp_export_part_of_slot
}

_dp_limit_threads() {
    local name
    for name in $_dp_inherited_counts; do ((${!name} > $1)) && export "$name=$1"; done
}

# Without shares, every task of a slot has the same part. With fewer CPUs than slots, cpu_per_node says nothing.
_dp_export_part_of_slot() {
    ((_dp_cpu_per_node >= _dp_slots)) && _dp_limit_threads "$_dp_slot_cpus"
    _dp_tell_launcher "$_dp_slot_cpus"
}

# In the task's own shell. Its entry has set _dp_cpus, and _dp_its_gpus to places in $_dp_devices.
_dp_export_share() {
    local place
    export DISPATCHER_CPUS=$_dp_cpus
    _dp_limit_threads "$_dp_cpus"
    [[ $OMP_NUM_THREADS ]] || export OMP_NUM_THREADS=$_dp_cpus
    if ((_dp_node_gpus)); then
        export CUDA_VISIBLE_DEVICES=''
        for place in "${_dp_its_gpus[@]}"; do
            CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:+$CUDA_VISIBLE_DEVICES,}${_dp_devices[place]}
        done
    fi
    _dp_tell_launcher "$_dp_cpus"
}
