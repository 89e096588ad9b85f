"""Built engines and their verdicts, kept under a key of everything that they depend on."""

import hashlib
import logging
import os
import shutil
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from edge_fsdil.core.child import Child, CrashedError, OutOfMemoryError
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import locked, writing
from edge_fsdil.core.paths import engines_path
from edge_fsdil.engines import hardware
from edge_fsdil.engines.interface import Recipe
from edge_fsdil.engines.table import ENGINES

VERDICT_FILE = "verdict.json"
GRAPH_REVISION = 10  # raise it when the graphs or the parity check change
_RETRY_SECONDS = 24 * 3600
_MOST_BYTES = 4 << 30

log = logging.getLogger(__name__)


class Verdict(msgspec.Struct, frozen=True):
    failure: str | None
    cosines: dict[str, float] = {}  # the worst beside PyTorch, by what was compared
    files: dict[str, int] = {}  # CRC-32 by name
    next_step: str = "`edge-fsdil doctor --self-test` checks it again."
    broke_at: float | None = None  # when the build or the check ended in an error, which may pass

    @classmethod
    def of_error(cls, error: EdgeFsdilError) -> "Verdict":
        return cls(error.cause, next_step=error.next_step, broke_at=time.time())

    @property
    def embedding_cosine(self) -> float | None:
        return self.cosines.get("embeddings")


def folder_of(recipe: Recipe) -> Path:
    backbone, choice = recipe.backbone, recipe.choice
    key = [
        GRAPH_REVISION,
        backbone.sha256,
        backbone.image_size,
        recipe.graphs,
        *ENGINES[choice.engine].cache_key(recipe),
    ]
    if choice.device == "cuda":
        key += [hardware.gpu(), hardware.l4t_release(), recipe.config.image_chunk]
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


def file_checks(folder: Path) -> dict[str, int]:
    checks = {}
    for path in folder.iterdir():
        if path.name != VERDICT_FILE:
            with path.open("rb") as file:
                checks[path.name] = 0
                while block := file.read(1 << 20):
                    checks[path.name] = zlib.crc32(block, checks[path.name])
    return checks


def _standing(folder: Path) -> Verdict | None:
    with suppress(OSError):
        os.utime(folder)  # marks it as used
    verdict = _intact(folder)
    is_due = verdict and verdict.broke_at is not None and abs(time.time() - verdict.broke_at) > _RETRY_SECONDS
    return None if is_due else verdict


def _intact(folder: Path) -> Verdict | None:
    with suppress(OSError, msgspec.MsgspecError, UnicodeDecodeError):
        verdict = msgspec.json.decode((folder / VERDICT_FILE).read_bytes(), type=Verdict)
        if file_checks(folder) == verdict.files:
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
            verdict = msgspec.structs.replace(verdict, next_step=later)
        with writing(folder):
            for unused in set(scratch.iterdir()) - {scratch / name for name in verdict.files}:
                unused.unlink()
            (scratch / VERDICT_FILE).write_bytes(msgspec.json.encode(verdict))
            shutil.rmtree(folder, ignore_errors=True)
            scratch.rename(folder)
            _evict_all_but(folder)
        return verdict
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _evict_all_but(newest: Path) -> None:
    """The engines that were used longest ago go first. A process that has one open goes on with it."""
    room = _MOST_BYTES
    for verdict in sorted(engines_path().glob(f"*/{VERDICT_FILE}"), key=lambda path: -path.parent.stat().st_mtime):
        room -= sum(path.stat().st_size for path in verdict.parent.iterdir())
        if room < 0 and verdict.parent != newest:
            shutil.rmtree(verdict.parent, ignore_errors=True)


def _built_and_checked(recipe: Recipe, scratch: Path) -> Verdict:
    """A child process keeps PyTorch's memory, and a GPU builder's crashes, out of this one."""
    if recipe.choice.device == "cpu" and "torch" in sys.modules:
        from edge_fsdil.engines.build import verdict_of_build

        with writing(scratch):
            return verdict_of_build(recipe, scratch)
    child = Child("edge_fsdil.engines.build:build_in_child", (recipe, scratch), "The build", scratch)
    try:
        return child.result(Verdict)
    except (CrashedError, OutOfMemoryError) as error:
        return Verdict.of_error(error)
