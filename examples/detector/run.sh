#!/usr/bin/env bash
# Fits YOLOX-nano to an Ethos-U55, judged by its AP50. Usage: run.sh yolox-nano.onnx COCO_FOLDER OUT
set -euo pipefail

COCO=$2 skipless optimize "$1" --target ethos-u55-128 --data "$2" --out "$3" \
    --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --resize letterbox \
    --metric "$(dirname "$0")/ap50.py:ap50" --max-drop 3
