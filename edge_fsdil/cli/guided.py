"""Guided capture in a terminal, which may be at the far end of SSH."""

import math
import sys
import time
from functools import partial

import numpy as np
from PIL import Image
from rich.color import Color
from rich.columns import Columns
from rich.style import Style
from rich.text import Text

from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.cli.terminal import console, note
from edge_fsdil.core.limits import MAX_CAMERA_SHOTS
from edge_fsdil.core.names import quoted
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.watching.capture import open_camera, take_shots

_ShotsByClass = dict[str, list[Crop]]

_USUAL_SHOTS = 4
_PREVIEW_COLUMNS = 24


def capture(classifier: Classifier, names: list[str], count: int | None, countdown: float | None) -> _ShotsByClass:
    """Shots of each class that is not skipped, all through the view's region as it is in the end."""
    count = count or _USUAL_SHOTS
    if count > MAX_CAMERA_SHOTS:
        raise EdgeFsdilError(
            f"A camera gives at most {MAX_CAMERA_SHOTS} shots per class.", "Ask for fewer, or use --from DIR."
        )
    taken: _ShotsByClass = {}
    waiting, cut = list(names), classifier.store.version().cut
    with open_camera(classifier.site, classifier.require_view().camera) as source:
        while waiting:
            name = waiting.pop(0)
            if _is_ready(name, countdown):
                view = classifier.require_view()
                with_detail = classifier.site.setup().is_only_view(view)
                taken[name] = take_shots(source, count, partial(view.shot, cut=cut, with_detail=with_detail))
                note(f"Took {len(taken[name])} shots of {name!r}.")
                preview(taken[name])
            region = classifier.require_view().taught_region
            if stale := [name for name, shots in taken.items() if shots[0].region != region]:
                note(f"Warning: the region has changed, so the shots of {quoted(stale)} are dropped and taken again.")
                taken = {name: shots for name, shots in taken.items() if name not in stale}
                waiting += stale
    return taken


def _is_ready(name: str, countdown: float | None) -> bool:
    if countdown is None:
        note(f"Show {name!r} to the camera, then press Enter (or s and Enter to skip it).")
        answer = sys.stdin.readline() if sys.stdin else ""
        if not answer:
            raise EdgeFsdilError("There is no keyboard to press Enter on.", "Add --countdown SECONDS.")
        return answer.strip().lower() != "s"
    note(f"Show {name!r} to the camera: capturing in {countdown:g} seconds.")
    deadline = time.monotonic() + countdown
    while (left := deadline - time.monotonic()) > 0:
        if sys.stderr.isatty():
            print(f"{math.ceil(left)} ", end="\r", file=sys.stderr, flush=True)
        time.sleep(left % 1 or 1)
    return True


def preview(shots: list[Crop]) -> None:
    """Only on a terminal: in a log, it would be a stored picture."""
    out = console(stderr=True)
    if not sys.stderr.isatty() or out.color_system is None:
        return
    side = min(_PREVIEW_COLUMNS, max(out.width // _USUAL_SHOTS - 1, 8)) // 2 * 2
    out.print(Columns([_in_characters(shot, side) for shot in shots]), soft_wrap=False)


def _in_characters(shot: Crop, side: int) -> Text:
    """Two pixels to each."""
    pixels = np.asarray(Image.fromarray(shot.pixels).resize((side, side), Image.Resampling.BOX)).tolist()
    lines = [Text() for _ in pixels[::2]]
    for line, uppers, lowers in zip(lines, pixels[::2], pixels[1::2], strict=True):
        for upper, lower in zip(uppers, lowers, strict=True):
            line.append("▀", Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower)))
    return Text("\n").join(lines)
