"""The engines' libraries: imported late, with their failures turned into advice."""

import importlib
import os
import re
import sys
from types import ModuleType

from edge_fsdil.core.child import Child, CrashedError, Send
from edge_fsdil.core.errors import EdgeFsdilError, summarize, uninterrupted
from edge_fsdil.engines import hardware

CUDA_RUNTIME = "cuda.bindings.runtime"

_ON_JETSON = {
    "tensorrt": "Run `sudo apt install python3-libnvinfer`, and use the system's Python in a venv made with "
    "--system-site-packages; tools/setup_jetson.sh does both.",
    CUDA_RUNTIME: "Install the cuda-python that matches JetPack's CUDA; tools/setup_jetson.sh does.",
}
_ELSEWHERE = dict.fromkeys(_ON_JETSON, 'Install the extra from the project\'s folder: pip install ".[tensorrt]".')
_CURES_BY_SIGN = {
    "NumPy 1|_ARRAY_API|multiarray": "It was built for NumPy 1: run `pip install 'numpy<2'`.",
    "libnvdla_compiler": "Run `sudo apt install nvidia-l4t-dla-compiler` on the board itself, not in a container.",
}
_ABORTS_ON_JETSON = "onnxruntime"  # some releases do, when a power mode has taken cores offline


def load_library(name: str) -> ModuleType:
    if name == _ABORTS_ON_JETSON and name not in sys.modules and hardware.board():
        _require_survivable(name)
    return _imported(name)


def _require_survivable(name: str) -> None:
    """An abort cannot be caught, so a child process tries the import first."""
    try:
        Child(f"{__name__}:probe", name, f"Loading {name}").result(bool)
    except CrashedError as error:
        raise EdgeFsdilError(
            error.cause,
            "It can abort while a power mode keeps cores offline. "
            "Choose a mode with every core (`sudo nvpmodel -m N`), or another --engine.",
        ) from error


def probe(order: str, send: Send) -> None:
    _imported(order).get_available_providers()
    send(True)


def _imported(name: str) -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # else importing OpenVINO reports it
    try:
        with uninterrupted():
            return importlib.import_module(name)
    except Exception as error:  # a binary built for another NumPy fails in several ways
        usual = _ON_JETSON if hardware.board() else _ELSEWHERE
        signalled = (cure for sign, cure in _CURES_BY_SIGN.items() if re.search(sign, f"{error} {error.__context__}"))
        cure = next(signalled, usual.get(name, f"Install {name}, or choose another --engine."))
        raise EdgeFsdilError(f"{name} cannot be loaded: {summarize(error)}.", cure) from error
