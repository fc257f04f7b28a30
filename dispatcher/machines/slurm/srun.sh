# shellcheck shell=bash disable=SC2154,SC2034
# Left alone, a step takes all of its job's nodes, CPUs, memory and GPUs, and waits until they are free. The variables
# here confine a task's `srun` to the task's part.
#
# Its step overlaps the others, so it never waits, and Slurm shows it all of the node's GPUs. A task prolog then narrows
# those to the task's own, which Slurm could not be asked for by number. Options that ask for resources would spoil that, so
# a stand-in for `srun` comes first on PATH.

# sbatch's --export is meant for the job, and srun would take it to mean that steps get none of `envs`.
[[ -z $SLURM_EXPORT_ENV ]] || export SLURM_EXPORT_ENV=ALL

# In a job with --gpus-per-task, a step sees all of the node's only if it asks for them.
_dp_all_gpus=''
[[ ($SLURM_GPUS_PER_TASK || $SLURM_TRES_PER_TASK == *gpu*) && $SLURM_GPUS_ON_NODE ]] && _dp_all_gpus=gpu:$SLURM_GPUS_ON_NODE

_dp_gpus_of_job=$CUDA_VISIBLE_DEVICES _dp_threads_are_users=''
_dp_givable="$_dp_givable SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE SLURM_JOB_CPUS_PER_NODE
    SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_NODELIST SLURM_JOB_NODELIST SLURM_HOSTFILE SLURM_MEM_PER_NODE SLURM_CPU_BIND
    SLURM_OVERLAP SLURM_GRES SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU"

