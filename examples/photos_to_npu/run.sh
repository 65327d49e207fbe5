#!/usr/bin/env bash
# From a folder of photos, one subfolder a class, to an Ethos-U55: run.sh PHOTOS ONE_PHOTO [OPTION...]
# Needs the extra npu. Options such as --time 1h go to skipless.
set -euo pipefail
photos=$1 photo=$2
shift 2

# Status 3 means that a limit was missed. Every file is written all the same.
skipless distill --teacher resnet50 --data "$photos" --finetune --budget 1 --target ethos-u55-128 --out runs/photos "$@" ||
    [ $? = 3 ]
python "$(dirname "$0")/classify.py" runs/photos/model.int8.onnx "$photo"
