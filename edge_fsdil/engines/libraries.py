"""The engines' libraries: imported late, with their failures turned into advice."""

import importlib
import importlib.metadata
import os
from contextlib import suppress
from types import ModuleType

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.engines import hardware

_ON_JETSON = {
    "tensorrt": "Run `sudo apt install python3-libnvinfer`, and use the system's Python in a venv made with "
    "--system-site-packages; tools/setup_jetson.sh does both.",
    "cuda.bindings.runtime": "Install the cuda-python that matches JetPack's CUDA; tools/setup_jetson.sh does.",
}
_ELSEWHERE = dict.fromkeys(_ON_JETSON, 'Install the extra from the project\'s folder: pip install ".[tensorrt]".')


def load_library(name: str) -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        return importlib.import_module(name)
    except Exception as error:  # a binary built for another NumPy fails in several ways
        cure = (_ON_JETSON if hardware.board() else _ELSEWHERE).get(
            name, f"Install {name}, or choose another --engine."
        )
        if any(sign in f"{error} {error.__context__}" for sign in ("NumPy 1", "_ARRAY_API", "multiarray")):
            cure = "It was built for NumPy 1: run `pip install 'numpy<2'`."
        raise EdgeFsdilError(f"{name} cannot be loaded: {summarize(error)}.", cure) from error


def library_version(engine: str) -> str:
    if engine == "torch":  # known without the seconds that importing it takes
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version("torch")
    return str(load_library(engine).__version__)
