#!/usr/bin/env bash
# An existing LightningCLI project. Needs: pip install "lightning[pytorch-extra]". Arguments go to both fits.
set -euo pipefail
here=$(dirname "$0")

python "$here/main.py" fit --config "$here/config.yaml" "$@"
python "$here/main.py" fit --config "$here/config.yaml" --config "$here/plain.yaml" "$@"
python "$here/export.py"
