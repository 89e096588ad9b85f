"""Which engine runs: the best one that has matched PyTorch on this device, with the reason if it is not the first."""

import logging
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.engines import hardware
from edge_fsdil.engines.cache import Verdict, folder_of, verdict_for
from edge_fsdil.engines.device_config import DeviceConfig
from edge_fsdil.engines.interface import REFERENCE, Choice, Purpose, Recipe
from edge_fsdil.engines.table import CHOICES, ENGINES, beyond_int8, open_engines, tier
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.weights import weights_path

Engine = TypeVar("Engine")  # a Learner for learning, and otherwise a Reader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Towers(Generic[Engine]):
    recipe: Recipe
    verdict: Verdict
    opened: dict[str, Engine]  # by graph

    @property
    def image(self) -> Engine:
        return self.opened["image"]

    @property
    def text(self) -> Engine | None:
        return self.opened.get("text")


def candidates(purpose: Purpose, config: DeviceConfig, engine: str = "auto", precision: str = "auto") -> list[Choice]:
    """A named precision comes with FP32 behind it, to step down to; a named engine is never replaced."""
    has_gpu = config.device == "cuda" and hardware.gpu() is not None
    if purpose == "learning":  # INT8 ruins gradients
        engine, precision = beyond_int8(engine), precision.replace("int8", "auto")
    possible = [
        choice
        for choice in CHOICES
        if (ENGINES[choice.engine].is_quick_here() if engine == "auto" else engine == choice.engine)
        and (has_gpu or choice.device == "cpu")
        and not (purpose == "learning" and choice.precision == "int8")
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
            f"--engine {engine} with --precision {precision} cannot run here, "
            f"{'on this GPU' if has_gpu else 'without a GPU'}.",
            "Leave both on auto. Only a GPU has tensorrt and fp16, and only a CPU int8. "
            "bf16 is torch's, and openvino has only int8.",
        )
    if purpose == "learning":
        chosen.sort(key=lambda choice: (tier(choice), ENGINES[choice.engine].learning_rank))
    return chosen


def _suits(choice: Choice, config: DeviceConfig) -> bool:
    if choice.precision == "fp32" or config.precision == "fp32":
        return choice.precision == "fp32"
    return {"int8": hardware.cpu_has_int8(), "bf16": hardware.cpu_has_bf16()}.get(choice.precision, True)


def select(
    backbone: Backbone,
    purpose: Purpose,
    config: DeviceConfig,
    engine: str = "auto",
    precision: str = "auto",
    wanted: tuple[str, ...] = (),
) -> Towers[Any]:
    """The first candidate that passes its check. The ones behind it are never built."""
    if purpose == "inference" and config.device == "cuda" and hardware.board() and hardware.gpu() is None:
        log.warning(
            "This Jetson shows no GPU, so its much slower CPU does the work. The user must be in the groups video and "
            "render, and a container needs --runtime nvidia. Run `edge-fsdil doctor`."
        )
    failures: dict[str, EdgeFsdilError] = {}  # by what is not used
    lacks_weights = False
    for choice in candidates(purpose, config, engine, precision):
        recipe, unusable = Recipe(backbone, choice, purpose, config, wanted), f"{choice.engine} on {choice.device}"
        if unusable in failures:
            continue
        try:
            require_library(choice)
            if lacks_weights and not folder_of(recipe).exists():  # every build would fail alike
                continue
            unusable = str(choice)
            towers = open_checked(recipe, passing_verdict(recipe))
        except EdgeFsdilError as error:
            failures[unusable] = EdgeFsdilError(f"Not using {unusable}: {error.cause}", error.next_step)
            lacks_weights = unusable == str(choice) and not weights_path(backbone.sha256).exists()
            continue
        for failure in failures.values():
            log.warning("%s", failure)
        return towers
    causes = " ".join(failure.cause for failure in failures.values())
    raise EdgeFsdilError(f"No engine can run {backbone}. {causes}", [*failures.values()][-1].next_step)


def require_library(choice: Choice) -> None:
    ENGINES[choice.engine].require(choice)


def passing_verdict(recipe: Recipe, rebuild: bool = False) -> Verdict:
    if recipe.has_gradients and recipe.choice == REFERENCE:  # it would be compared with itself
        return Verdict(None)
    verdict = verdict_for(recipe, rebuild)
    if verdict.failure:
        raise EdgeFsdilError(verdict.failure, verdict.next_step)
    return verdict


def open_checked(recipe: Recipe, verdict: Verdict) -> Towers[Any]:
    """An engine whose files no longer load, as after a driver upgrade, is rebuilt once."""
    try:
        engines = _open(recipe)
    except EdgeFsdilError as error:
        if not verdict.files:
            raise
        log.warning("The cached %s engine does not load: %s", recipe.choice, error.cause)
        verdict = passing_verdict(recipe, rebuild=True)
        engines = _open(recipe)
    return Towers(recipe, verdict, engines)


def _open(recipe: Recipe) -> dict[str, Any]:
    try:
        return open_engines(recipe, folder_of(recipe))
    except EdgeFsdilError:
        raise
    except Exception as error:  # each runtime raises its own kinds
        raise EdgeFsdilError(f"{summarize(error)}.", "Run `edge-fsdil doctor`.") from error
