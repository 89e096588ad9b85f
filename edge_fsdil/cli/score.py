"""score: the error report, for the terminal and for spreadsheets."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Annotated

from rich.cells import cell_len
from typer import BadParameter, Option

from edge_fsdil import Classifier, Score
from edge_fsdil.cli.options import Engines, From, Labels, View, Which, at_most_one
from edge_fsdil.cli.output import emit, note, progress_bar, say, show_advice, table, table_width
from edge_fsdil.core.files import make_private_folder, write_atomically
from edge_fsdil.learning.report import THRESHOLDS, Answered, Cost, Tally, worst
from edge_fsdil.outputs.spreadsheet import as_csv
from edge_fsdil.watching.scoring import score_table

_MOST_ROWS, _MOST_MISTAKES, _MOST_CONFUSIONS = 50, 20, 3


def score(
    which: Which,
    engines: Engines,
    folder: From = None,
    labels: Labels = None,
    view: View = None,
    camera: Annotated[str | None, Option(help="With --labels: only this camera's views.")] = None,
    as_spreadsheet: Annotated[bool, Option("--csv", help="Print CSV for a spreadsheet.")] = False,
    out: Annotated[
        Path | None, Option("--out", help="A folder for a plot, and CSV of the counts, mistakes and thresholds.")
    ] = None,
) -> None:
    """Report the active version's accuracy and mistakes on labelled pictures. Unknown is not right."""
    at_most_one(csv=as_spreadsheet or None, json=which.as_json or None)
    if camera is not None and labels is None:
        raise BadParameter("--camera chooses among the rows of --labels. For a folder of classes, give --view.")
    site, name = which.find(**engines.flags)
    has_recordings = any(each.address.scheme == "frigate" for each in site.setup().cameras.values())
    if folder is None and not (labels and has_recordings):
        raise BadParameter("Name the labelled pictures with --from.")
    if out:
        make_private_folder(out)
    with progress_bar() as progress:
        if labels:
            scores = score_table(site, folder, labels, {"camera": camera, "view": view, "classifier": name}, progress)
        elif folder:
            classifier = Classifier(site, classifier=name, view=view)
            scores = {classifier.name: classifier.score(folder, progress=progress)}
    for name, found in scores.items():
        note(f"Running {(runtime := Classifier(site, classifier=name).runtime)}.")
        if which.as_json:
            emit(asdict(found) | asdict(runtime) | {"classifier": name})
        elif not as_spreadsheet:
            _show(found, f"Classifier {name!r}, version" if len(site.homes()) > 1 else "Version")
    if as_spreadsheet:
        sys.stdout.buffer.writelines(_counts_as_csv(scores))
    if out:
        _write(scores, out)


def _show(found: Score, title: str) -> None:
    say(
        f"{title} {found.version}: {found.accuracy:.1f}% of {found.images} pictures are right "
        f"(95% interval: {_interval(found)}); {found.wrong} wrong, {found.unknown} unknown."
    )
    if found.foreign and len(found.classes) == 1:
        say("It has one class, so the other labels are right when they read unknown.")
    elif found.foreign:
        say(f"That leaves out {sum(found.by_label[name].images for name in found.foreign)} whose label is no class.")
    if found.reasons:
        say(f"Why unknown: {'; '.join(f'{count} {reason}' for reason, count in found.reasons.items())}.")
    if found.auroc is not None:
        say(f"Novelty tells the labels that it lacks from its classes with an AUROC of {found.auroc:.1f}%.")
    _show_confusion(found)
    _show_tallies("Label", found.by_label)
    for kind, tallies in (("Camera", found.by_camera), ("View", found.by_view)):
        if len(tallies) > 1:
            _show_tallies(kind, tallies)
    if len(found.classes) > 1:
        _show_thresholds(found)
    _show_mistakes(found)
    show_advice(found.advice)


def _show_confusion(found: Score) -> None:
    """A matrix where it fits the terminal, and else what each label was taken for."""
    labels, columns = worst(found.by_label, _MOST_ROWS), ["Label \\ answer", *found.classes, "(unknown)"]
    width = sum(max(cell_len(name), len(str(found.images))) + 2 for name in columns[1:])
    if width + max(map(cell_len, [columns[0], *labels])) <= table_width():
        say("")
        counts = ([found.confusion[label].get(name, 0) for name in found.classes] for label in labels)
        table(columns, ([label, *own, labels[label].unknown] for label, own in zip(labels, counts, strict=True)))
    elif mistaken := [label for label in labels if labels[label].wrong]:
        say("")
        others = (found.taken_for(label, _MOST_CONFUSIONS) for label in mistaken)
        told = (", ".join(f"{name} ({n})" for name, n in own) for own in others)
        table(["Label", "Most often taken for"], zip(mistaken, told, strict=True))


