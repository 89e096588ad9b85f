"""The engines, one row each, and the order in which they are tried. No other code asks which engine it has."""

import importlib.metadata
import pkgutil
import platform
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from edge_fsdil.core.errors import EdgeFsdilError, uninterrupted
from edge_fsdil.engines import hardware
from edge_fsdil.engines.interface import Choice, Purpose, Recipe
from edge_fsdil.engines.libraries import CUDA_RUNTIME, load_library
from edge_fsdil.engines.onnx_runtime import CUDA_PROVIDER


class EngineRow(NamedTuple):
    """`build`, `reader` and `gradient_pass` are "module:name" in this package, imported only when they are used."""

    precisions: Mapping[str, tuple[str, ...]]  # by device, quickest first
    libraries: tuple[str, ...]  # that an installation may lack
    build: str | None  # (recipe, weights, folder)
    reader: str  # (recipe, folder, graph) -> Reader
    gradient_pass: str = ""  # (recipe, folder, tower) -> GradientPass; nothing learns in INT8
    learning_rank: int = 0  # in one tier, the lowest learns; for inference, the rows' own order decides
    is_quick_here: Callable[[], bool] = lambda: True  # if not, `auto` passes it over


ENGINES = {
    "tensorrt": EngineRow(
        precisions={"cuda": ("fp16", "fp32")},
        libraries=("tensorrt", CUDA_RUNTIME),
        build="tensorrt_build:build_engines",
        reader="tensorrt_runtime:TensorRtReader",
        gradient_pass="gradients:TensorRtGradientPass",
    ),
    "openvino": EngineRow(
        precisions={"cpu": ("int8",)} if (sys.platform, platform.machine()) == ("linux", "x86_64") else {},
        libraries=("openvino",),
        build="openvino:compile_graphs",
        reader="openvino:OpenVinoReader",
        is_quick_here=hardware.cpu_has_dot_products,
    ),
    "onnxruntime": EngineRow(
        precisions={"cuda": ("fp16", "fp32"), "cpu": ("int8", "fp32")},
        libraries=("onnxruntime",),
        build="onnx_files:write_graphs",
        reader="onnx_runtime:OnnxRuntimeReader",
        gradient_pass="gradients:OnnxRuntimeGradientPass",
        learning_rank=2,
    ),
    "torch": EngineRow(
        precisions={"cuda": ("fp16", "fp32"), "cpu": ("bf16", "fp32")},
        libraries=(),
        build=None,
        reader="pytorch:open_graph",
        gradient_pass="pytorch:open_graph",
        learning_rank=1,
    ),
}
CHOICES = [
    Choice(engine, precision, device)
    for engine, row in ENGINES.items()
    for device, precisions in row.precisions.items()
    for precision in precisions
]


@dataclass(frozen=True)
class EngineSettings:
    """What the user chose."""

    engine: str = "auto"
    precision: str = "auto"
    device_config: str | None = None

    @cached_property
    def device(self) -> hardware.DeviceConfig:
        return hardware.load_device_config(self.device_config)

    def in_fp32(self) -> "EngineSettings":
        """With `auto` in place of an engine that has only INT8."""
        has_only_int8 = self.engine in ENGINES and not ENGINES[self.engine].gradient_pass
        return replace(self, engine="auto" if has_only_int8 else self.engine, precision="fp32")


def candidates(purpose: Purpose, settings: EngineSettings) -> list[Choice]:
    """Best first. A named precision comes with FP32 behind it, to step down to; a named engine is never replaced."""
    config, engine, precision = settings.device, settings.engine, settings.precision
    has_gpu, is_learning = config.device == "cuda" and hardware.gpu() is not None, purpose == "learning"
    if is_learning:  # INT8 ruins gradients
        engine, precision = settings.in_fp32().engine, precision.replace("int8", "auto")

    def is_allowed(choice: Choice) -> bool:
        row = ENGINES[choice.engine]
        is_named = row.is_quick_here() if engine == "auto" else engine == choice.engine
        if not is_named or (choice.device == "cuda" and not has_gpu) or (is_learning and choice.precision == "int8"):
            return False
        if precision != "auto":
            return precision in row.precisions[choice.device] and choice.precision in (precision, "fp32")
        if choice.precision == "fp32" or config.precision == "fp32":
            return choice.precision == "fp32"
        return {"int8": hardware.cpu_has_int8(), "bf16": hardware.cpu_has_bf16()}.get(choice.precision, True)

    def rank(choice: Choice) -> tuple[int, int]:
        """A GPU's tensor cores in any engine, then its FP32, and then the CPU."""
        tier = 2 if choice.device == "cpu" else int(choice.precision == "fp32")
        return tier, ENGINES[choice.engine].learning_rank if is_learning else 0

    if chosen := sorted(filter(is_allowed, CHOICES), key=rank):
        return chosen
    where = "on this GPU" if has_gpu else "without a GPU"
    raise EdgeFsdilError(
        f"--engine {engine} with --precision {precision} cannot run here, {where}.",
        "Leave both on auto. Only a GPU has tensorrt and fp16, and only a CPU int8. "
        "bf16 is torch's, and openvino has only int8.",
    )


def require_library(choice: Choice) -> None:
    libraries = [load_library(name) for name in ENGINES[choice.engine].libraries]
    needs_provider = (choice.engine, choice.device) == ("onnxruntime", "cuda")
    if needs_provider and CUDA_PROVIDER not in libraries[0].get_available_providers():
        raise EdgeFsdilError("This ONNX Runtime has no CUDA provider.", "onnxruntime-gpu has one.")


def library_release(engine: str) -> str:
    if engine == "torch":
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version("torch")  # known without the seconds that importing it takes
    return str(load_library(engine).__version__)


def build_files(recipe: Recipe, weights: Any, folder: Path) -> None:
    if target := ENGINES[recipe.choice.engine].build:
        _imported(target)(recipe, weights, folder)


def open_engines(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """By graph: a `GradientPass` if the recipe is for learning, and otherwise a `Reader`."""
    row = ENGINES[recipe.choice.engine]
    opener = _imported(row.gradient_pass if recipe.has_gradients else row.reader)
    return {graph: opener(recipe, folder, graph) for graph in recipe.wanted or recipe.graphs}


def _imported(target: str) -> Any:
    with uninterrupted():
        return pkgutil.resolve_name(f"{__package__}.{target}")
