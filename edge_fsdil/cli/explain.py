"""The command that shows why a picture got its answer."""

import io
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from edge_fsdil.classifier.explanation import PANEL_SIZE
from edge_fsdil.cli.options import Engines, View, Which
from edge_fsdil.cli.output import note, report
from edge_fsdil.core.files import write_atomically

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def explain(
    which: Which,
    engines: Engines,
    picture: Annotated[Path, Argument(help="A picture of the whole frame.")],
    out: Annotated[Path | None, Option(help="The PNG or JPEG file to write. Not needed with --json.")] = None,
    view: View = None,
) -> None:
    """Lay a heat map over a picture's region: where it is unusual, and what spoke for its class."""
    if out is None and not which.as_json:
        raise BadParameter("Name the picture to write with --out MAP.png, or ask for the numbers with --json.")
    if out and out.suffix.lower() not in _FORMATS:
        raise BadParameter(f"--out must end in one of {', '.join(_FORMATS)}.")
    if out and out.exists() and picture.exists() and out.samefile(picture):
        raise BadParameter("--out names the picture itself, which would be lost.")
    classifier = which.open(view, **engines.flags)
    found = classifier.explain(picture)
    note(f"Running {classifier.runtime}.")
    if out:
        drawn = found.drawn(
            classifier.framing.crop(picture, classifier.store.version().cut._replace(size=PANEL_SIZE)).pixels
        )
        drawn.save(encoded := io.BytesIO(), _FORMATS[out.suffix.lower()])
        write_atomically(out, encoded.getvalue())
    answer = found.prediction
    words = (
        f"It reads {answer.label!r} at {answer.confidence:.0%}." if answer.label else f"It is unknown: {answer.reason}."
    )
    words += f" In {out}, red is unusual" + (
        "." if found.evidence is None else f", and green spoke for {answer.best!r}."
    )
    numbers = {"source": str(picture), "out": out and str(out), "map": found.map, "evidence": found.evidence}
    report(asdict(answer) | numbers | asdict(classifier.runtime), which.as_json, words)
