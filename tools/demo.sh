#!/usr/bin/env bash
# Set everything up, and run the demo.
set -euo pipefail
cd "$(dirname "$0")/.."
bash tools/setup.sh
exec "${VENV:-.venv}/bin/edge-fsdil" demo "$@"
