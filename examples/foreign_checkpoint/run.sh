#!/usr/bin/env bash
# Someone else's model file and checkpoint, and images without labels. Options such as --time 30s go to skipless.
set -euo pipefail
here=$(dirname "$0")

CUDA_VISIBLE_DEVICES='' python "$here/their_training.py"

# Their script only divides by 255. Without --mean and --std, skipless tells that from BatchNorm's statistics and stops.
skipless distill --teacher "$here/their_model.py:Reader" --weights checkpoint.pth.tar --data scans \
    --mean 0 --std 1 --budget 1 --out runs/reader "$@"
