# shellcheck shell=bash disable=SC2154
# A Slurm with three nodes, GPUs and scheduled memory, in a namespace of its own.
# The caller sets $dir, and gives install_programs and before_slurm.
# Jobs in the partition `high` preempt those in `low`, with a grace time. Ended jobs are soon forgotten.
# shellcheck source=tests/support/namespace.sh
source "$(dirname "${BASH_SOURCE[0]}")/namespace.sh"
PATH=$PATH:/usr/sbin

# on CLUSTER COMMAND...
on() { SLURM_CONF=$dir/$1/slurm.conf inside "${@:2}"; }
is_ready() { [[ $(on "$1" sinfo -h -p debug -t idle -o %D 2>/dev/null) == 3 ]]; }

# configure CLUSTER FIRST_PORT
configure() {
    local home=$dir/$1 number
    mkdir -p "$home"/{bin,state,spool}
    # Slurm ignores GPUs that have no device file.
    for number in 0 1 2 3; do ln -sfn /dev/null "$home/gpu$number"; done
    echo "NodeName=n[1-3] Name=gpu File=$home/gpu[0-3]" >"$home/gres.conf"
    cat >"$home/slurm.conf" <<CONF
ClusterName=$1
SlurmctldHost=localhost
SlurmctldPort=$2
SlurmUser=root
AuthInfo=socket=$dir/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool/%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/%n.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
GresTypes=gpu
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
MinJobAge=10
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=n[1-3] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[$(($2 + 1))-$(($2 + 3))] CPUs=8 RealMemory=16000 Gres=gpu:4
NodeName=n4 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$(($2 + 4)) CPUs=1 RealMemory=4000
PartitionName=debug Nodes=n[1-3] Default=YES MaxTime=INFINITE
PartitionName=secret Nodes=n3 Hidden=YES
PartitionName=low Nodes=n4 PriorityTier=1 GraceTime=10
PartitionName=high Nodes=n4 PriorityTier=10 PreemptMode=OFF
CONF
}

start() {
    local name
    on "$1" slurmctld -c -i
    for name in n1 n2 n3 n4 ${more_nodes:-}; do on "$1" slurmd -N "$name"; done
    retry 40 is_ready "$1" || die "the nodes did not come up; see $dir/$1"
    # The programs enter the namespace, and take the environment with them.
    for name in sbatch squeue scancel scontrol sinfo sacct sacctmgr slurmd; do
        install /dev/stdin "$dir/$1/bin/$name" <<WRAPPER
#!/bin/bash
export SLURM_CONF=$dir/$1/slurm.conf root=${root:-} PATH=/usr/bin:/usr/sbin
$(declare -f in_root)
exec nsenter -t $(holder) --net --uts -- bash -c "\$(declare -f in_root)"'; in_root "\$@"' - $name "\$@"
WRAPPER
    done
}

up() {
    is_held && [[ -x $dir/multi/bin/sbatch ]] && return
    ((EUID == 0)) || die "'up' needs root"
    umask 022
    close_namespace
    install_programs
    rm -rf "$dir"
    open_namespace
    configure multi 17000
    inside mungekey --create --keyfile "$dir/munge.key"
    inside munged --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" --pid-file="$dir/munged.pid" \
        --seed-file="$dir/munged.seed" --log-file="$dir/munged.log"
    before_slurm
    start multi
}

main() {
    case ${1:-} in
        up) up </dev/null ;;
        down) close_namespace ;;
        path) if is_held; then echo "$dir/${2:-multi}/bin"; else die "it is not up"; fi ;;
        *) die "usage: $service up|down|path" ;;
    esac
}
