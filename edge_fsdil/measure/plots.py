"""Pictures of `evaluate`'s and `bench`'s results."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from edge_fsdil.store.files import writing

_PLAIN_TEXT: Any = {"text.parse_math": False}  # a name may hold dollar signs


def plot_evaluation(results: dict[str, Any], folder: Path) -> None:
    stages = results["stages"]
    entries = {
        f"{name}, {shots} shots": summary
        for shots, methods in results["by_shots"].items()
        for name, summary in methods.items()
    }
    with rc_context(_PLAIN_TEXT):
        curves = Figure(figsize=(8, 4.5), layout="constrained")
        axes = curves.subplots()
        for label, summary in entries.items():
            axes.plot([np.mean(row) for row in summary["matrix"]], marker="o", label=label)
        axes.set_xticks(range(len(stages)), stages)
        axes.set(xlabel="After learning", ylabel="Mean accuracy on all learned so far (%)", title=results["backbone"])
        axes.legend()
        _save(curves, folder / "accuracy.png")

        columns, side = min(len(entries), 3), 2 + 0.45 * len(stages)
        rows = -(-len(entries) // columns)
        matrices = Figure(figsize=(side * columns, side * rows), layout="constrained")
        for index, (label, summary) in enumerate(entries.items(), 1):
            _draw_matrix(matrices.add_subplot(rows, columns, index), label, summary["matrix"], stages)
        _save(matrices, folder / "matrices.png")


def _draw_matrix(axes: Any, title: str, matrix: list[list[float]], stages: list[str]) -> None:
    axes.imshow([row + [np.nan] * (len(stages) - len(row)) for row in matrix], vmin=0, vmax=160, cmap="Blues")
    for y, row in enumerate(matrix):
        for x, value in enumerate(row):
            axes.text(x, y, f"{value:.0f}", ha="center", va="center")
    axes.set_xticks(range(len(stages)), stages, rotation=45, ha="right")
    axes.set_yticks(range(len(stages)), stages)
    axes.set(title=title, xlabel="Tested on", ylabel="After learning")


def plot_benchmark(results: dict[str, Any], path: Path) -> None:
    engines = results["engines"]
    with rc_context(_PLAIN_TEXT):
        figure = Figure(figsize=(8, 2 + 0.5 * len(engines)), layout="constrained")
        axes = figure.subplots()
        labels, left = (
            [f"{row['engine']} {row['precision']} ({row['device']})" for row in engines],
            np.zeros(len(engines)),
        )
        for stage in engines[0]["stages"]:
            widths = [row["stages"][stage]["p50_ms"] for row in engines]
            axes.barh(labels, widths, left=left, label=f"{stage}, p50")
            left = left + widths
        axes.scatter(
            [row["p99_ms"] for row in engines], labels, marker="|", s=300, color="black", label="frame to label, p99"
        )
        axes.set(
            xlabel="Milliseconds", title=f"{results['backbone']} at {results['image_size']} px\n{results['hardware']}"
        )
        axes.invert_yaxis()
        figure.legend(loc="outside lower center", ncols=4)
        _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with writing(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the default font lacks some alphabets
        figure.savefig(path, dpi=130)
