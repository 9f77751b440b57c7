#!/usr/bin/env bash
# Nano's world model from its teacher on, with three seeds. Repeat the command to resume.
set -euo pipefail

for seed in 0 1 2; do
    chain=runs/steer/$seed
    fvtrain remake-nano --world steer --output "$chain" --set "run.seed=$seed"
    fvtrain eval "$chain/teacher" --schedule FFFFFFFFFFFFFFFF
    fvtrain eval "$chain/causal_init" --schedule FFFF
    fvtrain eval "$chain/world_model"
    fvtrain eval "$chain/world_model" --schedule FFFF --schedule FPPP --frames 200 --samples 240
done
