"""The engines, one row each. No other code asks which engine it has."""

import importlib.metadata
import pkgutil
import platform
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge_fsdil.core.errors import uninterrupted
from edge_fsdil.engines import hardware
from edge_fsdil.engines.interface import Choice, Recipe
from edge_fsdil.engines.libraries import load_library
from edge_fsdil.engines.onnx_runtime import require_provider


@dataclass(frozen=True)
class EngineRow:
    """`build`, `reader` and `learner` are "module:name" in this package, and are imported only when they are used."""

    precisions: Mapping[str, tuple[str, ...]]  # by device, quickest first
    require: Callable[[Choice], object]  # raises if a library is missing
    cache_key: Callable[[Recipe], list[object]]  # what a build depends on, beside the backbone and the hardware
    build: str | None  # (recipe, weights, folder)
    reader: str  # (recipe, folder, graph) -> Reader
    learner: str = ""  # (recipe, folder, tower) -> Learner; nothing learns in INT8
    learning_rank: int = 0  # in one tier, the lowest learns; for inference, the rows' own order decides
    is_quick_here: Callable[[], bool] = lambda: True  # if not, `auto` passes it over


def _torch_release() -> str:
    try:
        return importlib.metadata.version("torch")  # known without the seconds that importing it takes
    except importlib.metadata.PackageNotFoundError:
        return str(load_library("torch").__version__)


ENGINES = {
    "tensorrt": EngineRow(
        precisions={"cuda": ("fp16", "fp32")},
        learning_rank=0,
        require=lambda choice: (load_library("tensorrt"), load_library("cuda.bindings.runtime")),
        cache_key=lambda recipe: [
            load_library("tensorrt").__version__,
            recipe.config.workspace_mb,
            recipe.config.text_chunk_tokens,
        ],
        build="tensorrt_build:build_engines",
        reader="tensorrt_runtime:TensorRtReader",
        learner="learner:TensorRtLearner",
    ),
    "openvino": EngineRow(
        precisions={"cpu": ("int8",)} if (sys.platform, platform.machine()) == ("linux", "x86_64") else {},
        require=lambda choice: load_library("openvino"),
        cache_key=lambda recipe: [load_library("openvino").__version__],
        build="openvino:compile_graphs",
        reader="openvino:OpenVinoReader",
        is_quick_here=hardware.cpu_has_dot_products,
    ),
    "onnxruntime": EngineRow(
        precisions={"cuda": ("fp16", "fp32"), "cpu": ("int8", "fp32")},
        learning_rank=2,
        require=require_provider,
        cache_key=lambda recipe: [load_library("onnxruntime").__version__],
        build="onnx_files:write_graphs",
        reader="onnx_runtime:OnnxRuntimeReader",
        learner="learner:OnnxRuntimeLearner",
    ),
    "torch": EngineRow(
        precisions={"cuda": ("fp16", "fp32"), "cpu": ("bf16", "fp32")},
        learning_rank=1,
        require=lambda choice: None,  # every installation has it
        cache_key=lambda recipe: [_torch_release()],
        build=None,
        reader="pytorch:open_reader",
        learner="pytorch:open_learner",
    ),
}


def tier(choice: Choice) -> int:
    """A GPU's tensor cores in any engine, then its FP32, and then the CPU."""
    return 2 if choice.device == "cpu" else int(choice.precision == "fp32")


# Best first, for one frame at a time.
CHOICES = sorted(
    (
        Choice(engine, precision, device)
        for engine, row in ENGINES.items()
        for device, precisions in row.precisions.items()
        for precision in precisions
    ),
    key=tier,
)


def beyond_int8(engine: str) -> str:
    """The engine, or `auto` in place of one that has no other precision."""
    return "auto" if engine in ENGINES and not ENGINES[engine].learner else engine


def build_files(recipe: Recipe, weights: Any, folder: Path) -> None:
    if target := ENGINES[recipe.choice.engine].build:
        _imported(target)(recipe, weights, folder)


def open_engines(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """By graph: a `Learner` if the recipe is for learning, and otherwise a `Reader`."""
    row = ENGINES[recipe.choice.engine]
    opener = _imported(row.learner if recipe.has_gradients else row.reader)
    return {graph: opener(recipe, folder, graph) for graph in recipe.wanted or recipe.graphs}


def _imported(target: str) -> Any:
    with uninterrupted():
        return pkgutil.resolve_name(f"{__package__}.{target}")
