#!/usr/bin/env bash
# Run the camera, video and picture tests on the newest Python and packages, which older Pythons cannot install.
# They need no PyTorch. Run tools/test.sh first, for its RTSP server. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$(realpath "${VENV:-.venv}") release=3.13
PATH=$venv/bin:$PATH:$venv/mediamtx/bin
folder=$venv/python$release

[[ -x $folder/bin/python ]] || bash tools/conda_install.sh "$folder" "python=$release" pip
"$folder/bin/python" - > "$folder/requirements.txt" << 'WITHOUT_TORCH'
import tomllib

with open("pyproject.toml", "rb") as file:
    needs = tomllib.load(file)["project"]["dependencies"]
print(*(need for need in needs if not need.startswith(("torch", "timm", "open-clip"))), sep="\n")
WITHOUT_TORCH
bash tools/pip_install.sh "$folder" --upgrade --requirement "$folder/requirements.txt" hypothesis pytest pytest-xdist
exec "$folder/bin/python" -m pytest --numprocesses 2 tests/test_{cameras,examples,pictures,rtsp}.py "$@"
