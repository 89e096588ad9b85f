"""The commands that show a site or a classifier, and change its region or its classes."""

from typing import Annotated

from typer import Argument

from edge_fsdil import EdgeFsdilError, Site, SiteStatus, Status
from edge_fsdil.cli.options import View, Which
from edge_fsdil.cli.output import emit, note, report, say, table
from edge_fsdil.core.names import quoted
from edge_fsdil.pictures.region import parse_area

ClassName = Annotated[str, Argument(help="The class.")]


def status(which: Which) -> None:
    """Show a site's cameras, views and classifiers, or one classifier's active version."""
    if which.find()[1] or which.open_site().setup().is_lone:
        show_status(which.open().status(), which.as_json)
    elif (site := Site(which.folder).status()).cameras:
        (emit if which.as_json else _show_site)(site)
    else:
        raise EdgeFsdilError(
            f"The site.toml in {site.site} names no camera.",
            "Add one on the page of `edge-fsdil serve`, or restore the file if it had some.",
        )


def _show_site(site: SiteStatus) -> None:
    table(
        ["Camera", "Source", "Looks per second", "Views"],
        ([camera.name, camera.source, camera.fps, len(camera.views)] for camera in site.cameras.values()),
    )
    say("")
    table(
        ["View", "Camera", "Classifier", "Region"],
        ([view.name, view.camera, view.classifier, view.region or "the whole frame"] for view in site.views.values()),
    )
    for classifier in site.classifiers.values():
        say("")
        say(f"Classifier {classifier.name}")
        if classifier.status:
            show_status(classifier.status, as_json=False, with_view=False)
        else:
            say(classifier.problem or "Its home is empty. `edge-fsdil learn` starts it.")


def show_status(found: Status, as_json: bool, with_view: bool = True) -> None:
    if as_json:
        emit(found)
        return
    damage = "" if found.damaged_version is None else f" (version {found.damaged_version} is damaged)"
    say(f"Version   {found.version}{damage}")
    say(f"Classes   {', '.join(found.classes)}")
    if found.domains and found.untaught:
        say(f"Untaught  {', '.join(found.untaught)}")
    say(f"Domains   {', '.join(found.domains) or 'none yet'}")
    say(f"Backbone  {found.backbone} at {found.image_size} px")
    say(f"Method    {found.method or 'none yet'}")
    if found.stepped_down:
        say(f"Precision FP32. {found.stepped_down}")
    if with_view:
        say(f"Camera    {found.camera or 'not set'}")
        say(f"Region    {parse_area(found.roi) if found.roi else 'the whole frame'}")
    if found.found_region:
        say(f"Reads     the part {parse_area(found.found_region)} of the region, which a lesson found")
    say(f"Home      {found.home}")
    if found.stale_domains:
        say(f"The region has changed, so teach {quoted(found.stale_domains)} again.")
    if found.old_readout:
        say(
            "It began in format 1, so it reads what is in a picture but not where. To gain that, teach its first "
            "domain again with `edge-fsdil learn --afresh`, and then the others."
        )


def set_region(
    which: Which,
    region: Annotated[str, Argument(metavar="X,Y,W,H", help="Fractions of the frame, from its top left corner.")],
    view: View = None,
) -> None:
    """Watch only this part of the frame."""
    _change_region(which, view, region)


def show_region(which: Which, view: View = None) -> None:
    """Show the region."""
    region, part = (classifier := which.open(view)).require_view().region, classifier.store.version().found_region
    words = str(region or "The whole frame.") + f" Of that, it reads the part {part}." * bool(part)
    report({"roi": region} | ({"found_region": part} if part else {}), which.as_json, words)


def clear_region(which: Which, view: View = None) -> None:
    """Watch the whole frame."""
    _change_region(which, view, None)


def _change_region(which: Which, view: str | None, region: str | None) -> None:
    status = which.open(view).set_region(region)
    if stale := status.stale_domains:
        note(f"Warning: {quoted(stale)} was learned through another region. Run `edge-fsdil learn` again for each.")
    if stale and status.found_region:
        note("It still reads only the part that a lesson found. Give the first lesson --afresh, so that it looks anew.")
    show_region(which, view)


def remove_class(which: Which, name: ClassName) -> None:
    """Remove a class. `rollback` brings it back."""
    _show_classes(which.open().remove_class(name), which.as_json)


def rename_class(which: Which, old: ClassName, new: Annotated[str, Argument(help="Its new name.")]) -> None:
    """Rename a class. No answer changes but for the name."""
    _show_classes(which.open().rename_class(old, new), which.as_json)


def threshold_of_class(
    which: Which,
    name: ClassName,
    least: Annotated[float, Argument(min=0, max=1, help="From 0, which is none, to 1.")],
    view: View = None,
) -> None:
    """Set a class's least confidence, below which it reads unknown, for one view or all."""
    which.open(view).set_least_confidence(name, least)
    report({"label": name, "least_confidence": least}, which.as_json, f"It says {name!r} only when {least:.0%} sure.")


def _show_classes(found: Status, as_json: bool) -> None:
    report(found, as_json, f"Version {found.version} is active. Classes: {', '.join(found.classes)}.")