def _show_tallies(kind: str, tallies: Mapping[str, Tally]) -> None:
    say("")
    rows = (
        [name, *astuple(own)[:4], None if own.accuracy is None else f"{own.accuracy:.1f}%", _interval(own)]
        for name, own in worst(tallies, _MOST_ROWS).items()
    )
    table([kind, "Pictures", "Right", "Wrong", "Unknown", "Accuracy", "95% interval"], rows)
    if len(tallies) > _MOST_ROWS:
        say(f"These are the worst {_MOST_ROWS} of {len(tallies)}; --json and --csv give all.")


def _show_thresholds(found: Score) -> None:
    def cells(name: str, costs: list[Cost]) -> list[str | None]:
        wrong, enough = costs[-1].wrong_avoided, None
        if wrong:
            first = next(cost for cost in costs if cost.wrong_avoided == wrong)
            enough = f"{first.least_confidence:g}: {wrong}/{first.right_lost}"
        usual = (f"{cost.wrong_avoided}/{cost.right_lost}" for cost in costs if cost.least_confidence in THRESHOLDS)
        return [name, *usual, enough]

    if by_harm := sorted(found.thresholds.items(), key=lambda each: -each[1][-1].wrong_avoided):
        say("")
        say("What a view's least_confidence would make unknown, as wrong answers avoided / right ones lost:")
        table(["Answer", *map(str, THRESHOLDS), "Avoids the most"], (cells(*each) for each in by_harm[:_MOST_ROWS]))


def _show_mistakes(found: Score) -> None:
    if not found.mistakes:
        return
    say("")
    for row in found.mistakes[:_MOST_MISTAKES]:  # no table, which would fold a path
        read = f"{row.answer} ({row.probabilities[row.answer]:.0%})" if row.answer else f"unknown ({row.reason})"
        say(f"{row.name}{f', view {row.view}' if len(found.by_view) > 1 else ''}: {row.label}, read as {read}")
    if (rest := len(found.mistakes) - _MOST_MISTAKES) > 0:
        say(f"There are {rest} more; --json and --out give all.")


def _interval(tally: Tally) -> str | None:
    return tally.interval and "{:.1f}–{:.1f}%".format(*tally.interval)


def _write(scores: dict[str, Score], out: Path) -> None:
    from edge_fsdil.measure.plots import plot_score

    mistakes = ((name, *_mistake(row)) for name, found in scores.items() for row in found.mistakes)
    costs = (
        (name, answer, *astuple(cost))
        for name, found in scores.items()
        for answer, own in found.thresholds.items()
        for cost in own
    )
    sheets = {
        "score.csv": _counts_as_csv(scores),
        "mistakes.csv": as_csv("classifier file camera view label answer confidence novelty reason".split(), mistakes),
        "thresholds.csv": as_csv("classifier answer least_confidence wrong_avoided right_lost".split(), costs),
    }
    for file, lines in sheets.items():
        write_atomically(out / file, b"".join(lines))
    plots = [f"score-{number}.png" for number in range(1, len(scores) + 1)] if len(scores) > 1 else ["score.png"]
    for file, (name, found) in zip(plots, scores.items(), strict=True):
        plot_score(found, name, out / file)
    note(f"Wrote {', '.join([*sheets, *plots])} in {out}.")


def _mistake(row: Answered) -> tuple[object, ...]:
    confidence, novelty = round(max(row.probabilities.values()), 4), row.novelty and round(row.novelty, 4)
    return row.name, row.camera, row.view, row.label, row.answer or "unknown", confidence, novelty, row.reason


def _counts_as_csv(scores: dict[str, Score]) -> Iterator[bytes]:
    """A row for all, and for each label, camera and view. Those of the labels hold the confusion matrix."""
    classes = list(dict.fromkeys(name for found in scores.values() for name in found.classes))

    def rows(found: Score) -> Iterator[tuple[tuple[str | None, ...], Tally, dict[str, int] | None]]:
        yield ("all", None), found, None
        yield from ((("label", name), own, found.confusion[name]) for name, own in found.by_label.items())
        yield from ((("camera", name), own, None) for name, own in found.by_camera.items())
        yield from ((("view", name), own, None) for name, own in found.by_view.items())

    columns = "classifier by name pictures right wrong unknown accuracy low high".split()
    cells = (
        (
            *(name, *group, own.images, own.right, own.wrong, own.unknown, own.accuracy),
            *(own.interval or (None, None)),
            *(None if answers is None else answers.get(each, 0) for each in classes),
        )
        for name, found in scores.items()
        for group, own, answers in rows(found)
    )
    return as_csv([*columns, *(f"read as {name}" for name in classes)], cells)
