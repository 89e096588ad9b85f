#!/usr/bin/env bash
# Install this checkout into .venv, or into $VENV, with the extras named: tools/setup.sh [test,lint,tensorrt]
# It ends by loading the backbones' code and decoding a video, and fails unless both work.
# TORCH_INDEX names the index that PyTorch comes from; set and empty, it means pip's usual one.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv} extras=${1:-}
cpu_index=https://download.pytorch.org/whl/cpu

pip_install() { bash tools/pip_install.sh "$venv" "$@"; }

check() { "$venv/bin/python" -m edge_fsdil.measure.doctor.libraries "$@"; }

# The installed torch and torchvision, a line each, such as torch-2.13.0+cpu.
torch_builds() { { compgen -G "$venv/lib/*/site-packages/torch*.dist-info" || true; } | sed -nE 's,.*/(torch(vision)?-.*)\.dist-info,\1,p'; }

make_venv() {
    local python=${PYTHON:-python3}
    "$python" -c "import sys; sys.exit(sys.version_info < (3, 10))" || {
        echo "edge-fsdil needs Python 3.10 or later. Name one with PYTHON=python3.12, for example." >&2
        exit 1
    }
    echo "Making $venv." >&2
    "$python" -m venv "$venv" || {
        echo "Could not make a venv. On Debian or Ubuntu: sudo apt install python3-venv" >&2
        exit 1
    }
    pip_install --upgrade pip # older ones misread the names on PyTorch's index
}

# open_clip imports torchvision, which loads only beside a torch from its own index.
install_torch() {
    local broken others
    echo "Installing PyTorch, which takes a few minutes." >&2
    broken=$(torch_builds)
    [[ -z $broken ]] || "$venv/bin/python" -m pip uninstall --quiet --yes torch torchvision
    if [[ -n ${TORCH_INDEX-} ]]; then
        pip_install --index-url "$TORCH_INDEX" torch torchvision
        return
    fi
    # Left to itself, pip takes PyTorch's CUDA build, which is 4.5 GB larger.
    if [[ -z ${TORCH_INDEX+set} && $extras != *tensorrt* ]] && ! nvidia-smi --list-gpus &> /dev/null; then
        echo "There is no NVIDIA GPU here, so PyTorch's CPU build is enough." >&2
        pip_install --retries 1 --timeout 20 --index-url "$cpu_index" torch torchvision 2> /dev/null || true
        [[ $(torch_builds) == *+cpu*+cpu ]] && return
        echo "$cpu_index did not give it. Going on with pip's usual build, which runs on a CPU too but fills 6 GB." >&2
    fi
    # pip takes torch 2.13.0+cpu for the 2.13.0 that the usual torchvision needs, so the builds seen so far are ruled out.
    mapfile -t others < <({ echo "$broken" && torch_builds; } | sed -n '/+/s/-/!=/p')
    pip_install --upgrade torch torchvision ${others[@]+"${others[@]}"}
}

install_project() {
    local constraints=()
    echo "Installing edge-fsdil and what it needs." >&2
    [[ -e $venv/constraints.txt ]] && constraints=(--constraint "$venv/constraints.txt")
    pip_install ${constraints[@]+"${constraints[@]}"} --editable ".${extras:+[$extras]}"
    if [[ $(torch_builds) == *+cpu* ]]; then # 190 MB of it are C++ tests, headers and build tools, which nothing here uses
        rm -rf "$venv"/lib/*/site-packages/torch/{test,include,bin/test_*,bin/protoc*}
    fi
}

succeed() {
    echo "edge-fsdil is installed, and works. To use it: source $(printf %q "$venv/bin/activate")" >&2
    exit
}

fail() {
    echo "The install in $venv does not work. Follow the advice above, or delete that folder, and repeat this script." >&2
    exit 1
}

if [[ -e ${L4T_RELEASE_FILE:-/etc/nv_tegra_release} && ! -e $venv/jetson-ready ]]; then
    VENV=$venv bash tools/setup_jetson.sh
fi
[[ -x $venv/bin/pip ]] || make_venv
if [[ -e $venv/jetson-ready ]]; then # the board's own builds stay
    install_project
    "$venv/bin/python" -m pip uninstall --quiet --yes opencv-python-headless 2> /dev/null || true # as in setup_jetson.sh
    check install torchvision backbones pyav || fail
    succeed
fi

"$venv/bin/python" -c "import importlib.metadata as m; m.version('torch')" 2> /dev/null || install_torch
install_project
check && succeed
check torchvision 2> /dev/null && fail
echo "Replacing torch and torchvision with a pair that matches." >&2
install_torch
install_project
check || fail
succeed
