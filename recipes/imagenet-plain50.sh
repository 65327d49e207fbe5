#!/usr/bin/env bash
# A plain ResNet-50 at the teacher's cost from all of ImageNet, on every GPU. Repeat the command to go on after a stop.
# Usage: imagenet-plain50.sh IMAGENET_FOLDER OUT [MORE OPTIONS OF DISTILL]
# The folder holds train/ and val/ with one folder a WordNet id, or Hugging Face's Parquet files.
set -euo pipefail
exec skipless distill --teacher resnet50.tv_in1k --data "$1" --out "$2" --resume --budget 1 --epochs 6 --devices auto "${@:3}"
