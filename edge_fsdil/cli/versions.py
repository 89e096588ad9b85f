"""The commands that list, choose, move and merge a classifier's versions."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Exit, Option

from edge_fsdil import Classifier, Merged, VersionInfo
from edge_fsdil.classifier.classifier import taken_away
from edge_fsdil.classifier.transfer import merge_versions
from edge_fsdil.cli.options import NOT_ACTIVATED, Check, Running, View, Which
from edge_fsdil.cli.terminal import emit, say, table
from edge_fsdil.core.names import quoted
from edge_fsdil.learning.guard import costs_in_words
from edge_fsdil.versions.store import Home

_Format = Literal["onnx", "tensorrt"]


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
