"""Which engine runs: the best one that has matched PyTorch on this device, with the reason if it is not the first."""

import logging
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from edge_fsdil.core.errors import EdgeFsdilError, as_ours
from edge_fsdil.engines import hardware
from edge_fsdil.engines.cache import folder_of, verdict_for
from edge_fsdil.engines.interface import REFERENCE, Purpose, Recipe, Verdict
from edge_fsdil.engines.table import candidates, open_engines, require_library
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.weights import weights_path

Engine = TypeVar("Engine")  # a GradientPass for learning, and otherwise a Reader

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


def select(
    backbone: Backbone,
    purpose: Purpose,
    config: hardware.DeviceConfig,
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
        return _opened(recipe, verdict)
    except EdgeFsdilError as error:
        if not verdict.files:
            raise
        log.warning("The cached %s engine does not load: %s", recipe.choice, error.cause)
    return _opened(recipe, passing_verdict(recipe, rebuild=True))


def _opened(recipe: Recipe, verdict: Verdict) -> Towers[Any]:
    try:
        return Towers(recipe, verdict, open_engines(recipe, folder_of(recipe)))
    except EdgeFsdilError:
        raise
    except Exception as error:  # each runtime raises its own kinds
        raise as_ours(error) from error
