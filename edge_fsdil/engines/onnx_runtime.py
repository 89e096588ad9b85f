"""ONNX Runtime, on the CPU or through its CUDA provider."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines.interface import Reader, Recipe
from edge_fsdil.engines.libraries import load_library

CUDA_PROVIDER = "CUDAExecutionProvider"


class OnnxRuntimeReader(Reader):
    def __init__(self, recipe: Recipe, folder: Path, graph: str) -> None:
        super().__init__()
        self._device, self._session = recipe.choice.device, open_session(recipe, folder / f"{graph}.onnx")
        self._binding, self._kind = self._session.io_binding(), load_library("onnxruntime").OrtValue
        self._values: dict[str, Any] = {}  # a binding does not keep them alive

    def _run(self, changed: Arrays, outputs: Sequence[str]) -> list[Array]:
        for name, array in changed.items():
            self._values[name] = self._kind.ortvalue_from_numpy(np.ascontiguousarray(array), self._device)
            self._binding.bind_ortvalue_input(name, self._values[name])
        self._binding.clear_binding_outputs()
        for name in outputs:
            self._binding.bind_output(name)
        self._session.run_with_iobinding(self._binding)
        return list(self._binding.copy_outputs_to_cpu())


def open_session(recipe: Recipe, path: Path) -> Any:
    runtime = load_library("onnxruntime")
    runtime.disable_telemetry_events()
    on_gpu = recipe.choice.device == "cuda"
    if on_gpu and hasattr(runtime, "preload_dlls"):  # from 1.21 on; without it, only importing torch finds pip's CUDA
        runtime.preload_dlls()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1 if on_gpu else recipe.config.thread_count
    options.log_severity_level = 4  # failures reach us as exceptions
    # Threads spin within a run, for speed, but not after it, when the camera and learning need the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # And only briefly: beside a lesson, two of them share a core, and a long spin made a frame ten times as slow.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "20")
    providers = [(CUDA_PROVIDER, {"use_tf32": "0"})] * on_gpu + [("CPUExecutionProvider", {})]
    session = runtime.InferenceSession(path, options, providers=providers, enable_fallback=0)
    if on_gpu and CUDA_PROVIDER not in session.get_providers():
        raise EdgeFsdilError(
            "ONNX Runtime could not start its CUDA provider.", "Install the onnxruntime-gpu built for this CUDA."
        )
    return session
