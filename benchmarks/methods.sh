#!/usr/bin/env bash
# Each newer method beside the simpler one, at equal cost. Repeat the command to resume.
set -euo pipefail
output=runs/methods
source "$(dirname "$0")/sweeps.sh"

weights=fvtrain_plugins:nano/weave_weights
dmd=(weave/self_forcing_dmd --schedule FFFF)

# From the shipped `causal_init`.
from_init=("${dmd[@]}" --set plugins.wan.roles.student.weights=$weights/causal_init.pt)
rates=2e-4,5e-4,1.2e-3,3e-3
tuned $rates dmd/plain "${from_init[@]}" --set run.steps=150
cd=(weave/causal_cd --schedule FFFF)
tuned 3e-4,1e-3,3e-3,8e-3 consistency/cd "${cd[@]}" --set run.steps=100
sweep consistency/half "${cd[@]}" --set run.steps=50 --set roles.student.lr=1e-3
tuned 8e-5,2e-4,5e-4 consistency/half_then_dmd "${dmd[@]}" --set run.steps=75 \
    --from $output/consistency/half/seed=0

# From the shipped Full, to one step.
gan=(dmd_gan --schedule F --set run.critic_updates=1)
tuned 5e-5,1.5e-4,5e-4 gan/with "${gan[@]}" --set run.steps=100
tuned 5e-5,1.5e-4,5e-4 gan/without "${gan[@]}" --set run.steps=160 \
    --set plugins.gan.enabled=false --unset roles.gan_head

# The last 6 frames of 60, from the shipped Full, with a window of 6 and a sink of 2.
long=(long_tuning --schedule FFFF --frames 60 --samples 240)
if is_chosen long/before; then
    fvtrain eval "${long[@]}"
    fvtrain eval "${long[@]}" --set plugins.sampler.positions=absolute
fi
long+=(--set run.critic_updates=1)
tuned 3e-5,1e-4,3e-4,9e-4 long/tuned "${long[@]}" --set run.steps=100
tuned 3e-5,1e-4,3e-4,9e-4 long/short_clips "${long[@]}" --set run.steps=90 \
    --set plugins.long_tuning.enabled=false
