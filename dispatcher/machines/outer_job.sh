# shellcheck shell=bash
# A driver may itself run in a batch job, or in one of our tasks. Schedulers pass the submitter's variables on, so a new
# job would take the outer one's nodes, memory, GPUs and scratch folder for its own. A site's settings stay.

forget_outer_job() {
    local name outer=''
    if [[ $_DP_TMP ]]; then SLURM_PROLOG=$_DP_OWN_PROLOG; [[ $SLURM_PROLOG ]] || unset SLURM_PROLOG; fi
    unset _DP_TMP _DP_SLOT _DP_OWN_PROLOG _DP_OWN_TASK_PROLOG DISPATCHER_{JOB,TASK_INDEX,ATTEMPT,CPUS,DEADLINE}
    if [[ $SLURM_JOB_ID$SLURM_JOBID ]]; then
        outer=1
        for name in "${!SLURM_@}"; do
            case $name in
                SLURM_CONF* | SLURM_CLUSTERS | SLURM_JWT | SLURM_SACK_* | SLURM_MPI_TYPE | SLURM_HINT | SLURM_PROLOG) ;;
                *) unset "$name" ;;
            esac
        done
        unset "${!SLURMD_@}" "${!SRUN_@}"
    fi
    if [[ $PBS_JOBID ]]; then
        outer=1
        unset "${!PBS_O_@}" "${!PBS_JOB@}" "${!PBS_ARRAY@}" "${!PBS_NODE@}" "${!PBS_NUM_@}" NCPUS OMP_NUM_THREADS \
            PBS_{ENVIRONMENT,GPUFILE,MOMPORT,NP,QUEUE,TASKNUM,VNODENUM,WALLTIME}
    fi
    if [[ $LSB_JOBID ]]; then
        outer=1
        unset "${!LSB_JOB@}" "${!LSB_DJOB_@}" "${!LSB_BIND_@}" LSB_{HOSTS,MCPU_HOSTS,QUEUE,AFFINITY_HOSTFILE,RANK_HOSTFILE}
    fi
    if [[ $SGE_JOB_SPOOL_DIR ]]; then
        outer=1
        unset "${!SGE_O_@}" "${!SGE_TASK_@}" SGE_JOB_SPOOL_DIR JOB_{ID,NAME,SCRIPT} NHOSTS NSLOTS PE PE_HOSTFILE QUEUE
    fi
    if [[ $_CONDOR_JOB_AD ]]; then
        outer=1
        unset "${!_CONDOR_JOB_@}" _CONDOR_{MACHINE_AD,SCRATCH_DIR,SLOT} OMP_NUM_THREADS
    fi
    [[ $outer$PJM_JOBID$JH_JOBID ]] || return 0
    unset "${!PMI_@}" "${!PMIX_@}" PJM_JOBID JH_JOBID TMPDIR TMP TEMP \
        CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
}
