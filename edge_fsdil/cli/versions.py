"""The commands that list, choose and move a classifier's versions."""

from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from edge_fsdil import Classifier
from edge_fsdil.classifier.classifier import taken_away
from edge_fsdil.cli.options import Engines, View, Which
from edge_fsdil.cli.output import emit, report, say, table


class ExportFormat(str, Enum):
    onnx = "onnx"
    tensorrt = "tensorrt"


def history(
    which: Which,
    pin: Annotated[int | None, Option("--pin", metavar="VERSION", help="Keep this version for good.")] = None,
    unpin: Annotated[int | None, Option("--unpin", metavar="VERSION", help="Let it be deleted in time.")] = None,
) -> None:
    """List the versions that are kept."""
    classifier = which.open()
    for number, pinned in ((unpin, False), (pin, True)):
        if number is not None:
            classifier.pin(number, pinned)
    versions = classifier.history()
    if which.as_json:
        emit({"version": classifier.status().version, "versions": versions, "corrections": classifier.corrections()})
        return
    rows = (
        [
            *("*" * info.active, info.version, info.parent, info.created),
            f"correct to {info.label!r}" if info.label else " from ".join(filter(None, (info.action, info.sender))),
            *(info.domain, info.method, info.images or None, info.before, info.after),
            " ".join(["damaged"] * info.damaged + ["pinned"] * info.pinned + list(info.objections)),
        ]
        for info in versions
    )
    table(["", "Version", "From", "Made", "By", "Domain", "Method", "Images", "Before", "After", "Notes"], rows)
    if older := [each for each in classifier.corrections() if each.version not in {info.version for info in versions}]:
        say("\nThe active version also holds these corrections, which `rollback --only VERSION` drops:")
        table(["Version", "Label", "Domain"], ([each.version, each.label, each.domain] for each in older))


def rollback(
    which: Which,
    version: Annotated[int | None, Argument(help="Default: the one that the active version came from.")] = None,
    only: Annotated[
        int | None, Option("--only", metavar="VERSION", help="Drop that version's correction, and keep all since.")
    ] = None,
) -> None:
    """Go back, or forward, to another version. A running process follows at once."""
    if version is not None and only is not None:
        raise BadParameter("Name the version once: alone to go back to it, or after --only to drop its correction.")
    before = (classifier := which.open()).store.version()
    found = classifier.rollback(version) if only is None else classifier.drop_correction(only)
    words = f"Version {found.version} is active. Domains: {', '.join(found.domains) or 'none'}."
    if lost := taken_away(before, classifier.store.version()):
        words += (
            f" That takes away {', '.join(lost)}. `edge-fsdil rollback {before.number}` brings all of it back,"
            f" and `edge-fsdil history --pin {before.number}` keeps that version from being deleted in time."
        )
    report(asdict(found) | {"left": before.number, "taken_away": lost}, which.as_json, words)


def save(
    which: Which,
    file: Annotated[Path, Argument(help="The file to write, readable by its owner alone.")],
    with_backbone: Annotated[
        bool, Option("--with-backbone", help="Include the weights, for a device without a network.")
    ] = False,
) -> None:
    """Write the active version as one file. The settings in config.toml or site.toml are not in it."""
    classifier = which.open()
    classifier.save(file, with_backbone)
    number = classifier.status().version
    report(
        {"version": number, "file": str(file), "bytes": file.stat().st_size},
        which.as_json,
        f"Saved version {number} as {file}. It leaves out the settings, such as the camera and the broker: "
        f"keep a copy of {classifier.site.setup().file.name} too.",
    )


def load(which: Which, file: Annotated[Path, Argument(help="A file from `save`.")]) -> None:
    """Add a saved version to a classifier, which may be new, and activate it."""
    site, name = which.find()
    found = Classifier.load(site, file, classifier=name).status()
    report(found, which.as_json, f"Loaded {file} as version {found.version}, which is active.")


def export(
    which: Which,
    engines: Engines,
    out: Annotated[Path, Option("--out", help="The folder to write.")],
    format: Annotated[
        ExportFormat, Option(help="A TensorRT engine runs only on this kind of device.")
    ] = ExportFormat.onnx,
    view: View = None,
    with_corrections: Annotated[
        bool,
        Option("--with-corrections", help="Include corrections and lone shots, each of which tells of one picture."),
    ] = False,
    with_text: Annotated[
        bool, Option("--with-text", help="Include CLIP's text tower, which classifying does not need.")
    ] = False,
) -> None:
    """Write a model that runs without this package, and turns and cuts pictures as the view does."""
    classifier = which.open(view, **engines.flags)
    checked = classifier.export(out, format.value, with_corrections=with_corrections, with_text=with_text)
    number, left_out = classifier.status().version, f"It leaves out {' and '.join(checked.left_out) or 'nothing'}."
    result = {"version": number, "out": str(out), "format": format.value} | asdict(checked)
    report(result, which.as_json, f"Exported version {number} to {out}, checked as {checked}. {left_out}")
