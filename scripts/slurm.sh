#!/usr/bin/env bash
# Runs fvtrain with one Slurm task per GPU. The arguments are fvtrain's own.
#
#   sbatch --nodes 8 --gpus-per-node 8 scripts/slurm.sh RECIPE --output DIR     as a batch job
#   scripts/slurm.sh RECIPE --output DIR                                        inside salloc
#   scripts/slurm.sh --jobid 1234 RECIPE --output DIR                           attached to a job
#
# FVTRAIN                 the command (default: fvtrain, from the active environment)
# FVTRAIN_RANKS_PER_NODE  default: the job's GPUs per node
# FVTRAIN_LOGS            the folder for each rank's log (default: slurm-logs/JOB)
# MASTER_PORT             default: derived from the job's id
#
#SBATCH --job-name=fvtrain
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

fail() {
    echo "slurm.sh: $*" >&2
    exit 2
}

job=${SLURM_JOB_ID:-}
if [[ ${1:-} == --jobid ]]; then
    job=${2:?--jobid needs the id of a job}
    shift 2
fi
[[ -n $job ]] || fail "no allocation: use sbatch or salloc, or pass --jobid ID"
(($#)) || fail "give a recipe, and any other arguments of fvtrain"

description=$(scontrol show job --oneliner "$job") || fail "Slurm knows no job $job"
field() { tr ' ' '\n' <<<"$description" | sed -n "s/^$1=//p" | head -n 1; }
[[ $(field JobState) == RUNNING ]] || fail "job $job is $(field JobState), not RUNNING"
mapfile -t hosts < <(scontrol show hostnames "$(field NodeList)")

per_node=${FVTRAIN_RANKS_PER_NODE:-}
if [[ -z $per_node ]]; then
    [[ $(field AllocTRES),$(field TRES) =~ gres/gpu=([0-9]+) ]] ||
        fail "job $job has no GPUs; set FVTRAIN_RANKS_PER_NODE to run on CPUs"
    per_node=$((BASH_REMATCH[1] / ${#hosts[@]}))
fi
ranks=$((per_node * ${#hosts[@]}))
cpus=$(($(field NumCPUs) / ranks))

export MASTER_ADDR=${hosts[0]} MASTER_PORT=${MASTER_PORT:-$((20000 + ${job%%[^0-9]*} % 10000))}
export FVTRAIN=${FVTRAIN:-fvtrain} FVTRAIN_LOGS=${FVTRAIN_LOGS:-slurm-logs/$job} FVTRAIN_JOB=$job
mkdir -p "$FVTRAIN_LOGS"
echo "job $job: $ranks ranks on ${#hosts[@]} nodes; their logs are in $FVTRAIN_LOGS"

# Training goes on from its checkpoint if it has one. Preprocessing does that unasked.
[[ $1 == preprocess ]] || set -- "$@" --auto-resume

# shellcheck disable=SC2016  # each task expands this for itself
task='
export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
export TRITON_CACHE_DIR=${TMPDIR:-/tmp}/fvtrain-triton-$UID/$FVTRAIN_JOB/$RANK
mkdir -p "$TRITON_CACHE_DIR"
log=$FVTRAIN_LOGS/rank_$RANK.log
if ((RANK == 0)); then
    # tee must outlive a signal that tells the rank to save.
    exec > >(trap "" INT TERM USR1; exec tee -a "$log") 2>&1
else
    exec >>"$log" 2>&1
fi
exec "$FVTRAIN" "$@"
'
# Job control keeps a Ctrl-C from reaching srun, which would end the ranks before they save.
set -m
srun --jobid="$job" --overlap --nodes="${#hosts[@]}" --ntasks="$ranks" \
    --ntasks-per-node="$per_node" --cpus-per-task="$((cpus > 0 ? cpus : 1))" \
    --kill-on-bad-exit=1 --export=ALL bash -c "$task" fvtrain "$@" </dev/null &
step=$!
set +m

# srun passes SIGUSR1 on to its tasks; at a SIGTERM it would kill them.
received=
stop() {
    received=$1
    kill -USR1 "$step" 2>/dev/null || true
}
for signal in USR1 TERM INT; do
    # shellcheck disable=SC2064
    trap "stop $signal" "$signal"
done
# A trapped signal interrupts wait, so wait until srun is really gone.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

# SIGUSR1 warns of the time limit. SIGTERM is a preemption, which Slurm requeues by itself, or
# scancel, which must stay cancelled.
if [[ $received == USR1 && $(field BatchFlag) != 0 && $job == "${SLURM_JOB_ID:-}" ]]; then
    echo "job $job: stopped with status $status; requeueing"
    scontrol requeue "$job"
fi
exit "$status"
