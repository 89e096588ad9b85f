"""The commands that show a site or a classifier, and change its region, its classes or its version."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Exit, Option

from edge_fsdil import Classifier, EdgeFsdilError, Merged, Site, SiteStatus, Status, VersionInfo
from edge_fsdil.classifier.classifier import taken_away
from edge_fsdil.classifier.transfer import merge_versions
from edge_fsdil.cli.options import NOT_ACTIVATED, Check, ClassName, Running, View, Which
from edge_fsdil.cli.terminal import emit, note, say, table
from edge_fsdil.core.names import quoted
from edge_fsdil.learning.guard import costs_in_words
from edge_fsdil.pictures.region import parse_area
from edge_fsdil.site.config import DEFAULT_NAME
from edge_fsdil.versions.store import Home

_Box = Annotated[str, Argument(metavar="X,Y,W,H", help="Fractions of the frame, from its top left corner.")]
_Share = Annotated[float, Argument(min=0, max=1, help="From 0, which is none, to 1.")]
_Format = Literal["onnx", "tensorrt"]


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
    _change_region(which, region, view)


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
    _change_region(which, None, view)


def _change_region(which: Which, region: str | None, view: str | None) -> None:
    found = which.open(view).set_region(region)
    if stale := found.stale_domains:
        note(f"Warning: {quoted(stale)} was learned through another region. Run `edge-fsdil learn` again for each.")
    if stale and found.found_region:
        note("It still reads only the part that a lesson found. Give the first lesson --afresh, so that it looks anew.")
    show_region(which, view)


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


def history(
    which: Which,
    pin: Annotated[int | None, Option(metavar="VERSION", help="Keep this version for good.")] = None,
    unpin: Annotated[int | None, Option(metavar="VERSION", help="Let it be deleted in time.")] = None,
) -> None:
    """List the versions that are kept."""
    classifier = which.open()
    if unpin is not None:
        classifier.pin(unpin, pinned=False)
    if pin is not None:
        classifier.pin(pin)
    versions, corrections = classifier.history(), classifier.corrections()
    if which.as_json:
        emit({"version": classifier.status().version, "versions": versions, "corrections": corrections})
        return
    columns = ["", "Version", "From", "Made", "By", "Domain", "Method", "Images", "Before", "After", "Notes"]
    table(columns, map(_version_row, versions))
    if older := [each for each in corrections if each.version not in {info.version for info in versions}]:
        say("", "The active version also holds these corrections, which `rollback --only VERSION` drops:")
        table(["Version", "Label", "Domain"], ([each.version, each.label, each.domain] for each in older))


def _version_row(info: VersionInfo) -> list[object]:
    deed = f"correct to {info.label!r}" if info.label else " from ".join(filter(None, (info.action, info.sender)))
    notes = " ".join(["damaged"] * info.damaged + ["pinned"] * info.pinned + list(info.objections))
    lesson = [info.domain, info.method, info.images or None, info.before, info.after]
    return ["*" if info.active else "", info.version, info.parent, info.created, deed, *lesson, notes]


def rollback(
    which: Which,
    version: Annotated[int | None, Argument(help="Default: the one that the active version came from.")] = None,
    only: Annotated[
        int | None, Option(metavar="VERSION", help="Drop that version's correction, and keep all since.")
    ] = None,
) -> None:
    """Go back, or forward, to another version. A running process follows at once."""
    if version is not None and only is not None:
        raise BadParameter("Name the version once: alone to go back to it, or after --only to drop its correction.")
    classifier = which.open()
    before = classifier.store.version()
    found = classifier.rollback(version) if only is None else classifier.drop_correction(only)
    words = f"Version {found.version} is active. Domains: {', '.join(found.domains) or 'none'}."
    if lost := taken_away(before, classifier.store.version()):
        words += f" That takes away {', '.join(lost)}. `edge-fsdil rollback {before.number}` brings all of it back,"
        words += f" and `edge-fsdil history --pin {before.number}` keeps that version from being deleted in time."
    which.report(asdict(found) | {"left": before.number, "taken_away": lost}, words)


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
    words = f"Saved version {number} as {file}. It leaves out the settings, such as the camera and the broker:"
    words += f" keep a copy of {classifier.site.setup().file.name} too."
    which.report({"version": number, "file": str(file), "bytes": file.stat().st_size}, words)


def load(which: Which, file: Annotated[Path, Argument(help="A file from `save`.")]) -> None:
    """Add a saved version to a classifier, which may be new, and activate it."""
    site, name = which.find()
    found = Classifier.load(site, file, classifier=name).status()
    which.report(found, f"Loaded {file} as version {found.version}, which is active.")


def merge(
    which: Which,
    files: Annotated[list[Path], Argument(help="Files from `save`.")],
    check: Check = None,
    view: View = None,
) -> None:
    """Add what other devices learned to this classifier, as a new version. What they share counts once."""
    site, given = which.find()
    name, home = site.choose_classifier(given, view)
    done = which.open(view).merge(*files, check=check) if check else merge_versions(Home(home), files)
    classifier = Classifier(site, classifier=name)  # only now, since the home may have been empty
    if done.objections:
        anyway = which.rollback_command(classifier, done.version)
        words = f"Refused: {done.objections[0]} Roll it back where it was taught, or use it anyway: `{anyway}`."
    elif done.changed:
        undo = which.rollback_command(classifier)
        words = f"Version {done.version} is active. New {_gains(done)}. `{undo}` undoes it."
        if done.costs:
            words += f" {costs_in_words(done.costs)}"
        if done.after is None:
            words += " Sums can miss a loss: `merge --check DIR` measures it on your pictures."
        else:
            words += f" On the pictures of {check}: {done.before:.1f}% before, {done.after:.1f}% after."
    else:
        words = f"Version {done.version} holds all of that already, so nothing was changed."
    which.report(done, words)
    if not done.activated:
        raise Exit(NOT_ACTIVATED)


def _gains(done: Merged) -> str:
    others = {"corrections": done.corrections, "domains": quoted(done.domains), "classes": quoted(done.classes)}
    return f"shots: {done.shots}" + "".join(f"; {kind}: {gain}" for kind, gain in others.items() if gain)


def export(
    running: Running,
    out: Annotated[Path, Option(help="The folder to write.")],
    format: Annotated[_Format, Option(help="A TensorRT engine runs only on this kind of device.")] = "onnx",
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
    classifier = running.open(view)
    checked = classifier.export(out, format, with_corrections=with_corrections, with_text=with_text)
    number, left_out = classifier.status().version, " and ".join(checked.left_out) or "nothing"
    result = {"version": number, "out": str(out), "format": format} | asdict(checked)
    running.report(result, f"Exported version {number} to {out}, checked as {checked}. It leaves out {left_out}.")
