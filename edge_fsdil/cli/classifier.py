"""The commands that show a site or a classifier, and change its region or its classes."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from edge_fsdil import EdgeFsdilError, Site, SiteStatus, Status
from edge_fsdil.cli.options import ClassName, View, Which
from edge_fsdil.cli.terminal import emit, note, say, table
from edge_fsdil.core.names import quoted
from edge_fsdil.pictures.region import parse_area
from edge_fsdil.site.config import DEFAULT_NAME

_Box = Annotated[str, Argument(metavar="X,Y,W,H", help="Fractions of the frame, from its top left corner.")]
_Share = Annotated[float, Argument(min=0, max=1, help="From 0, which is none, to 1.")]


def status(which: Which) -> None:
    """Show a site's cameras, views and classifiers, or one classifier's active version."""
    _, name = which.find()
    if name:
        found = which.open().status()
        which.report(found, *status_lines(found))
        return
    site = Site(which.folder)
    overview = site.status()
    if list(overview.views) == [DEFAULT_NAME]:  # its classifier's status tells all that there is
        found = site.classifier(view=DEFAULT_NAME).status()
        which.report(asdict(found) | asdict(overview), *status_lines(found))
    elif overview.cameras:
        emit(overview) if which.as_json else _show_site(overview)
    else:
        raise EdgeFsdilError(
            f"The site.toml in {overview.site} names no camera.",
            "Add one on the page of `edge-fsdil serve`, or restore the file if it had some.",
        )


def _show_site(site: SiteStatus) -> None:
    cameras = ([camera.name, camera.source, camera.fps, len(camera.views)] for camera in site.cameras.values())
    table(["Camera", "Source", "Looks per second", "Views"], cameras)
    say()
    views = ([own.name, own.camera, own.classifier, own.region or "the whole frame"] for own in site.views.values())
    table(["View", "Camera", "Classifier", "Region"], views)
    for classifier in site.classifiers.values():
        say("", f"Classifier {classifier.name}")
        if classifier.status:
            say(*status_lines(classifier.status, with_view=False))
        else:
            say(classifier.problem or "Its home is empty. `edge-fsdil learn` starts it.")


def status_lines(found: Status, with_view: bool = True) -> Iterator[str]:
    damage = "" if found.damaged_version is None else f" (version {found.damaged_version} is damaged)"
    yield f"Version   {found.version}{damage}"
    yield f"Classes   {', '.join(found.classes)}"
    if found.domains and found.untaught:
        yield f"Untaught  {', '.join(found.untaught)}"
    yield f"Domains   {', '.join(found.domains) or 'none yet'}"
    yield f"Backbone  {found.backbone} at {found.image_size} px"
    yield f"Method    {found.method or 'none yet'}"
    if found.stepped_down:
        yield f"Precision FP32. {found.stepped_down}"
    if with_view:
        yield f"Camera    {found.camera or 'not set'}"
        yield f"Region    {parse_area(found.roi) if found.roi else 'the whole frame'}"
    if found.found_region:
        yield f"Reads     the part {parse_area(found.found_region)} of the region, which a lesson found"
    yield f"Home      {found.home}"
    if found.stale_domains:
        yield f"The region has changed, so teach {quoted(found.stale_domains)} again."
    if found.old_readout:
        yield "It began in format 1, so it reads what is in a picture but not where."
        yield "To gain that, teach its first domain again with `edge-fsdil learn --afresh`, and then the others."


def set_region(which: Which, region: _Box, view: View = None) -> None:
    """Watch only this part of the frame."""
    _warn_of_stale_domains(which.open(view).set_region(region))
    show_region(which, view)


def show_region(which: Which, view: View = None) -> None:
    """Show the region."""
    classifier = which.open(view)
    region = classifier.require_view().region
    words = str(region or "The whole frame.")
    if part := classifier.store.version().found_region:
        which.report({"roi": region, "found_region": part}, f"{words} Of that, it reads the part {part}.")
    else:
        which.report({"roi": region}, words)


def clear_region(which: Which, view: View = None) -> None:
    """Watch the whole frame."""
    _warn_of_stale_domains(which.open(view).set_region(None))
    show_region(which, view)


def _warn_of_stale_domains(found: Status) -> None:
    if stale := found.stale_domains:
        note(f"Warning: {quoted(stale)} was learned through another region. Run `edge-fsdil learn` again for each.")
    if stale and found.found_region:
        note("It still reads only the part that a lesson found. Give the first lesson --afresh, so that it looks anew.")


def remove_class(which: Which, name: ClassName) -> None:
    """Remove a class. `rollback` brings it back."""
    _show_classes(which, which.open().remove_class(name))


def rename_class(which: Which, old: ClassName, new: Annotated[str, Argument(help="Its new name.")]) -> None:
    """Rename a class. No answer changes but for the name."""
    _show_classes(which, which.open().rename_class(old, new))


def threshold_of_class(which: Which, name: ClassName, least: _Share, view: View = None) -> None:
    """Set a class's least confidence, below which it reads unknown, for one view or all."""
    which.open(view).set_least_confidence(name, least)
    which.report({"label": name, "least_confidence": least}, f"It says {name!r} only when {least:.0%} sure.")


def _show_classes(which: Which, found: Status) -> None:
    which.report(found, f"Version {found.version} is active. Classes: {', '.join(found.classes)}.")
