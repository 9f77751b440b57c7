#!/usr/bin/env bash
# Runs fvtrain with one Slurm task per GPU. `fvtrain submit` queues this script, after its checks.
#
#   sbatch --nodes 8 --gpus-per-node 8 scripts/slurm.sh RECIPE --output DIR     as a batch job
#   scripts/slurm.sh RECIPE --output DIR                                        inside salloc
#   scripts/slurm.sh --jobid 1234 RECIPE --output DIR                           attached to a job
#
# The arguments are fvtrain's own. These come from the environment, or as NAME=VALUE before them:
#
# FVTRAIN                 the command (default: fvtrain, from the active environment)
# FVTRAIN_PYTHON          an interpreter whose fvtrain to run, if FVTRAIN is unset
# FVTRAIN_RANKS_PER_NODE  default: the job's GPUs per node
# FVTRAIN_LOGS            the folder for each rank's log (default: slurm-logs/JOB)
# FVTRAIN_SAVE_SECONDS    how long before the time limit to stop and save (default: 600, or a
#                         third of the limit if that is less)
# FVTRAIN_RUNS            for an array: a file of folders, each ended by a zero byte. Task N takes
#                         folder N as its --output, and keeps its logs there.
# MASTER_PORT             default: derived from the job's id
#
#SBATCH --job-name=fvtrain
#SBATCH --requeue
#SBATCH --open-mode=append

# SIGUSR1 asks for a save and a requeue. SIGTERM is a preemption, which Slurm requeues by itself,
# or scancel, which must stay cancelled.
warned='' cancelled=''
trap 'warned=1' USR1
trap 'cancelled=1' TERM INT HUP
set -euo pipefail

MOST_IDLE_STARTS=3
SAVE_SECONDS=600

fail() {
    echo "slurm.sh: $*" >&2
    exit 2
}

job=${SLURM_JOB_ID:-}
if [[ ${1:-} == --jobid ]]; then
    job=${2:?--jobid needs the id of a job}
    shift 2
fi
while [[ ${1:-} =~ ^(FVTRAIN|HF_|MASTER_PORT)[A-Z_]*= ]]; do
    export "${1?}"
    shift