_dp_prepare_launcher() {
    local real rank
    _dp_for_srun=$_dp_run/logs/srun.$_dp_name.${_dp_tmp##*.} real=$(type -P srun)
    _dp_is_users OMP_NUM_THREADS && _dp_threads_are_users=1
    PATH=$_dp_path mkdir -p "$_dp_for_srun/bin"
    _dp_write_program "$_dp_for_srun/task-prolog" _dp_task_prolog
    [[ $real ]] && _dp_write_program "$_dp_for_srun/bin/srun" _dp_srun "$real"
    for ((rank = 0; rank < _dp_cpu_per_node; rank++)); do echo "$SLURMD_NODENAME"; done >"$_dp_for_srun/hosts"
}

# srun always passes on the names that begin with SLURM_.
_dp_confine_launcher() {
    export _DP_OWN_TASK_PROLOG=$SLURM_TASK_PROLOG SLURM_TASK_PROLOG=$_dp_for_srun/task-prolog SLURM_DISPATCHER_ALL_GPUS=$_dp_gpus_of_job
    PATH=$_dp_for_srun/bin:$PATH
    [[ $_dp_all_gpus ]] && _dp_give "SLURM_GRES=$_dp_all_gpus" SLURM_TRES_PER_TASK= SLURM_TRES_BIND=gres/gpu:none
    _dp_give SLURM_OVERLAP=1 SLURM_CPU_BIND=none {SLURM_NTASKS_PER_NODE,SLURM_GPUS,SLURM_GPUS_PER_NODE,SLURM_GPUS_PER_TASK,SLURM_NTASKS_PER_GPU}=
    ((_dp_nodes == 1)) ||
        _dp_give "SLURM_HOSTFILE=$_dp_for_srun/hosts" {SLURM_NNODES,SLURM_JOB_NUM_NODES}=1 {SLURM_NODELIST,SLURM_JOB_NODELIST}="$SLURMD_NODENAME"
}

# _dp_tell_launcher CPUS. mpirun reads the counts too.
_dp_tell_launcher() {
    local whole=$((_dp_cpu_per_node > $1 ? _dp_cpu_per_node : $1))
    _dp_give {SLURM_NTASKS,SLURM_NPROCS,SLURM_TASKS_PER_NODE,SLURM_JOB_CPUS_PER_NODE}="$1"
    [[ $SLURM_MEM_PER_NODE == [1-9]* && $SLURM_MEM_PER_NODE != *[!0-9]* ]] && _dp_give "SLURM_MEM_PER_NODE=$((SLURM_MEM_PER_NODE * $1 / whole))"
    if ((_dp_node_gpus)); then
        export SLURM_DISPATCHER_GPUS=$CUDA_VISIBLE_DEVICES
    elif ((_dp_gpus)); then
        export SLURM_DISPATCHER_GPUS=$_dp_device
    fi
    [[ $_dp_threads_are_users ]] || export SLURM_DISPATCHER_THREADS=$1
}

# Slurm runs it for each rank, after it has set that rank's variables, and heeds what it prints.
_dp_task_prolog() {
    local each=$SLURM_DISPATCHER_GPUS_PER_RANK IFS=, gpus
    read -r -a gpus <<<"$SLURM_DISPATCHER_GPUS"
    ((each && ${#gpus[@]})) && gpus=("${gpus[@]:SLURM_LOCALID * each % ${#gpus[@]}:each}")
    if [[ ${SLURM_DISPATCHER_GPUS+set} && $CUDA_VISIBLE_DEVICES == "$SLURM_DISPATCHER_ALL_GPUS" ]]; then
        echo "export CUDA_VISIBLE_DEVICES=${gpus[*]}"
    fi
    if [[ $SLURM_DISPATCHER_THREADS && $OMP_NUM_THREADS == "$SLURM_DISPATCHER_THREADS" ]]; then
        echo "export OMP_NUM_THREADS=$((OMP_NUM_THREADS > SLURM_STEP_NUM_TASKS ? OMP_NUM_THREADS / SLURM_STEP_NUM_TASKS : 1))"
    fi
    [[ -z $SLURM_DISPATCHER_CPUS_PER_RANK ]] || echo "export SLURM_CPUS_PER_TASK=$SLURM_DISPATCHER_CPUS_PER_RANK"
    [[ ! -x $_DP_OWN_TASK_PROLOG ]] || exec "$_DP_OWN_TASK_PROLOG"
}

# _dp_srun PROGRAM ARGUMENT...: a task with GPUs has what such options ask for already, so they are left out. For any other,
# Slurm is to choose, and the step must then not overlap: each would be given the same CPUs.
_dp_srun() {
    local program=$1 option value kept=() asking=() cpus=${SRUN_CPUS_PER_TASK:-$SLURM_CPUS_PER_TASK} ranks='' asks_for_gpus=''
    shift
    while (($#)) && { [[ $1 == -* ]] || ! type -P -- "$1" >/dev/null; }; do  # The rest is the user's program.
        case $1 in
            -[cG] | --cpus-per-task | --gres | --gpus | --gpus-per-task | --gpus-per-node | --ntasks-per-node) option=$1 value=$2; shift ;;
            -[cG]*) option=${1:0:2} value=${1:2} ;;
            --*=*) option=${1%%=*} value=${1#*=} ;;
            *) option=$1 value='' ;;
        esac
        case $option=$value in
            -c=* | --cpus-per-task=*) cpus=$value ;;
            --exact=* | --exclusive=*) asking+=("$1") ;;
            --gpus-per-task=*) asking+=("$option=$value") asks_for_gpus=1; export SLURM_DISPATCHER_GPUS_PER_RANK=${value##*:} ;;
            -G=* | --gpus=* | --gpus-per-node=* | --gres=gpu*) asking+=("${option/#-G/--gpus}=$value") asks_for_gpus=1 ;;
            --ntasks-per-node=*) ranks=$value ;;
            --gres=*) kept+=("--gres=$value") asks_for_gpus=1 ;;
            *) kept+=("$1") ;;
        esac
        shift
    done
    if [[ $cpus == [1-9]* && $cpus != *[!0-9]* ]]; then
        : "${ranks:=$((SLURM_NTASKS * ${SLURM_CPUS_PER_TASK:-1} > cpus ? SLURM_NTASKS * ${SLURM_CPUS_PER_TASK:-1} / cpus : 1))}"
    fi
    [[ $ranks ]] && export SLURM_NTASKS=$ranks SLURM_NPROCS=$ranks
    unset SRUN_CPUS_PER_TASK SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
    if [[ $SLURM_DISPATCHER_GPUS || ($SLURM_DISPATCHER_ALL_GPUS && -z ${SLURM_DISPATCHER_GPUS+set}${asking[*]}) ]]; then
        export SLURM_DISPATCHER_CPUS_PER_RANK=$cpus
    elif [[ $cpus${asking[*]} ]]; then
        unset SLURM_OVERLAP SLURM_CPU_BIND SLURM_GRES
        kept=(--exact "${asking[@]}" ${cpus:+"--cpus-per-task=$cpus"} "${kept[@]}")
        [[ ${SLURM_DISPATCHER_GPUS+set} && -z $asks_for_gpus ]] && export SLURM_GRES=none
    fi
    # A file of hosts serves an srun that is called by its path, but rules out --distribution.
    [[ $SLURM_HOSTFILE == "${0%/bin/srun}/hosts" ]] && kept=(--nodelist="$SLURMD_NODENAME" "${kept[@]}") && unset SLURM_HOSTFILE
    exec "$program" "${kept[@]}" "$@"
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
        ${_dp_all_gpus:+"--gres=$_dp_all_gpus"} --job-name=dispatcher-node "$BASH" -c 'unset "${!SLURM_@}" "${!SRUN_@}"; eval "$_DP_OF_THE_JOB"; unset _DP_OF_THE_JOB
            HOSTNAME=$SLURMD_NODENAME exec "$BASH" "$0"' "$2"
}
