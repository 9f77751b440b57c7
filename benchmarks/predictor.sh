#!/usr/bin/env bash
# The Predictor's ideas, and its rivals. Repeat the command to resume.
set -euo pipefail
output=runs/predictor
source "$(dirname "$0")/sweeps.sh"

stage1=(swerve/predictor_v4_stage1 --schedule FPPP --set run.steps=300)
idea=(--set "plugins.predictor_v4.plugin_file=$here/predictor_ideas.py:Idea")
blocks=(--set 'plugins.predictor_v4.source_blocks=[2, 6]')
sweep stage1/refiner "${stage1[@]}"
sweep stage1/own_noise "${stage1[@]}" --set plugins.predictor_v4.noise_share=1
sweep stage1/blocks_2_6 "${stage1[@]}" "${blocks[@]}" --grid plugins.predictor_v4.design=refiner,v4
sweep stage1/anchored "${stage1[@]}" "${idea[@]}" "${blocks[@]}" \
    --set 'plugins.predictor_v4={idea="anchored", noise_share=1}'
sweep stage1/ideas "${stage1[@]}" "${idea[@]}" \
    --grid plugins.predictor_v4.idea=squared,no_anchor,hidden

sweep main/stage1 swerve/predictor_v4_stage1 --schedule={FFFF,FPPP,FP,F--F,F}
from_stage1=(--from "$output/main/stage1/seed=0")
sweep main/joint predictor_v4_joint "${from_stage1[@]}" --seeds 3 --schedule={FFFF,FPPP,FP,F--F,F}

fppp=(predictor_v4_joint --set plugins.rollout.other_exits.FFFF=0 --schedule={FFFF,FPPP})
still=(--set roles.student.lr=0 --set 'roles.predictor.groups={blocks.lr=0, fusion_residual.lr=0}')
sweep joint/fppp_exits_only "${fppp[@]}" "${from_stage1[@]}"
sweep joint/last_exit_mostly "${fppp[@]}" "${from_stage1[@]}" \
    --set 'plugins.rollout.exit_weights=[1, 1, 1, 13]'
sweep joint/regression "${fppp[@]}" "${from_stage1[@]}" --set plugins.predictor_v4.regression=1
sweep joint/critic_first "${fppp[@]}" "${from_stage1[@]}" "${still[@]}" --set run.steps=30
sweep joint/warm_critic "${fppp[@]}" --from $output/joint/critic_first
sweep joint/gan "${fppp[@]}" "${from_stage1[@]}" --set plugins.prompts.enabled=false \
    --set 'plugins.nano_videos={}' --set 'plugins.hidden_gan={backbone="critic", layers=[3]}'
sweep joint/full_frozen predictor_v4_only "${from_stage1[@]}" --schedule={FFFF,FPPP}

no_pass=(--set plugins.sampler.context_pass=false)
full=fvtrain_plugins:nano/swerve_weights/self_forcing_dmd.pt
sweep no_context/untrained predictor_v4_joint "${from_stage1[@]}" "${no_pass[@]}" "${still[@]}" \
    --set run.steps=1 --schedule={FFFF,FPPP,F--F}
sweep no_context/full swerve/self_forcing_dmd "${no_pass[@]}" --schedule={FFFF,F--F,F} \
    --set run.steps=600 --set roles.student.lr=3e-4 --set plugins.wan.roles.student.weights=$full
sweep no_context/stage1 "${stage1[@]}" --from $output/no_context/full "${no_pass[@]}"
sweep no_context/joint predictor_v4_joint --from $output/no_context/stage1 "${no_pass[@]}" \
    --schedule={FFFF,FPPP,F--F}

regression=$here/one_step.toml dmd=$here/one_step_dmd.toml
tuning=(--schedule F --set run.steps=150)
sweep tuning/full "$regression" "${tuning[@]}" --set plugins.one_step.cleans=full \
    --grid roles.student.lr=3e-4,1e-3,3e-3,1e-2,2e-2
sweep tuning/own "$regression" "${tuning[@]}" --set plugins.one_step.cleans=own \
    --grid roles.student.lr=3e-4,1e-3,3e-3
sweep tuning/dmd "$dmd" "${tuning[@]}" --grid roles.student.lr=3e-5,1e-4,3e-4,1e-3

# Each rival has the training FLOPs of main/stage1 or of both stages, and the best rate of tuning/.
sweep rival/regression "$regression" --schedule F --set run.steps=1680 --set roles.student.lr=3e-3
best_of 50 F rival/regression_then_dmd "$dmd" --from $output/rival/regression \
    --set run.steps=200 --set roles.student.lr=1e-4
best_of 100 F rival/dmd "$dmd" --set run.steps=2300 --set roles.student.lr=3e-4
