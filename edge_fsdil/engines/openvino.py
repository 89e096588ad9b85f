"""OpenVINO, whose 8-bit products are the quickest on x86 with VNNI."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.engines.interface import Reader, Recipe
from edge_fsdil.engines.libraries import load_library

openvino = load_library("openvino")
# Only ever one: each Core gives its thread a stack for signals, and the next signal crashes if that has been freed.
_CORE = openvino.Core()


def compile_graphs(recipe: Recipe, weights: Any, folder: Path) -> None:
    """A compiled graph opens in a fifth of the time."""
    from edge_fsdil.engines.onnx_files import remove_graphs, write_graphs

    def compile_graph(graph: Path) -> None:
        compiled = _CORE.compile_model(graph, "CPU", _settings(recipe))
        graph.with_suffix(".blob").write_bytes(compiled.export_model().getbuffer())

    with ThreadPoolExecutor(recipe.config.thread_count) as pool:
        list(pool.map(compile_graph, write_graphs(recipe, weights, folder)))
    remove_graphs(folder)


def _settings(recipe: Recipe) -> dict[str, object]:
    return {
        "INFERENCE_PRECISION_HINT": "f32",  # between the products; it would choose BF16, for the head too
        "INFERENCE_NUM_THREADS": recipe.config.thread_count,
        "ENABLE_CPU_PINNING": False,  # the cameras and a lesson need the same cores
    }


class OpenVinoReader(Reader):
    def __init__(self, recipe: Recipe, folder: Path, graph: str) -> None:
        super().__init__()
        self._mapped = np.memmap(folder / f"{graph}.blob", np.uint8, "c")  # which the model goes on reading
        blob = openvino.Tensor(self._mapped, shared_memory=True)
        self._request = _CORE.import_model(blob, "CPU", _settings(recipe)).create_infer_request()

    def _run(self, changed: Arrays, outputs: Sequence[str]) -> list[Array]:
        for name, array in changed.items():
            self._request.set_tensor(name, openvino.Tensor(np.ascontiguousarray(array)))
        self._request.infer(share_outputs=True)
        return [self._request.get_tensor(name).data.copy() for name in outputs]
