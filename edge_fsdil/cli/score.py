"""score and explain: how right a classifier's answers are, for the terminal and for spreadsheets, and why."""

import io
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Annotated

from rich.cells import cell_len
from typer import Argument, BadParameter, Option

from edge_fsdil import Classifier, Score
from edge_fsdil.classifier.explanation import PANEL_SIZE
from edge_fsdil.cli.options import Csv, From, Labels, Running, View, at_most_one, has_recordings
from edge_fsdil.cli.terminal import emit, note, progress_bar, say, show_advice, table, table_width
from edge_fsdil.core.files import make_private_folder, write_atomically
from edge_fsdil.learning.report import THRESHOLDS, Tally, ThresholdEffect, worst
from edge_fsdil.outputs.spreadsheet import as_csv
from edge_fsdil.site.scoring import score_table

_MOST_ROWS, _MOST_MISTAKES, _MOST_CONFUSIONS = 50, 20, 3
_MAP_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def score(
    running: Running,
    folder: From = None,
    labels: Labels = None,
    view: View = None,
    camera: Annotated[str | None, Option(help="With --labels: only this camera's views.")] = None,
    csv: Csv = False,
    out: Annotated[
        Path | None, Option(help="A folder for a plot, and CSV of the counts, mistakes and thresholds.")
    ] = None,
) -> None:
    """Report the active version's accuracy and mistakes on labelled pictures. Unknown is not right."""
    at_most_one(csv=csv, json=running.as_json)
    if camera is not None and labels is None:
        raise BadParameter("--camera chooses among the rows of --labels. For a folder of classes, give --view.")
    site, name = running.find()
    if folder is None and not (labels and has_recordings(site)):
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
        runtime = Classifier(site, classifier=name).runtime
        note(f"Running {runtime}.")
        if running.as_json:
            emit(asdict(found) | asdict(runtime) | {"classifier": name})
        elif not csv:
            _show(found, f"Classifier {name!r}, version" if len(site.homes()) > 1 else "Version")
    if csv:
        sys.stdout.buffer.writelines(_counts_as_csv(scores))
    if out:
        _write(scores, out)


def _show(found: Score, title: str) -> None:
    right = f"{found.accuracy:.1f}% of {found.images} pictures are right (95% interval: {_interval(found)})"
    say(f"{title} {found.version}: {right}; {found.wrong} wrong, {found.unknown} unknown.")
    if found.foreign and len(found.classes) == 1:
        say("It has one class, so the other labels are right when they read unknown.")
    elif found.foreign:
        say(f"That leaves out {sum(found.by_label[name].images for name in found.foreign)} whose label is no class.")
    if found.reasons:
        say(f"Why unknown: {'; '.join(f'{count} {reason}' for reason, count in found.reasons.items())}.")
    if found.auroc is not None:
        say(f"Novelty tells the labels that it lacks from its classes with an AUROC of {found.auroc:.1f}%.")
    _show_confusion(found)
    for kind, tallies in _tallies(found).items():
        if kind == "label" or len(tallies) > 1:
            _show_tallies(kind.title(), tallies)
    if len(found.classes) > 1 and found.thresholds:
        say("", "What a view's least_confidence would make unknown, as wrong answers avoided / right ones lost:")
        by_harm = sorted(found.thresholds, key=lambda answer: -found.thresholds[answer][-1].wrong_avoided)
        rows = ([answer, *_cost_cells(found.thresholds[answer])] for answer in by_harm[:_MOST_ROWS])
        table(["Answer", *map(str, THRESHOLDS), "Avoids the most"], rows)
    if found.mistakes:
        _show_mistakes(found)
    show_advice(found.advice)


def _show_confusion(found: Score) -> None:
    """A matrix where it fits the terminal, and else what each label was taken for."""
    labels, columns = worst(found.by_label, _MOST_ROWS), ["Label \\ answer", *found.classes, "(unknown)"]
    width = sum(max(cell_len(name), len(str(found.images))) + 2 for name in columns[1:])
    if width + max(map(cell_len, [columns[0], *labels])) <= table_width():
        say()
        table(columns, ([label, *_read_as(found, label, found.classes), labels[label].unknown] for label in labels))
    elif mistaken := [label for label in labels if labels[label].wrong]:
        say()
        others = (found.taken_for(label, _MOST_CONFUSIONS) for label in mistaken)
        told = (", ".join(f"{name} ({count})" for name, count in own) for own in others)
        table(["Label", "Most often taken for"], zip(mistaken, told, strict=True))


def _show_tallies(kind: str, tallies: Mapping[str, Tally]) -> None:
    rows = []
    for name, own in worst(tallies, _MOST_ROWS).items():
        accuracy = None if own.accuracy is None else f"{own.accuracy:.1f}%"
        rows.append([name, own.images, own.right, own.wrong, own.unknown, accuracy, _interval(own)])
    say()
    table([kind, "Pictures", "Right", "Wrong", "Unknown", "Accuracy", "95% interval"], rows)
    if len(tallies) > _MOST_ROWS:
        say(f"These are the worst {_MOST_ROWS} of {len(tallies)}; --json and --csv give all.")


