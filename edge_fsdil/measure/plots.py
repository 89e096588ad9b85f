"""Pictures of `evaluate`'s, `score`'s and `bench`'s results."""

import heapq
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from edge_fsdil.core.files import writing
from edge_fsdil.core.names import printable
from edge_fsdil.learning.report import Score, Tally, worst

_MOST_LABELS, _MOST_BARS, _MOST_CURVES, _LONGEST_NAME = 24, 48, 6, 24


def plot_evaluation(results: dict[str, Any], folder: Path) -> None:
    stages = results["stages"]
    entries = {
        f"{name}, {shots} shots": summary
        for shots, methods in results["by_shots"].items()
        for name, summary in methods.items()
    }
    with _figure(folder / "accuracy.png", 10, max(4.5, 0.25 * len(entries))) as figure:
        axes = figure.subplots()
        for index, (label, summary) in enumerate(entries.items()):
            axes.plot([np.mean(row) for row in summary["matrix"]], marker="os^D"[index // 10 % 4], label=label)
        axes.set_xticks(range(len(stages)), stages)
        axes.set(xlabel="After learning", ylabel="Mean accuracy on all learned so far (%)", title=results["backbone"])
        figure.legend(loc="outside right upper")
    columns, side = min(len(entries), 3), 2 + 0.45 * len(stages)
    rows = -(-len(entries) // columns)
    with _figure(folder / "matrices.png", side * columns, side * rows) as figure:
        for index, (label, summary) in enumerate(entries.items(), 1):
            _draw_matrix(figure.add_subplot(rows, columns, index), label, summary["matrix"], stages)


def _draw_matrix(axes: Any, title: str, matrix: list[list[float]], stages: list[str]) -> None:
    axes.imshow([row + [np.nan] * (len(stages) - len(row)) for row in matrix], vmin=0, vmax=160, cmap="Blues")
    for y, row in enumerate(matrix):
        for x, value in enumerate(row):
            axes.text(x, y, f"{value:.0f}", ha="center", va="center")
    axes.set_xticks(range(len(stages)), stages, rotation=45, ha="right")
    axes.set_yticks(range(len(stages)), stages)
    axes.set(title=textwrap.fill(title, 24), xlabel="Tested on", ylabel="After learning")


def plot_benchmark(results: dict[str, Any], path: Path) -> None:
    engines = results["engines"]
    labels = [f"{row['engine']} {row['precision']} ({row['device']})" for row in engines]
    title = f"{results['backbone']} at {results['image_size']} px\n{results['hardware']}"
    with _figure(path, 8, 2 + 0.5 * len(engines)) as figure:
        axes, left = figure.subplots(), np.zeros(len(engines))
        for stage in engines[0]["stages"]:
            widths = [row["stages"][stage]["p50_ms"] for row in engines]
            axes.barh(labels, widths, left=left, label=f"{stage}, p50")
            left = left + widths
        slowest = [row["p99_ms"] for row in engines]
        axes.scatter(slowest, labels, marker="|", s=300, color="black", label="frame to label, p99")
        axes.set(xlabel="Milliseconds", title=title)
        axes.invert_yaxis()
        figure.legend(loc="outside lower center", ncols=4)


def plot_score(score: Score, classifier: str, path: Path) -> None:
    labels = worst(score.by_label, _MOST_LABELS)
    groups = {"Label": score.by_label, "Camera": score.by_camera, "View": score.by_view}
    bars = {kind: own for kind, own in groups.items() if len(own) > 1 or kind == "Label"}
    has_curves = len(score.classes) > 1 and bool(score.thresholds)
    side = max(4.0, 1.5 + 0.36 * len(labels))
    heights = [side, 3.2] if has_curves else [side]
    rows = [4 + min(len(own), _MOST_BARS) for own in bars.values()]
    with _figure(path, side + 8, max(sum(heights), 0.17 * sum(rows))) as figure:
        figure.suptitle(
            f"{_short(classifier)}, version {score.version}: {score.accuracy:.1f}% of {score.images} pictures are right"
        )
        halves = figure.add_gridspec(1, 2, width_ratios=[side + 1, 4])
        places = halves[0].subgridspec(len(heights), 1, height_ratios=heights)
        _draw_confusion(figure.add_subplot(places[0]), score, labels)
        if has_curves:
            _draw_thresholds(figure.add_subplot(places[1]), score)
        places = halves[1].subgridspec(len(bars), 1, height_ratios=rows)
        for index, (kind, tallies) in enumerate(bars.items()):
            _draw_intervals(figure.add_subplot(places[index]), kind, tallies)


def _draw_confusion(axes: Any, score: Score, labels: dict[str, Tally]) -> None:
    """Of many classes, the labels with the most mistakes and the answers that they got most."""
    given = sum((Counter(score.confusion[label]) for label in labels), Counter(dict.fromkeys(labels, score.images)))
    shown = set(heapq.nlargest(_MOST_LABELS + 8, score.classes, key=given.__getitem__))
    answers = [name for name in score.classes if name in shown]
    counts = [
        [*(score.confusion[label].get(name, 0) for name in answers), own.unknown] for label, own in labels.items()
    ]
    shares = np.array(counts) / [[max(own.images, 1)] for own in labels.values()]
    axes.imshow(shares, vmin=0, vmax=1.6, cmap="Blues", aspect="auto")
    for y, x in np.argwhere(counts):
        axes.text(x, y, counts[y][x], ha="center", va="center")
    axes.axvline(len(answers) - 0.5, color="black")
    axes.set_xticks(range(len(answers) + 1), [*map(_short, answers), "(unknown)"], rotation=45, ha="right")
    axes.set_yticks(range(len(labels)), map(_short, labels))
    axes.set(xlabel="Answer", ylabel=_some("Label", labels, score.by_label))


def _draw_thresholds(axes: Any, score: Score) -> None:
    by_harm = heapq.nlargest(_MOST_CURVES, score.thresholds.items(), key=lambda each: each[1][-1].wrong_avoided)
    lines = []
    for _, costs in by_harm:
        least, avoided, lost = zip(*map(astuple, costs), strict=True)
        lines += axes.plot(least, avoided, marker="o")
        axes.plot(least, lost, "--", marker="x", color=lines[-1].get_color())
    axes.legend(lines, [_short(name) for name, _ in by_harm], title="Answer")
    axes.locator_params("y", integer=True)
    axes.set(
        xlabel="least_confidence", ylabel="Pictures", title="Wrong answers avoided (solid), right ones lost (dashed)"
    )


def _draw_intervals(axes: Any, kind: str, tallies: dict[str, Tally]) -> None:
    shown = worst(tallies, _MOST_BARS)
    for y, own in enumerate(shown.values()):
        if own.interval:
            axes.plot([*own.interval, own.accuracy], [y] * 3, color="C0", marker="o", markevery=[2])
    axes.set_yticks(range(len(shown)), map(_short, shown), fontsize="small")
    axes.set(xlim=(-2, 102), ylim=(len(shown) - 0.5, -0.5), xlabel="Accuracy and its 95% interval (%)")
    axes.set(ylabel=_some(kind, shown, tallies))
    axes.grid(axis="x")


def _some(kind: str, shown: Sized, whole: Sized) -> str:
    return kind if len(shown) == len(whole) else f"{kind}: the worst {len(shown)} of {len(whole)}"


def _short(name: str) -> str:
    return text if len(text := printable(name)) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…"


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """To draw on, and saved after that."""
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():  # a name may hold dollar signs
        warnings.filterwarnings("ignore", "Glyph")  # the default font lacks some alphabets
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with writing(path):
            figure.savefig(path, dpi=130)
