"""Which engine runs: the best one that has matched PyTorch on this device, with the reason if it is not the first."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from edge_fsdil.core.backbone import Backbone
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.engines import hardware
from edge_fsdil.engines.cache import Verdict, folder_of, verdict_for
from edge_fsdil.engines.device_config import DeviceConfig
from edge_fsdil.engines.interface import Choice, Engine, Purpose, Recipe
from edge_fsdil.engines.libraries import load_library
from edge_fsdil.engines.onnx_runtime import CUDA_PROVIDER
from edge_fsdil.engines.opening import open_towers

# Best first, for one frame at a time.
CHOICES = tuple(
    Choice(engine, precision, device)
    for engine, device, precisions in [
        ("tensorrt", "cuda", ("fp16", "fp32")),
        ("onnxruntime", "cuda", ("fp16", "fp32")),
        ("torch", "cuda", ("fp16", "fp32")),
        ("onnxruntime", "cpu", ("int8", "fp32")),
        ("torch", "cpu", ("bf16", "fp32")),
    ]
    for precision in precisions
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Towers:
    recipe: Recipe
    verdict: Verdict
    image: Engine
    text: Engine | None


def candidates(purpose: Purpose, config: DeviceConfig, engine: str = "auto", precision: str = "auto") -> list[Choice]:
    """A named precision comes with FP32 behind it, to step down to; a named engine is never replaced."""
    has_gpu = config.device == "cuda" and hardware.gpu() is not None
    if (purpose, precision) == ("learning", "int8"):
        precision = "auto"
    possible = [
        choice
        for choice in CHOICES
        if engine in ("auto", choice.engine)
        and (has_gpu or choice.device == "cpu")
        and not (purpose == "learning" and choice.precision == "int8")  # it ruins gradients
    ]
    if precision == "auto":
        chosen = [choice for choice in possible if _suits(choice, config)]
    else:
        able = {(choice.engine, choice.device) for choice in possible if choice.precision == precision}
        chosen = [
            choice
            for choice in possible
            if (choice.engine, choice.device) in able and choice.precision in (precision, "fp32")
        ]
    if not chosen:
        raise EdgeFsdilError(
            f"--engine {engine} with --precision {precision} cannot run "
            f"{'on this GPU' if has_gpu else 'without a GPU'}.",
            "Leave both on auto: tensorrt and fp16 need a GPU, int8 is onnxruntime's, and bf16 is torch's.",
        )
    return chosen


def _suits(choice: Choice, config: DeviceConfig) -> bool:
    if choice.precision == "fp32" or config.precision == "fp32":
        return choice.precision == "fp32"
    return {"int8": hardware.cpu_has_int8(), "bf16": hardware.cpu_has_bf16()}.get(choice.precision, True)


def select(
    backbone: Backbone, purpose: Purpose, config: DeviceConfig, engine: str = "auto", precision: str = "auto"
) -> Towers:
    """For learning without TensorRT, the fastest of the engines that pass on the best device."""
    failures: list[EdgeFsdilError] = []
    recipes = [Recipe(backbone, choice, purpose, config) for choice in candidates(purpose, config, engine, precision)]
    for _, tier in groupby(recipes, lambda recipe: (recipe.choice.engine == "tensorrt", recipe.choice.device)):
        passed: Iterator[tuple[Recipe, Verdict]] = _best_of_each_engine(list(tier), failures)
        if purpose == "learning":
            passed = iter(sorted(passed, key=lambda entry: entry[1].milliseconds))
        for recipe, verdict in passed:
            try:
                towers = open_checked(recipe, verdict)
            except EdgeFsdilError as error:
                failures.append(_rejection(recipe, error))
                continue
            for failure in failures:
                log.warning("%s", failure)
            return towers
    causes = dict.fromkeys(failure.cause for failure in failures)
    raise EdgeFsdilError(f"No engine can run {backbone}. {' '.join(causes)}", failures[-1].next_step)


def _best_of_each_engine(recipes: list[Recipe], failures: list[EdgeFsdilError]) -> Iterator[tuple[Recipe, Verdict]]:
    for _, precisions in groupby(recipes, lambda recipe: recipe.choice.engine):
        for recipe in precisions:
            try:
                require_library(recipe.choice)
            except EdgeFsdilError as error:
                failures.append(EdgeFsdilError(f"Not using {recipe.choice.engine}: {error.cause}", error.next_step))
                break
            try:
                verdict = passing_verdict(recipe)
            except EdgeFsdilError as error:
                failures.append(_rejection(recipe, error))
            else:
                yield recipe, verdict
                break


def _rejection(recipe: Recipe, error: EdgeFsdilError) -> EdgeFsdilError:
    return EdgeFsdilError(f"Not using {recipe.choice}: {error.cause}", error.next_step)


def require_library(choice: Choice) -> None:
    if choice.engine == "tensorrt":
        load_library("tensorrt")
        load_library("cuda.bindings.runtime")
    elif choice.engine == "onnxruntime":
        providers = load_library("onnxruntime").get_available_providers()
        if choice.device == "cuda" and CUDA_PROVIDER not in providers:
            raise EdgeFsdilError("This ONNX Runtime has no CUDA provider.", "onnxruntime-gpu has one.")


def passing_verdict(recipe: Recipe, rebuild: bool = False) -> Verdict:
    verdict = verdict_for(recipe, rebuild)
    if verdict.failure:
        raise EdgeFsdilError(f"{verdict.failure}.", "`edge-fsdil doctor --self-test` checks it again.")
    return verdict


def open_checked(recipe: Recipe, verdict: Verdict) -> Towers:
    """An engine that no longer loads, as after a driver upgrade, is rebuilt once."""
    try:
        engines = _open(recipe)
    except EdgeFsdilError as error:
        log.warning("The cached %s engine does not load: %s", recipe.choice, error.cause)
        verdict = passing_verdict(recipe, rebuild=True)
        engines = _open(recipe)
    return Towers(recipe, verdict, engines["image"], engines.get("text"))


def _open(recipe: Recipe) -> dict[str, Engine]:
    try:
        return open_towers(recipe, folder_of(recipe))
    except EdgeFsdilError:
        raise
    except Exception as error:  # each runtime raises its own kinds
        raise EdgeFsdilError(f"{summarize(error)}.", "Run `edge-fsdil doctor`.") from error
