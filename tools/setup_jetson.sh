#!/usr/bin/env bash
# Install edge-fsdil on JetPack 6.1 or later, beside the Jetson's own OpenCV and TensorRT: tools/setup_jetson.sh [--no-check]
# --no-check leaves out the closing test of the GPU, which an image's build cannot reach.
# TORCH_INDEX names another index for torch and torchvision, and VENV another place than .venv.
# L4T gives the release, such as 36.4, where there is no release file to read.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv} system_python=${SYSTEM_PYTHON:-/usr/bin/python3} release_file=${L4T_RELEASE_FILE:-/etc/nv_tegra_release}
python=$venv/bin/python constraints=$venv/constraints.txt
export PYTHONNOUSERSITE=1 # what lies in ~/.local must not count as installed: a service's user cannot see it

fail() {
    echo "$*" >&2
    exit 1
}

pip_install() { bash tools/pip_install.sh "$venv" --constraint "$constraints" "$@"; }

choose_builds() {
    local l4t=${L4T:-$(sed -nE '1s/^# R([0-9]+).*REVISION: ([0-9]+).*/\1.\2/p' "$release_file" 2> /dev/null)}
    [[ $l4t =~ ^([0-9]+)\.([0-9]+) ]] || fail "This is not a Jetson: $release_file names no L4T release. Use tools/setup.sh."
    major=${BASH_REMATCH[1]}
    ((major > 36 || (major == 36 && BASH_REMATCH[2] >= 4))) || fail "L4T $l4t is older than JetPack 6.1. Flash a newer JetPack."
    if ((major == 36)); then
        index=https://pypi.jetson-ai-lab.io/jp6/cu126 cuda_bindings="cuda-python==12.6.*"
    elif ((major < 39)); then
        index=https://download.pytorch.org/whl/cu130 cuda_bindings="cuda-bindings==13.*"
    else # an Orin runs the generic Arm builds only from CUDA 13.2 on
        index=https://download.pytorch.org/whl/cu132 cuda_bindings="cuda-bindings==13.*"
    fi
    index=${TORCH_INDEX:-$index}
}

system_has() { "$system_python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }

install_system_packages() {
    local packages=(python3-venv python3-libnvinfer libopenblas0)
    # JetPack 6's torch links the system's CUDA and cuDNN, which a board flashed without SDK components lacks.
    if ((major == 36)) && [[ $(PATH=$PATH:/sbin ldconfig -p) != *libcudnn.so* ]]; then
        packages+=(nvidia-jetpack) # which brings OpenCV too
    elif ! system_has cv2; then
        packages+=(python3-opencv)
    fi
    bash tools/apt_install.sh "${packages[@]}"
}

# JetPack 6's TensorRT links this library, which some images lack. A container is given its host's.
install_dla_compiler() {
    ((major == 36)) && [[ $(PATH=$PATH:/sbin ldconfig -p) != *libnvdla_compiler.so* ]] || return 0
    bash tools/apt_install.sh nvidia-l4t-dla-compiler ||
        echo "Without nvidia-l4t-dla-compiler TensorRT does not load, so a slower engine will run." >&2
}

# A module that was built for NumPy 1 does not load beside NumPy 2. JetPack 6's torch is one, and OpenCV may be.
numpy_pin() {
    local opencv_build
    opencv_build=$("$system_python" -c "import cv2; print(cv2.getBuildInformation())" 2> /dev/null) || true
    if ((major > 36)) && grep -qE 'numpy:.*\(ver 2\.' <<< "$opencv_build"; then
        echo "numpy>=2,<3"
    else
        echo "numpy>=1.26,<2"
    fi
}

# is_available() is true even for a build that has no code for this GPU, so compute. Arguments go to Python.
compute_on_gpu() {
    "$python" "$@" - << 'CUDA'
import torch, torchvision
ones = torch.ones(64, 64, dtype=torch.float16, device="cuda")
total = (ones @ ones).float().sum().cpu().numpy()
assert total == 64**3, f"the GPU computed {total}"
print(f"torch {torch.__version__} computed correctly on {torch.cuda.get_device_name()}.")
CUDA
}

install_torch() {
    # Forced, because a generic build may have a higher number than the board's.
    pip_install --index-url "$index" --force-reinstall --no-deps torch torchvision
    pip_install --index-url "$index" torch torchvision
    ((major == 36)) || return 0
    # This torch links cuDSS, which JetPack lacks, and looks for it beside its own libraries.
    # cuDSS's dependencies would be a second CUDA, made for servers.
    pip_install --no-deps --ignore-installed "nvidia-cudss-cu12<1"
    local packages
    packages=$("$python" -c "import sysconfig; print(sysconfig.get_path('platlib'))")
    ln --symbolic --relative --force "$packages"/nvidia/cu12/lib/libcudss*.so* "$packages/torch/lib/"
}

[[ $# == 0 || $* == --no-check ]] || fail "usage: setup_jetson.sh [--no-check]"
choose_builds
install_system_packages
[[ $* == --no-check ]] || install_dla_compiler
"$system_python" -m venv --system-site-packages "$venv"
rm -f "$venv/jetson-ready"

printf '%s\n' "$(numpy_pin)" "$cuda_bindings" > "$constraints"
pip_install --upgrade pip
pip_install --requirement "$constraints"
compute_on_gpu -W "error:Found GPU" &> /dev/null || install_torch # torch's warning that it was not built for this GPU
# From here on, pip refuses rather than swap these two for a generic build.
"$python" - >> "$constraints" << 'PINS'
from importlib.metadata import version
for name in ("torch", "torchvision"):
    print(f"{name}=={version(name)}")
PINS
pip_install --editable . onnxruntime
# A kernel without "tegra" in its name makes pip add an OpenCV that cannot open CSI cameras.
"$python" -m pip uninstall --quiet --yes opencv-python-headless 2> /dev/null || true

[[ $# == 0 ]] || exit 0
"$python" -m edge_fsdil doctor || true # its findings name their own cures, and most do not concern the install
compute_on_gpu || fail "torch cannot compute on the GPU. Run \`sudo usermod -aG video,render \$USER\`, log in again and" \
    "repeat this script; if that is not it, set TORCH_INDEX to an index with a torch for this board."
"$python" -m edge_fsdil.measure.doctor.libraries install torchvision backbones pyav ||
    fail "The install does not work. Follow the advice above, and repeat this script."
touch "$venv/jetson-ready"
