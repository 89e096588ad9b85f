"""OpenVINO, whose 8-bit products are the quickest on x86."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.engines.interface import Reader, Recipe
from edge_fsdil.engines.libraries import load_library


class OpenVinoReader(Reader):
    def __init__(self, recipe: Recipe, folder: Path, graph: str) -> None:
        super().__init__()
        self._openvino = load_library("openvino")
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # between the products; it would choose BF16, for the head too
            "INFERENCE_NUM_THREADS": recipe.config.thread_count,
            "ENABLE_CPU_PINNING": False,  # the cameras and a lesson need the same cores
        }
        compiled = self._openvino.Core().compile_model(folder / f"{graph}.onnx", "CPU", settings)
        self._request = compiled.create_infer_request()

    def _run(self, changed: Arrays, outputs: Sequence[str]) -> list[Array]:
        for name, array in changed.items():
            self._request.set_tensor(name, self._openvino.Tensor(np.ascontiguousarray(array)))
        self._request.infer(share_outputs=True)
        return [self._request.get_tensor(name).data.copy() for name in outputs]