done
[[ -n $job ]] || fail "no allocation: use sbatch or salloc, or pass --jobid ID"
(($#)) || fail "give a recipe, and any other arguments of fvtrain"
[[ ${FVTRAIN_SAVE_SECONDS:-1} =~ ^[1-9][0-9]*$ ]] || fail "FVTRAIN_SAVE_SECONDS must be a number"

# One task of an array has the id of the whole array, so scontrol must be given the task's number.
selector=$job
if [[ $job == "${SLURM_JOB_ID:-}" && -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    selector=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    if [[ ${FVTRAIN_RUNS:-} ]]; then
        mapfile -t -d '' folders <"$FVTRAIN_RUNS"
        set -- "$@" --output "${folders[SLURM_ARRAY_TASK_ID]}"
        FVTRAIN_LOGS=${folders[SLURM_ARRAY_TASK_ID]}/slurm
    fi
fi

describe() { SLURM_TIME_FORMAT=%s scontrol show job --oneliner "$selector"; }
value_of() { tr ' ' '\n' | sed -n "s/^$1=//p" | sed -n 1p; }
field() { value_of "$1" <<<"$description"; }
description=$(describe) || fail "Slurm knows no job $job"
[[ $(field JobState) == RUNNING ]] || fail "job $job is $(field JobState), not RUNNING"
mapfile -t hosts < <(scontrol show hostnames "$(field NodeList)")
is_batch_job=''
if [[ $(field BatchFlag) != 0 && $job == "${SLURM_JOB_ID:-}" ]]; then is_batch_job=1; fi

# Where the GPUs are stated depends on how they were asked for, and on the cluster's accounting.
gpus_per_node() {
    local count='gpu([:=][^:=,]+)?[:=]([0-9]+)(,|$)'
    if [[ $job == "${SLURM_JOB_ID:-}" && -n ${SLURM_GPUS_ON_NODE:-} ]]; then
        echo "$SLURM_GPUS_ON_NODE"
    elif [[ $(field TresPerNode) =~ $count ]]; then
        echo "${BASH_REMATCH[2]}"
    elif [[ $(field AllocTRES),$(field TRES),$(field TresPerJob) =~ $count ]]; then
        echo $((BASH_REMATCH[2] / ${#hosts[@]}))
    elif [[ $(field TresPerTask) =~ $count ]]; then
        echo $((BASH_REMATCH[2] * $(field NumTasks) / ${#hosts[@]}))
    else
        echo 0
    fi
}

address_of() {
    local address
    address=$(scontrol show node --oneliner "$1" 2>/dev/null | value_of NodeAddr) || true
    echo "${address:-$1}"
}

# The run folder, from fvtrain's arguments.
output_of() {
    local recipe=${1##*/} folder previous=''
    folder=runs/${recipe%.toml}
    if [[ $1 == resume ]]; then folder=${2:-}; fi
    for argument; do
        if [[ $previous == --output ]]; then folder=$argument; fi
        if [[ $argument == --output=* ]]; then folder=${argument#--output=}; fi
        previous=$argument
    done
    echo "${folder/#\~/${HOME:-}}"
}

# A job that is requeued again and again, and saves nothing in between, would never end.
refuse_endless_restarts() {
    local record=$FVTRAIN_LOGS/starts_of_$job saved before='' starts=0
    saved=$(readlink "$output/latest" ||
        find "$output" -name '*.parquet' -o -name '*.mp4' 2>/dev/null | wc -l) || true
    if [[ ${SLURM_RESTART_COUNT:-0} != 0 && -f $record ]]; then read -r starts before <"$record"; fi
    if [[ $saved != "$before" ]]; then starts=0; fi
    ((starts < MOST_IDLE_STARTS)) ||
        fail "job $job has started $starts times and saved nothing new; give it a longer --time"
    echo "$((starts + 1)) $saved" >"$record"
}

gpus=$(gpus_per_node)
per_node=${FVTRAIN_RANKS_PER_NODE:-$gpus}
((per_node > 0)) || fail "job $job has no GPUs; set FVTRAIN_RANKS_PER_NODE to run on CPUs"
ranks=$((per_node * ${#hosts[@]}))
cpus=$(($(field NumCPUs) / ranks))
resources=("--cpus-per-task=$((cpus > 0 ? cpus : 1))")
if ((cpus == 0)); then
    echo "job $job has fewer CPUs than ranks, which is slow; ask for --cpus-per-gpu" >&2
    resources+=(--overcommit)
fi
# Every rank must see all the GPUs of its node, or NCCL cannot connect them.
if ((gpus > 0)); then resources+=("--gpus-per-node=$gpus"); fi
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND
unset SLURM_CPUS_PER_GPU SLURM_GPUS SLURM_NTASKS_PER_GPU

MASTER_ADDR=$(address_of "${hosts[0]}")
FVTRAIN_PEERS=''
if ((${#hosts[@]} > 1)); then FVTRAIN_PEERS="$MASTER_ADDR $(address_of "${hosts[1]}")"; fi
export MASTER_ADDR FVTRAIN_PEERS MASTER_PORT=${MASTER_PORT:-$((20000 + ${job%%[^0-9]*} % 10000))}
export FVTRAIN_LOGS=${FVTRAIN_LOGS:-slurm-logs/$job} FVTRAIN_JOB=$job
mkdir -p "$FVTRAIN_LOGS"
output=$(output_of "$@")
if [[ $is_batch_job ]]; then refuse_endless_restarts; fi
echo "job $job: $ranks ranks on ${#hosts[@]} nodes; their logs are in $FVTRAIN_LOGS"

command=("${FVTRAIN:-fvtrain}")
if [[ -z ${FVTRAIN:-} && -n ${FVTRAIN_PYTHON:-} ]]; then command=("$FVTRAIN_PYTHON" -P -m fvtrain); fi
# `fvtrain --help` ends with the names of the commands. Any other first word is a recipe.
FVTRAIN_SAVES=''
if [[ $1 == resume ]]; then
    FVTRAIN_SAVES=1
elif [[ ",$("${command[@]}" --help | tail -n 1 | tr -d ' ')," != *",$1,"* ]]; then
    FVTRAIN_SAVES=1
    set -- "$@" --auto-resume
fi
export FVTRAIN_SAVES

# shellcheck disable=SC2016  # each task expands this for itself
task='
# Until Python has started, a request to save would kill the rank. It is sent again.
if [[ $FVTRAIN_SAVES ]]; then trap "" USR1; else trap - USR1; fi
export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
export TRITON_CACHE_DIR=${TMPDIR:-/tmp}/fvtrain-triton-$UID/$FVTRAIN_JOB/$RANK
mkdir -p "$TRITON_CACHE_DIR"

# Gloo offers the address that the name of the node resolves to. If that is loopback, no other
# node can connect, so name the interface that leads to them.
resolve() { getent ahostsv4 "$1" | sed -n "1s/ .*//p"; }
if [[ -z ${GLOO_SOCKET_IFNAME:-} && $(resolve "$HOSTNAME") == 127.* ]]; then
    for peer in $FVTRAIN_PEERS; do
        route=$(ip -o route get "$(resolve "$peer")" 2>/dev/null)
        if [[ $route =~ dev\ ([^ ]+) && ${BASH_REMATCH[1]} != lo ]]; then
            export GLOO_SOCKET_IFNAME=${BASH_REMATCH[1]}
        fi
    done
fi

log=$FVTRAIN_LOGS/rank_$RANK.log
if ((RANK == 0)); then
    # tee must outlive a signal that tells the rank to save.
    exec > >(trap "" INT TERM USR1; exec tee -a "$log") 2>&1
else
    exec >>"$log" 2>&1
fi
exec "$@"
'
# Job control keeps a Ctrl-C from reaching srun, which would end the ranks before they save.
set -m
srun --jobid="$job" --overlap --nodes="${#hosts[@]}" --ntasks="$ranks" \
    --ntasks-per-node="$per_node" "${resources[@]}" --kill-on-bad-exit=1 --export=ALL \
    bash -c "$task" fvtrain "${command[@]}" "$@" </dev/null &
step=$!
set +m

# Slurm's own --signal comes up to a minute early, and cannot follow a limit that is changed.
read_limit() {
    local start end margin
    stop_at='' give_up_at=''
    start=$(field StartTime) end=$(field EndTime)
    [[ $start =~ ^[0-9]+$ && $end =~ ^[0-9]+$ ]] || return 0
    margin=$(((end - start) / 3 < SAVE_SECONDS ? (end - start) / 3 : SAVE_SECONDS))
    margin=${FVTRAIN_SAVE_SECONDS:-$margin}
    stop_at=$((end - margin))
    give_up_at=$((end - (margin / 4 < 30 ? margin / 4 : 30)))
}

read_limit
seconds=0 now=$(date +%s)
while kill -0 "$step" 2>/dev/null; do
    sleep 1 &
    wait $! || true
    seconds=$((seconds + 1)) before=$now now=$(date +%s)
    # A job that was suspended has had its limit put off.
    if ((seconds % 60 == 0 || now - before > 5)) && fresh=$(describe); then
        description=$fresh
        read_limit
    fi
    if [[ $stop_at && -z $warned ]] && ((now >= stop_at)); then
        echo "job $job: the time limit is near; saving"
        warned=1
    fi
    # srun passes SIGUSR1 on to its tasks, once it has started. At a SIGTERM it would kill them.
    if [[ $warned$cancelled ]] && ((seconds > 2)); then kill -USR1 "$step" 2>/dev/null || true; fi
    if [[ $is_batch_job && $give_up_at && -z $cancelled ]] && ((now >= give_up_at)); then
        echo "job $job: no time is left to save; requeueing, to go on from the last checkpoint"
        scontrol requeue "$selector"
        exit 1
    fi
done
status=0
wait "$step" || status=$?

is_finished() {
    ((status == 0)) && [[ -z $FVTRAIN_SAVES || $(readlink "$output/latest") == checkpoint_final ]]
}
if [[ $is_batch_job && $warned && -z $cancelled ]] && ! is_finished; then
    echo "job $job: stopped with status $status; requeueing"
    scontrol requeue "$selector"
fi
exit "$status"
