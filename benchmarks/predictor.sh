#!/usr/bin/env bash
# The Predictor's designs, its two stages, and its rival. Repeat the command to resume.
set -euo pipefail
output=runs/predictor
source "$(dirname "$0")/sweeps.sh"

key=plugins.predictor_v4
stage1=(weave/predictor_v4_stage1 --schedule FPPP --set run.steps=400)
sweep stage1/finisher "${stage1[@]}" --seeds 2
sweep stage1/noise "${stage1[@]}" --grid $key.noise_share=0,1
sweep stage1/refiner "${stage1[@]}" --set $key.design=refiner --grid $key.noise_share=0,0.75
sweep stage1/v4 "${stage1[@]}" --set $key.design=v4
sweep stage1/blocks "${stage1[@]}" --set "$key.source_blocks=[2, 6]"
sweep stage1/ideas "${stage1[@]}" --set "$key.plugin_file=$here/predictor_ideas.py:Idea" \
    --grid $key.idea=changes,no_previous_frame

if is_chosen main/before; then fvtrain eval predictor_v4_joint --schedule={FFFF,FPPP,FP,F--F,F}; fi
sweep main/joint predictor_v4_joint --seeds 3 --schedule={FFFF,FPPP,FP,F--F,F}
sweep main/full_frozen predictor_v4_only --seeds 3 --schedule FPPP

joint=(predictor_v4_joint --schedule={FFFF,FPPP} --set run.critic_updates=2 --unset plugins.pdmd)
sweep joint/plain "${joint[@]}" --seeds 3
rates() { echo "roles.predictor.groups={blocks.lr=$1, fusion_residual.lr=$1}"; }
sweep joint/longer "${joint[@]}" --set 'run={steps=300, critic_updates=3}'
sweep joint/faster "${joint[@]}" --set "$(rates 1e-3)" --set roles.student.lr=1e-4
sweep joint/critic_slower "${joint[@]}" --set roles.critic.lr=3e-4
sweep joint/critic_first "${joint[@]}" --set "$(rates 0)" --set roles.student.lr=0 --set run.steps=50
sweep joint/warm_critic "${joint[@]}" --from $output/joint/critic_first
sweep joint/fppp_exits_only "${joint[@]}" --set plugins.rollout.other_exits.FFFF=0
sweep joint/last_exit_mostly "${joint[@]}" --set 'plugins.rollout.exit_weights=[1, 1, 1, 13]'
sweep joint/regression "${joint[@]}" --set $key.regression=1
sweep joint/low_noise "${joint[@]}" --set plugins.dmd.shift=0.1
sweep joint/gan "${joint[@]}" --set plugins.prompts.enabled=false \
    --set 'plugins.nano_videos={}' --set 'plugins.hidden_gan={backbone="critic", layers=[3]}'

no_pass=(--set plugins.sampler.context_pass=false)
sweep no_context/full weave/self_forcing_dmd "${no_pass[@]}" --schedule FFFF
sweep no_context/stage1 "${stage1[@]}" "${no_pass[@]}" --from $output/no_context/full \
    --schedule={FFFF,F--F}

# The rival has the training FLOPs of both stages, and the best rates of tuning/.
regression=$here/one_step.toml dmd=$here/one_step_dmd.toml
sweep tuning/regression "$regression" --schedule F --set run.steps=150 \
    --grid roles.student.lr=1e-3,3e-3,1e-2
sweep rival/regression "$regression" --schedule F --set run.steps=2700 --set roles.student.lr=3e-3
best_of 50 F rival/then_dmd "$dmd" --from $output/rival/regression --set run.steps=250 \
    --grid roles.student.lr=1e-5,3e-5,1e-4
