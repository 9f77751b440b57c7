#!/usr/bin/env bash
# Nano's recipes with and without the savings that round. Repeat the command to resume.
set -euo pipefail
output=runs/low_precision
source "$(dirname "$0")/sweeps.sh"

frozen=(--grid precision.frozen=float32,float8 --seeds 3)
lora=(--set plugins.lora.rank=16
    --set 'plugins.lora.targets=["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]')

sweep fp8/dmd_lora dmd_lora "${frozen[@]}"
sweep fp8/finetune_lora finetune "${frozen[@]}" "${lora[@]}" --set roles.student.lr=1e-3
sweep fp8/teacher dmd "${frozen[@]}"
sweep main_job/lora predictor_v4_joint "${frozen[@]}" "${lora[@]}" \
    --set 'plugins.lora.roles=["student", "critic"]' --set roles.student.lr=1e-4
sweep main_job/whole predictor_v4_joint --seeds 3
sweep 8bit/finetune finetune --seeds 3 --set plugins.adamw8bit.enabled=true \
    --grid roles.student.optimizer=adamw,adamw8bit
