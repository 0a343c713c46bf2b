#!/usr/bin/env bash
# Build the environment in which the comparisons run TorchRL's prioritized sampler.
# Its C++ extension loads on torch 2.14.1, and not on the torch that the project pins.
# Usage: scripts/torchrl_env.sh [FOLDER]
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${1:-.venv-torchrl}

"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet --editable . torch==2.14.1 torchrl==0.15.0
