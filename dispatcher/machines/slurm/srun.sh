# shellcheck shell=bash disable=SC2154,SC2034
# Left alone, a step takes all of its job's nodes, CPUs, memory and GPUs, and waits until they are free. The variables
# here confine a task's `srun` to the task's part.
#
# Its step overlaps the others, so it never waits, and Slurm shows it all of the node's GPUs. A task prolog then narrows
# those to the task's own, which Slurm could not be asked for by number. An `srun` that does ask for resources of its own
# must not overlap, or each would get the same ones. For that, a stand-in for `srun` comes first on PATH.

# sbatch's --export is meant for the job, and srun would take it to mean that steps get none of `envs`.
[[ -z $SLURM_EXPORT_ENV ]] || export SLURM_EXPORT_ENV=ALL

_dp_gpus_of_job=$CUDA_VISIBLE_DEVICES _dp_threads_are_users=''
_dp_givable="$_dp_givable SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE SLURM_JOB_CPUS_PER_NODE
    SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_NODELIST SLURM_JOB_NODELIST SLURM_HOSTFILE SLURM_MEM_PER_NODE SLURM_CPU_BIND
    SLURM_OVERLAP SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU"

_dp_prepare_launcher() {
    local folder=$_dp_run/logs/srun.$_dp_name.${_dp_tmp##*.} real rank
    real=$(type -P srun)
    PATH=$_dp_path mkdir -p "$folder/bin" || return
    _dp_write_program "$folder/task-prolog" _dp_task_prolog && export _DP_OWN_TASK_PROLOG=$SLURM_TASK_PROLOG SLURM_TASK_PROLOG=$folder/task-prolog
    [[ $real ]] && _dp_write_program "$folder/bin/srun" _dp_srun "$real" && PATH=$folder/bin:$PATH
    # srun always passes on the names that begin like this.
    export SLURM_DISPATCHER_ALL_GPUS=$_dp_gpus_of_job
    _dp_is_users OMP_NUM_THREADS && _dp_threads_are_users=1
    _dp_give SLURM_OVERLAP=1 SLURM_CPU_BIND=none SLURM_NTASKS_PER_NODE= SLURM_GPUS= SLURM_GPUS_PER_NODE= SLURM_GPUS_PER_TASK= SLURM_NTASKS_PER_GPU=
    ((_dp_nodes > 1)) || return 0
    for ((rank = 0; rank < _dp_node_cpus; rank++)); do echo "$SLURMD_NODENAME"; done >"$folder/hosts"
    _dp_give "SLURM_HOSTFILE=$folder/hosts" SLURM_NNODES=1 SLURM_JOB_NUM_NODES=1 {SLURM_NODELIST,SLURM_JOB_NODELIST}="$SLURMD_NODENAME"
}

# _dp_tell_launcher CPUS GPUS: GPUS is empty if the task has none to itself. mpirun reads the counts too.
_dp_tell_launcher() {
    local whole=$((_dp_cpu_per_node > $1 ? _dp_cpu_per_node : $1))
    _dp_give {SLURM_NTASKS,SLURM_NPROCS,SLURM_TASKS_PER_NODE,SLURM_JOB_CPUS_PER_NODE}="$1"
    [[ $SLURM_MEM_PER_NODE == [1-9]* && $SLURM_MEM_PER_NODE != *[!0-9]* ]] && _dp_give "SLURM_MEM_PER_NODE=$((SLURM_MEM_PER_NODE * $1 / whole))"
    if ((_dp_node_gpus)); then
        export SLURM_DISPATCHER_GPUS=$CUDA_VISIBLE_DEVICES _DP_GRES=gpu:$2
        (($2)) || _DP_GRES=none
    elif ((_dp_gpus)); then
        export SLURM_DISPATCHER_GPUS=$_dp_device
    fi
    [[ $_dp_threads_are_users ]] || export SLURM_DISPATCHER_THREADS=$1
}

# Slurm runs it for each rank, after it has set that rank's variables, and heeds what it prints.
_dp_task_prolog() {
    if [[ ${SLURM_DISPATCHER_GPUS+set} && $CUDA_VISIBLE_DEVICES == "$SLURM_DISPATCHER_ALL_GPUS" ]]; then
        echo "export CUDA_VISIBLE_DEVICES=$SLURM_DISPATCHER_GPUS"
    fi
    if [[ $SLURM_DISPATCHER_THREADS && $OMP_NUM_THREADS == "$SLURM_DISPATCHER_THREADS" ]]; then
        echo "export OMP_NUM_THREADS=$((OMP_NUM_THREADS > SLURM_STEP_NUM_TASKS ? OMP_NUM_THREADS / SLURM_STEP_NUM_TASKS : 1))"
    fi
    [[ ! -x $_DP_OWN_TASK_PROLOG ]] || exec "$_DP_OWN_TASK_PROLOG"
}

# _dp_srun PROGRAM ARGUMENT...
_dp_srun() {
    local word is_exact='' place=()
    for word in "${@:2}"; do
        case $word in
            --gres* | --gpus* | -G* | --tres-per-task*) is_exact=1 _DP_GRES='' ;;
            --exact | --exclusive*) is_exact=1 ;;
            -c* | --cpus-per-task*) [[ $_DP_GRES || -z $SLURM_DISPATCHER_ALL_GPUS ]] && is_exact=1 ;;
            -*) ;;
            *) type -P -- "$word" >/dev/null && break ;;  # The rest is that program's.
        esac
    done
    if [[ $is_exact ]]; then
        unset SLURM_OVERLAP SLURM_CPU_BIND
        export SLURM_EXACT=1 ${_DP_GRES:+"SLURM_GRES=$_DP_GRES"}
    fi
    # A file of hosts serves an srun that is called by its path, but rules out --distribution.
    [[ $SLURM_HOSTFILE == "${0%/bin/srun}/hosts" ]] && place=(--nodelist="$SLURMD_NODENAME") && unset SLURM_HOSTFILE
    exec "$1" "${place[@]}" "${@:2}"
}

# For nodes.sh.

_dp_list_other_nodes() { scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -vxF "$SLURMD_NODENAME"; }

# The step takes nothing from those of the tasks. The script there gets the job's variables, and not the step's.
_dp_run_on_node() {
    local job=$SLURM_JOB_ID name
    export _DP_OF_THE_JOB=''
    for name in "${!SLURM_@}" "${!SRUN_@}"; do
        printf -v _DP_OF_THE_JOB '%sexport %s=%q\n' "$_DP_OF_THE_JOB" "$name" "${!name}"
        [[ $name == SLURM_CONF* ]] || unset "$name"
    done
    # shellcheck disable=SC2016
    exec srun --jobid="$job" --nodelist="$1" --overlap --nodes=1 --ntasks=1 --mem=0 --cpu-bind=none --mpi=none --export=ALL \
        --job-name=dispatcher-node "$BASH" -c 'unset "${!SLURM_@}" "${!SRUN_@}"; eval "$_DP_OF_THE_JOB"; unset _DP_OF_THE_JOB; exec "$BASH" "$0"' "$2"
}
