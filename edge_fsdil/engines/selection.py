"""Which engine runs: the best one that has matched PyTorch on this device, with the reason if it is not the first.

Built engines and their verdicts are cached, under a key of everything that they depend on.
"""

import hashlib
import logging
import os
import shutil
import sys
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from edge_fsdil.core.child import Child, CrashedError, OutOfMemoryError
from edge_fsdil.core.errors import EdgeFsdilError, as_ours
from edge_fsdil.core.files import locked, writing
from edge_fsdil.core.paths import engines_path
from edge_fsdil.engines import hardware
from edge_fsdil.engines.interface import REFERENCE, Purpose, Recipe, Verdict
from edge_fsdil.engines.table import EngineSettings, candidates, library_release, open_engines, require_library
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.weights import weights_path

Engine = TypeVar("Engine")  # a GradientPass for learning, and otherwise a Reader

_VERDICT_FILE = "verdict.json"
GRAPH_REVISION = 10  # raise it when the graphs or the parity check change
_RETRY_SECONDS = 24 * 3600
_MOST_BYTES = 4 << 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Towers(Generic[Engine]):
    recipe: Recipe
    verdict: Verdict
    opened: dict[str, Engine]  # by graph


def select(backbone: Backbone, purpose: Purpose, settings: EngineSettings, wanted: tuple[str, ...] = ()) -> Towers[Any]:
    """The first candidate that passes its check. The ones behind it are never built."""
    if purpose == "inference" and settings.device.device == "cuda" and hardware.board() and hardware.gpu() is None:
        log.warning(
            "This Jetson shows no GPU, so its much slower CPU does the work. The user must be in the groups video and "
            "render, and a container needs --runtime nvidia. Run `edge-fsdil doctor`."
        )
    failures: dict[str, EdgeFsdilError] = {}  # by what is not used
    lacks_weights = False
    for choice in candidates(purpose, settings):
        recipe = Recipe(backbone, choice, purpose, settings.device, wanted)
        unusable = f"{choice.engine} on {choice.device}"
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


def folder_of(recipe: Recipe) -> Path:
    backbone, choice, config = recipe.backbone, recipe.choice, recipe.config
    key = [GRAPH_REVISION, backbone.sha256, backbone.image_size, recipe.graphs, library_release(choice.engine)]
    if choice.device == "cuda":
        gpu, l4t = hardware.gpu(), hardware.l4t_release()
        key += [config.workspace_mb, config.text_chunk_tokens, gpu, l4t, config.image_chunk]
    else:
        key += [hardware.cpu_name(), hardware.cpu_has_dot_products()]
    digest = hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:16]
    return engines_path() / f"{recipe.purpose}-{choice.engine}-{choice.precision}-{choice.device}-{digest}"


def verdict_for(recipe: Recipe, rebuild: bool = False) -> Verdict:
    """From the cache, or from a new build. A failed parity check is remembered, and a GPU's failed build for a day."""
    folder = folder_of(recipe)
    if not rebuild and (verdict := _standing(folder)):
        return verdict
    with locked(engines_path()):
        if not rebuild and (verdict := _standing(folder)):  # another process has just built it
            return verdict
        is_damaged = folder.exists() and not rebuild and _intact(folder) is None
        verb = "The cached one is damaged; rebuilding" if is_damaged else "Building and checking"
        log.info("%s the %s engine, %s. This is done once.", verb, recipe.purpose, recipe.choice)
        return _build(recipe, folder)


def _file_checks(folder: Path) -> dict[str, int]:
    checks = {path.name: 0 for path in folder.iterdir() if path.name != _VERDICT_FILE}
    for name in checks:
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                checks[name] = zlib.crc32(block, checks[name])
    return checks


def _standing(folder: Path) -> Verdict | None:
    with suppress(OSError):
        os.utime(folder)  # marks it as used
    verdict = _intact(folder)
    is_due = verdict and verdict.broke_at is not None and abs(time.time() - verdict.broke_at) > _RETRY_SECONDS
    return None if is_due else verdict


def _intact(folder: Path) -> Verdict | None:
    with suppress(OSError, msgspec.MsgspecError, UnicodeDecodeError):
        verdict = msgspec.json.decode((folder / _VERDICT_FILE).read_bytes(), type=Verdict)
        if _file_checks(folder) == verdict.files:
            return verdict
    return None


def _build(recipe: Recipe, folder: Path) -> Verdict:
    scratch = engines_path() / "building"
    with writing(scratch):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
    try:
        verdict = _built_and_checked(recipe, scratch)
        if verdict.broke_at is not None:
            if recipe.choice.device == "cpu":  # quick to try again, and there may be no other engine
                return verdict
            later = f"{verdict.next_step} It is tried again in a day, or by `edge-fsdil doctor --self-test`."
            verdict = replace(verdict, next_step=later)
        with writing(folder):
            if verdict.failure:
                for unused in list(scratch.iterdir()):
                    unused.unlink()
            verdict = replace(verdict, files=_file_checks(scratch))
            (scratch / _VERDICT_FILE).write_bytes(msgspec.json.encode(verdict))
            shutil.rmtree(folder, ignore_errors=True)
            scratch.rename(folder)
            _evict_all_but(folder)
        return verdict
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _evict_all_but(newest: Path) -> None:
    """The engines that were used longest ago go first. A process that has one open goes on with it."""
    room = _MOST_BYTES
    for verdict in sorted(engines_path().glob(f"*/{_VERDICT_FILE}"), key=lambda path: -path.parent.stat().st_mtime):
        room -= sum(path.stat().st_size for path in verdict.parent.iterdir())
        if room < 0 and verdict.parent != newest:
            shutil.rmtree(verdict.parent, ignore_errors=True)


def _built_and_checked(recipe: Recipe, scratch: Path) -> Verdict:
    """A child process keeps PyTorch's memory, and a GPU builder's crashes, out of this one."""
    if recipe.choice.device == "cpu" and "torch" in sys.modules:
        from edge_fsdil.engines.build import build

        with writing(scratch):
            return build(recipe, scratch)
    child = Child("edge_fsdil.engines.build:build_in_child", (recipe, scratch), "The build", scratch)
    try:
        return child.result(Verdict)
    except (CrashedError, OutOfMemoryError) as error:
        return Verdict.of_error(error)
