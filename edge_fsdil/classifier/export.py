"""A version as a folder that runs without this package. export/README.md is that folder's contract."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from edge_fsdil import pictures
from edge_fsdil.answering import Demands
from edge_fsdil.classifier.transfer import without_lone_shots
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import make_private_folder, replacing, write_atomically, writing
from edge_fsdil.core.paths import shipped
from edge_fsdil.engines.encoder import Runtime, runtime_of
from edge_fsdil.engines.interface import Choice, Recipe
from edge_fsdil.engines.selection import folder_of, passing_verdict, select
from edge_fsdil.engines.table import EngineSettings
from edge_fsdil.head.head import REASONS
from edge_fsdil.model.inputs import prompt_inputs
from edge_fsdil.model.readout import PROMPTED, blocks_of, patch_channels, spans_of
from edge_fsdil.pictures.region import Quad, within
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.framing import Framing

_DESCRIPTION = "model.json"
_BUILT_FILES = [f"{tower}.{kind}" for tower in ("image", "text") for kind in ("onnx", "weights", "engine")]


@dataclass(frozen=True)
class Exported(Runtime):
    left_out: list[str]  # in words


def export_model(
    own: Version,
    out: Path,
    format: str,
    settings: EngineSettings,
    framing: Framing,
    demands: Demands,
    with_corrections: bool,
    with_text: bool,
) -> Exported:
    if format not in ("onnx", "tensorrt"):
        raise EdgeFsdilError(f"Unknown format {format!r}.", "Choose onnx or tensorrt.")
    if own.head.linear.is_empty:
        raise EdgeFsdilError("This classifier has learned nothing yet.", "Run `edge-fsdil learn` first.")
    if with_text and not own.backbone.has_text:
        raise EdgeFsdilError(f"{own.backbone.name} has no text tower.", "Leave --with-text out.")
    with writing(out):
        if out.exists() and any(out.iterdir()) and not (out / _DESCRIPTION).exists():
            raise EdgeFsdilError(f"{out} holds other files.", "Name a new or empty folder, or an earlier export.")
    version = own if with_corrections else without_lone_shots(own)
    recipe = _recipe(version, format, settings, (version.graph, "text") if with_text else (version.graph,))
    verdict, tensors, size = passing_verdict(recipe), _tensors(version), version.backbone.image_size
    left_out = _left_out(own, version, with_text, framing)

    sources = {name.replace(version.graph, "image"): folder_of(recipe) / name for name in verdict.files}
    sources |= {path.name: path for path in shipped("export").iterdir() if path.is_file()}
    sources["squares.py"] = Path(pictures.__file__).with_name("squares.py")
    make_private_folder(out)
    for name, source in sources.items():
        with replacing(out / name) as partial:
            shutil.copyfile(source, partial)
    with replacing(out / "model.npz") as partial, partial.open("wb") as file:
        np.savez(file, **tensors)
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items() if name != "keys"}
    for name in shapes.keys() & {"prompts", "gates"}:  # a pool is mixed into one before it goes in
        shapes[name][0] = 1
    area = within(framing.region, version.found_region)
    corners = area if isinstance(area, Quad) else None
    description = {
        "format": 4,
        "version": version.number,
        "classes": version.class_names,
        "domains": version.domains if version.lessons else [],
        "reasons": REASONS,
        "backbone": version.backbone.name,
        "image_size": size,
        "rotation": framing.rotation,
        "roi": None if corners else area,
        "corners": corners,
        "precision": recipe.choice.precision,
        "inputs": {"image": [1, size, size, 3], "thresholds": [1, 1]} | shapes,
        "unknown_threshold": demands.unknown_threshold,
        "least_confidence": demands.least_confidences(version.class_names),
        "left_out": left_out,
    }
    write_atomically(out / _DESCRIPTION, json.dumps(description, indent=2).encode())
    with writing(out):
        for name in {*_BUILT_FILES} - sources.keys():  # of an earlier export
            (out / name).unlink(missing_ok=True)
    return Exported(**vars(runtime_of(recipe, verdict)), left_out=left_out)


def _recipe(version: Version, format: str, settings: EngineSettings, graphs: tuple[str, ...]) -> Recipe:
    if format == "tensorrt":
        return select(version.backbone, "export", replace(settings, engine="tensorrt"), graphs).recipe
    precision = "fp32" if settings.precision in ("auto", "bf16") else settings.precision  # its machine is unknown
    return Recipe(version.backbone, Choice("onnxruntime", precision, "cpu"), "export", settings.device, graphs)


def _tensors(version: Version) -> dict[str, Any]:
    architecture, keys = version.backbone.architecture, version.prompts.keys
    spans = spans_of(blocks_of(architecture, version.graph))
    tensors = version.head.inputs(spans, patch_channels(architecture.image.width))
    if version.graph == PROMPTED:
        tensors = tensors | prompt_inputs(
            version.prompts.tokens, architecture.image.layers, 1 if keys is None else len(keys)
        )
    return tensors if keys is None else tensors | {"keys": keys}


def _left_out(own: Version, exported: Version, with_text: bool, framing: Framing) -> list[str]:
    count = len(own.corrections) - len(exported.corrections)
    are_missing = {
        f"{count} correction{'s' * (count > 1)}": count > 0,
        "the means of one or two shots": own.lessons != exported.lessons,
        "the text tower": own.backbone.has_text and not with_text,
        "following the camera": framing.scene and framing.scene.is_known(),
    }
    return [words for words, is_missing in are_missing.items() if is_missing]