def _cost_cells(costs: list[ThresholdEffect]) -> list[str | None]:
    """For each usual threshold, and for the least that avoids the most."""
    usual = [f"{cost.wrong_avoided}/{cost.right_lost}" for cost in costs if cost.least_confidence in THRESHOLDS]
    best = max(costs, key=lambda cost: cost.wrong_avoided)
    enough = f"{best.least_confidence:g}: {best.wrong_avoided}/{best.right_lost}"
    return [*usual, enough if best.wrong_avoided else None]


def _show_mistakes(found: Score) -> None:
    say()
    for row in found.mistakes[:_MOST_MISTAKES]:  # no table, which would fold a path
        read = f"{row.answer} ({row.probabilities[row.answer]:.0%})" if row.answer else f"unknown ({row.reason})"
        say(f"{row.name}{f', view {row.view}' if len(found.by_view) > 1 else ''}: {row.label}, read as {read}")
    if len(found.mistakes) > _MOST_MISTAKES:
        say(f"There are {len(found.mistakes) - _MOST_MISTAKES} more; --json and --out give all.")


def _tallies(found: Score) -> dict[str, dict[str, Tally]]:
    return {"label": found.by_label, "camera": found.by_camera, "view": found.by_view}


def _read_as(found: Score, label: str, classes: list[str]) -> list[int]:
    return [found.confusion[label].get(name, 0) for name in classes]


def _interval(tally: Tally) -> str | None:
    return tally.interval and "{:.1f}–{:.1f}%".format(*tally.interval)


def _write(scores: dict[str, Score], out: Path) -> None:
    from edge_fsdil.measure.plots import plot_score

    mistakes, costs = [], []
    for name, found in scores.items():
        for row in found.mistakes:
            figures = round(max(row.probabilities.values()), 4), row.novelty and round(row.novelty, 4)
            answer = row.answer or "unknown"
            mistakes.append([name, row.name, row.camera, row.view, row.label, answer, *figures, row.reason])
        costs += [[name, answer, *astuple(cost)] for answer, own in found.thresholds.items() for cost in own]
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


def _counts_as_csv(scores: dict[str, Score]) -> Iterator[bytes]:
    """A row for all, and for each label, camera and view. Those of the labels hold the confusion matrix."""
    classes = list(dict.fromkeys(name for found in scores.values() for name in found.classes))
    rows = []
    for classifier, found in scores.items():
        for kind, tallies in ({"all": {"": found}} | _tallies(found)).items():
            for name, own in tallies.items():
                counts = own.images, own.right, own.wrong, own.unknown, own.accuracy, *(own.interval or (None, None))
                answers = _read_as(found, name, classes) if kind == "label" else [None] * len(classes)
                rows.append([classifier, kind, name, *counts, *answers])
    columns = "classifier by name pictures right wrong unknown accuracy low high".split()
    return as_csv([*columns, *(f"read as {name}" for name in classes)], rows)


def explain(
    running: Running,
    picture: Annotated[Path, Argument(help="A picture of the whole frame.")],
    out: Annotated[Path | None, Option(help="The PNG or JPEG file to write. Not needed with --json.")] = None,
    view: View = None,
) -> None:
    """Lay a heat map over a picture's region: where it is unusual, and what spoke for its class."""
    if out is None and not running.as_json:
        raise BadParameter("Name the picture to write with --out MAP.png, or ask for the numbers with --json.")
    if out and out.suffix.lower() not in _MAP_FORMATS:
        raise BadParameter(f"--out must end in one of {', '.join(_MAP_FORMATS)}.")
    if out and out.exists() and picture.exists() and out.samefile(picture):
        raise BadParameter("--out names the picture itself, which would be lost.")
    classifier = running.open(view)
    found = classifier.explain(picture)
    note(f"Running {classifier.runtime}.")
    if out:
        panel = classifier.framing.crop(picture, classifier.store.version().cut._replace(size=PANEL_SIZE))
        found.drawn(panel.pixels).save(encoded := io.BytesIO(), _MAP_FORMATS[out.suffix.lower()])
        write_atomically(out, encoded.getvalue())
    answer = found.prediction
    verdict = f"reads {answer.label!r} at {answer.confidence:.0%}" if answer.label else f"is unknown: {answer.reason}"
    green = "" if found.evidence is None else f", and green spoke for {answer.best!r}"
    numbers = {"source": str(picture), "out": out and str(out), "map": found.map, "evidence": found.evidence}
    result = asdict(answer) | numbers | asdict(classifier.runtime)
    running.report(result, f"It {verdict}. In {out}, red is unusual{green}.")
