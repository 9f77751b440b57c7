#!/usr/bin/env bash
# Each newer method beside the simpler one, at equal cost. Repeat the command to resume.
set -euo pipefail
output=runs/methods
source "$(dirname "$0")/sweeps.sh"

# Both arms start from the shipped `causal_init`.
sweep consistency/cd causal_cd --seeds 3 --schedule FFFF
sweep consistency/then_dmd swerve/self_forcing_dmd --from $output/consistency/cd --seeds 3 \
    --schedule FFFF --set run.steps=245 --set roles.student.lr=3e-4
sweep consistency/dmd_alone swerve/self_forcing_dmd --seeds 3 --schedule FFFF \
    --set run.steps=400 --set roles.student.lr=3e-4
sweep consistency/48_steps causal_cd --grid plugins.causal_cd.last_step=true,false \
    --schedule FFFF --set run.steps=600 --set plugins.causal_cd.steps=48
sweep consistency/causal_ode causal_cd --schedule FFFF --set run.steps=100 \
    --set plugins.causal_cd.enabled=false \
    --set 'plugins.ode_regression={causal_teacher=true, substeps=3, guidance=1.0}'

# Both arms start from the shipped Full, and both do better with Muon than with Adam.
best_of 150 F gan/with dmd_gan --seeds 3
best_of 115 F gan/without dmd_gan --seeds 3 --set run.steps=920 --set roles.student.lr=3e-4 \
    --set plugins.gan.enabled=false --unset roles.gan_head

sweep changes/full dmd --grid plugins.{pdmd,ida}.enabled=false,true --seeds 3 --schedule FF
sweep changes/lora dmd_lora --grid plugins.ida.enabled=false,true --seeds 3 --schedule FF

# The last 6 frames of 60. All start from the shipped Full, with a window of 6 and a sink of 2.
long=(long_tuning --schedule FFFF --frames 60)
absolute=(--set plugins.sampler.positions=absolute)
if is_chosen long/before; then fvtrain eval "${long[@]}"; fi
sweep long/tuned "${long[@]}" --seeds 3
sweep long/short_clips "${long[@]}" --seeds 3 --set run.steps=261 \
    --set plugins.long_tuning.enabled=false --set plugins.rollout.batch_critic=true
if is_chosen long/absolute_before; then fvtrain eval "${long[@]}" "${absolute[@]}"; fi
sweep long/absolute_tuned "${long[@]}" "${absolute[@]}" --set roles.student.lr=1.5e-4
