"""Getting a backbone by name, and its weights by hash."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import safetensors.torch

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.core.errors import EdgeFsdilError, summarize, uninterrupted
from edge_fsdil.core.files import locked
from edge_fsdil.core.limits import MAX_IMAGE_SIZE
from edge_fsdil.core.paths import downloads_path, expanded
from edge_fsdil.core.process import PROXY_VARIABLES
from edge_fsdil.model.backbone import DEFAULT_BACKBONE, DEFAULT_SIZE, SMALL_BACKBONE, Architecture, Backbone
from edge_fsdil.model.tower import Weights
from edge_fsdil.model.weights import find_backbone, has_weights, store_backbone, weights_path

_LOCAL = "local-dir:"
_LOAD_THEM = "A file made by `edge-fsdil save --with-backbone` on another device brings the weights: `load` it."

log = logging.getLogger(__name__)


def obtain_backbone(name: str, image_size: int | None = None) -> Backbone:
    """Download or read the backbone, unless this device has it already."""
    name = _absolute(name)
    is_local = name.startswith((_LOCAL, os.sep))  # a folder's contents can change under its name
    backbone = (None if is_local else find_backbone(name)) or _fetch(name)
    usual = DEFAULT_SIZE if name == DEFAULT_BACKBONE else backbone.image_size
    size = usual if image_size is None else image_size
    patch = backbone.architecture.image.patch_size
    if size % patch or not patch <= size <= MAX_IMAGE_SIZE:
        nearest = min(max(round(size / patch), 1), MAX_IMAGE_SIZE // patch) * patch
        raise EdgeFsdilError(
            f"{name} takes image sizes that are a multiple of {patch}, up to {MAX_IMAGE_SIZE}; {size} is not.",
            f"Try --image-size {nearest}.",
        )
    return msgspec.structs.replace(backbone, image_size=size)


def load_weights(backbone: Backbone) -> Weights:
    """The pinned weights, fetched again if this device lacks them."""
    if not has_weights(backbone):
        log.warning("The weights of %s are missing or damaged on this device; fetching them again.", backbone.name)
        try:
            _fetch(backbone.name)
        except EdgeFsdilError as error:
            raise EdgeFsdilError(error.cause, f"Check the network. {_LOAD_THEM}") from error
    if not has_weights(backbone):
        raise EdgeFsdilError(f"{backbone.name} no longer has the weights that this classifier learned on.", _LOAD_THEM)
    return safetensors.torch.load_file(weights_path(backbone.sha256))  # mapped, so all towers share one copy


def _absolute(name: str) -> str:
    folder = expanded(name.removeprefix(_LOCAL))
    if not name.startswith((_LOCAL, ".", "~", os.sep)) and not (folder / "config.json").is_file():
        return name
    if not folder.is_dir():
        raise EdgeFsdilError(f"The backbone's folder {folder} does not exist.", "Check the path given to --backbone.")
    return (_LOCAL if (folder / "open_clip_config.json").is_file() else "") + str(folder.resolve())


def _fetch(name: str) -> Backbone:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log.info("Getting the backbone %s.", name)
    with locked(downloads_path()):
        backbone = store_backbone(name, *_read_or_explain(name))
        for repository in filter(Path.is_dir, downloads_path().iterdir()):  # ours is the one copy that is needed
            shutil.rmtree(repository, ignore_errors=True)
    return backbone


def _read_or_explain(name: str) -> tuple[Architecture, Arrays]:
    try:
        return _read_checkpoint(name)
    except EdgeFsdilError:
        raise
    except Exception as error:  # hubs, proxies and checkpoint readers each raise their own kinds
        proxies = [key for key in os.environ if key.lower() in PROXY_VARIABLES and os.environ[key]]
        raise EdgeFsdilError(
            f"The backbone {name} cannot be downloaded or read: {summarize(error)}.",
            f"Check the name and the {'proxy in ' + ' and '.join(proxies) if proxies else 'network'}, "
            f"or choose another with --backbone: {SMALL_BACKBONE}, or a local folder.",
        ) from error


def _read_checkpoint(name: str) -> tuple[Architecture, Arrays]:
    with uninterrupted():
        from edge_fsdil.model import checkpoints

    with _quiet_libraries():  # only now, since importing the hub's client sets its logger's level
        if name in checkpoints.OPENAI_PATCH_SIZES:
            return checkpoints.read_openai_clip(name)
        if name.startswith((os.sep, "facebook/", "google/")):
            return checkpoints.read_transformer(name)
        with uninterrupted():
            from edge_fsdil.model.from_open_clip import is_open_clip_name, read_open_clip

        return read_open_clip(name) if is_open_clip_name(name) else checkpoints.read_transformer(name)


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Their logs repeat a failure that we report, or announce random weights that we never use."""
    with ExitStack() as restoring:
        for logger in map(logging.getLogger, (None, "huggingface_hub")):
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
