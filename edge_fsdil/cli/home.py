"""init, status, history and rollback."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from edge_fsdil import Classifier, Status
from edge_fsdil.cli import options
from edge_fsdil.cli.output import emit, note, report, say, table
from edge_fsdil.core.backbone import DEFAULT_BACKBONE, SMALL_BACKBONE
from edge_fsdil.core.names import quoted
from edge_fsdil.sources.address import CameraAddress
from edge_fsdil.sources.folders import class_folders, read_class_list
from edge_fsdil.store.config import update_config


def init(
    classes: options.Classes = None,
    classes_file: options.ClassesFile = None,
    folder: options.From = None,
    backbone: options.Backbone = None,
    image_size: options.ImageSize = None,
    camera: options.Camera = None,
    home: options.Home = None,
    as_json: options.Json = False,
    engine: options.Engine = None,
    precision: options.Precision = None,
    device_config: options.DeviceConfig = None,
) -> None:
    """Start a classifier. With CLIP it already classifies by the names."""
    options.at_most_one(classes=classes, classes_file=classes_file, from_=folder)
    names = class_names(classes, classes_file, folder)
    if names is None:
        raise typer.BadParameter("Name the classes with --classes, --classes-file or --from.")
    address = None if camera is None else CameraAddress.parse(camera)
    classifier = create(home, names, backbone, image_size, **options.engine_flags(engine, precision, device_config))
    if address:
        update_config(classifier.home, "camera", address.target)
    show_status(classifier.status(), as_json)


def class_names(classes: str | None, classes_file: Path | None, folder: Path | None) -> list[str] | None:
    if classes is not None:
        return options.words(classes)
    return read_class_list(classes_file) if classes_file else list(class_folders(folder)) if folder else None


def create(
    home: Path | None, names: list[str], backbone: str | None, image_size: int | None, **flags: Any
) -> Classifier:
    if backbone is None and sys.stderr.isatty():
        note(f"The backbone will be {DEFAULT_BACKBONE}. It cannot be changed later without new pictures.")
        if codes := [name for name in names if re.search(r"\d", name) or not re.search(r"[A-Za-z]{3}", name)]:
            note(f"Names like {quoted(codes, 2)} mean little to CLIP: consider --backbone {SMALL_BACKBONE}.")
    return Classifier.create(home, names, backbone or DEFAULT_BACKBONE, image_size, **flags)


def status(home: options.Home = None, as_json: options.Json = False) -> None:
    """Show the active version."""
    show_status(Classifier(home).status(), as_json)


def show_status(found: Status, as_json: bool) -> None:
    if as_json:
        emit(found)
        return
    damage = "" if found.damaged_version is None else f" (version {found.damaged_version} is damaged)"
    say(f"Version   {found.version}{damage}")
    say(f"Classes   {', '.join(found.classes)}")
    say(f"Domains   {', '.join(found.domains) or 'none yet'}")
    say(f"Backbone  {found.backbone} at {found.image_size} px")
    say(f"Method    {found.method or 'none yet'}")
    say(f"Camera    {found.camera or 'not set'}")
    say(f"Region    {','.join(f'{part:g}' for part in found.roi) if found.roi else 'the whole frame'}")
    say(f"Home      {found.home}")


def history(home: options.Home = None, as_json: options.Json = False) -> None:
    """List the versions that are kept."""
    classifier = Classifier(home)
    versions = classifier.history()
    if as_json:
        emit({"version": classifier.status().version, "versions": versions})
        return
    table(
        ["", "Version", "From", "Made", "By", "Domain", "Method", "Images", "Before", "After", "Notes"],
        (
            [
                *("*" * info.active, info.version, info.parent, info.created, info.action, info.domain, info.method),
                *(
                    info.images or None,
                    info.before,
                    info.after,
                    "damaged" if info.damaged else " ".join(info.objections),
                ),
            ]
            for info in versions
        ),
    )


def rollback(
    version: Annotated[int | None, typer.Argument(help="Default: the one that the active version came from.")] = None,
    home: options.Home = None,
    as_json: options.Json = False,
) -> None:
    """Go back, or forward, to another version. A running process follows at once."""
    found = Classifier(home).rollback(version)
    report(found, as_json, f"Version {found.version} is active. Domains: {', '.join(found.domains) or 'none'}.")
