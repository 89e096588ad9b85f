#!/usr/bin/env bash
# Install edge-fsdil on JetPack 6.1 or later, without replacing the Jetson's own torch, OpenCV or TensorRT.
# TORCH_INDEX names another index for torch and torchvision, and VENV another place than .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}

read -r major minor < <(sed -nE '1s/^# R([0-9]+).*REVISION: ([0-9]+).*/\1 \2/p' /etc/nv_tegra_release 2> /dev/null) || {
    echo "This is not a Jetson: /etc/nv_tegra_release is missing. Use tools/setup.sh." >&2
    exit 1
}
if ((major < 36 || (major == 36 && minor < 4))); then
    echo "L4T $major.$minor is older than JetPack 6.1. Flash a newer JetPack." >&2
    exit 1
fi
if ((major == 36)); then
    index=https://pypi.jetson-ai-lab.io/jp6/cu126 pins=("numpy<2" "cuda-python==12.6.*")
else
    index=https://download.pytorch.org/whl/cu130 pins=("cuda-bindings==13.*")
fi

sudo apt-get update -qq
sudo apt-get install -qq --yes python3-venv python3-libnvinfer libopenblas0
/usr/bin/python3 -c "import cv2" 2> /dev/null || sudo apt-get install -qq --yes python3-opencv
/usr/bin/python3 -m venv --system-site-packages "$venv"
python=$venv/bin/python

"$python" -m pip install --quiet --upgrade pip
"$python" -m pip install --quiet "${pins[@]}"
if ! "$python" -c "import torch, torchvision; assert torch.cuda.is_available()" 2> /dev/null; then
    "$python" -m pip install --quiet --upgrade --index-url "${TORCH_INDEX:-$index}" torch torchvision
fi
# From here on, pip refuses rather than swap any of these for a generic build.
"$python" - > "$venv/constraints.txt" << 'PINS'
from importlib.metadata import version
for name in ("torch", "torchvision"):
    print(f"{name}=={version(name)}")
PINS
printf '%s\n' "${pins[@]}" >> "$venv/constraints.txt"
"$python" -m pip install --quiet --constraint "$venv/constraints.txt" --editable . onnxruntime

# A kernel without "tegra" in its name makes pip add an OpenCV that cannot open CSI cameras.
"$python" -m pip uninstall --quiet --yes opencv-python-headless 2> /dev/null || true
"$venv/bin/edge-fsdil" doctor
