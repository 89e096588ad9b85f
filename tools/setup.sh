#!/usr/bin/env bash
# Install this checkout into .venv, or into $VENV, with the extras named: tools/setup.sh [test,lint,tensorrt]
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}

if [[ -e /etc/nv_tegra_release && ! -e $venv/constraints.txt ]]; then
    VENV=$venv bash tools/setup_jetson.sh
fi
if [[ ! -x $venv/bin/pip ]]; then
    "${PYTHON:-python3}" -m venv "$venv" || {
        echo "Could not make a venv. On Debian or Ubuntu: sudo apt install python3-venv" >&2
        exit 1
    }
fi
constraints=()
[[ -e $venv/constraints.txt ]] && constraints=(--constraint "$venv/constraints.txt")
echo "Installing into $venv. The first time, PyTorch takes a few minutes." >&2
"$venv/bin/python" -m pip install --quiet ${constraints[@]+"${constraints[@]}"} --editable ".${1:+[$1]}"
