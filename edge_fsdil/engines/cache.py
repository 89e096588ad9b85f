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
from msgspec.structs import replace

from edge_fsdil.core.child import Child, CrashedError, OutOfMemoryError
from edge_fsdil.core.files import locked, writing
from edge_fsdil.core.paths import engines_path
from edge_fsdil.engines import hardware
from edge_fsdil.engines.interface import Recipe, Verdict
from edge_fsdil.engines.table import library_release

_VERDICT_FILE = "verdict.json"
GRAPH_REVISION = 10  # raise it when the graphs or the parity check change
_RETRY_SECONDS = 24 * 3600
_MOST_BYTES = 4 << 30

log = logging.getLogger(__name__)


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
