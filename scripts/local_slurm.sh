#!/usr/bin/env bash
# Runs a command beside a real Slurm of two nodes, each with two pretend GPUs, and stops it again.
#
#   scripts/local_slurm.sh COMMAND...
#
# It needs root on Debian, and installs Slurm if that is missing. Everything runs in a network
# namespace of its own that has loopback only, so the command has no network either.
set -euo pipefail
(($#)) || { echo "usage: $0 COMMAND..." >&2 && exit 2; }
((EUID == 0)) || { echo "$0: Slurm's daemons and the namespace need root" >&2 && exit 2; }

if [[ -z ${FVTRAIN_IN_NAMESPACE:-} ]]; then
    if ! hash slurmctld slurmd sbatch munged ip 2>/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
            slurmctld slurmd slurm-client munge iproute2 >/dev/null
    fi
    FVTRAIN_IN_NAMESPACE=1 exec unshare --net "$0" "$@"
fi

ip link set lo up
# Slurm looks up addresses only if the machine has one besides 127.0.0.1.
ip address add 127.0.0.2/8 dev lo

home=$(mktemp -d)
chmod 755 "$home"
export SLURM_CONF=$home/slurm.conf

stop() {
    scancel --user root 2>/dev/null || true
    for _ in {1..30}; do [[ $(squeue --noheader 2>/dev/null) ]] || break; sleep 1; done
    for file in "$home"/slurmd_*.pid "$home"/slurmctld.pid "$home"/munged.pid; do
        [[ -s $file ]] || continue
        daemon=$(<"$file")
        kill "$daemon" 2>/dev/null || true
        for _ in {1..50}; do [[ -s $file ]] || break; sleep 0.1; done
    done
    rm -rf "$home"
}
trap stop EXIT

mkdir "$home/state"
mknod "$home/gpu0" c 1 3
mknod "$home/gpu1" c 1 3
echo "Name=gpu File=$home/gpu[0-1]" >"$home/gres.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
SlurmdUser=root
# By default a requeued job waits two minutes for its credentials to expire.
AuthInfo=socket=$home/munge.socket,cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
GresTypes=gpu
KillWait=5
StateSaveLocation=$home/state
SlurmctldPidFile=$home/slurmctld.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdSpoolDir=$home/spool_%n
SlurmdPidFile=$home/slurmd_%n.pid
SlurmdLogFile=$home/slurmd_%n.log
NodeName=node1 NodeAddr=127.0.0.1 Port=16001 CPUs=16 RealMemory=64000 Gres=gpu:2
NodeName=node2 NodeAddr=127.0.0.1 Port=16002 CPUs=16 RealMemory=64000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
CONF

(umask 077 && head -c 1024 /dev/urandom >"$home/munge.key")
munged --force --socket="$home/munge.socket" --key-file="$home/munge.key" \
    --pid-file="$home/munged.pid" --log-file="$home/munged.log" --seed-file="$home/munged.seed"
slurmctld -c
slurmd -N node1
slurmd -N node2
for _ in {1..60}; do
    [[ $(sinfo --noheader --states=idle --format=%D 2>/dev/null) == 2 ]] && break
    sleep 1
done
[[ $(sinfo --noheader --states=idle --format=%D) == 2 ]] || { tail "$home"/*.log >&2 && exit 1; }

FVTRAIN_TEST_SLURM=1 "$@"
