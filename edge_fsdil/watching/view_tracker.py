"""One view over time: whether a frame needs the engine, and which state its answers add up to."""

import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edge_fsdil.classifier.classifier import Answer
from edge_fsdil.core.arrays import Array
from edge_fsdil.pictures.crops import Crop, Cut
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.likeness import THUMBNAIL_SIZE, is_unchanged
from edge_fsdil.pictures.pixels import ArrayPixels
from edge_fsdil.pictures.region import within
from edge_fsdil.site.config import Setup, View
from edge_fsdil.watching.judges import Judge
from edge_fsdil.watching.states import (
    PAUSED,
    UNAVAILABLE,
    Debouncer,
    Reading,
    State,
    StateTable,
    Unfamiliarity,
    confident,
)

NOT_ASKED = State(None, reason="not asked yet")

_UNTAUGHT_CUT = Cut(112)
_CELL_PIXELS, _FEWEST_CELLS = 12, 6  # along one side of a thumbnail
_GOLDEN_RATIO = 0.618034


@dataclass(frozen=True, eq=False)
class Look:
    """A frame, as all of its camera's views get it."""

    frame: Frame
    source: str
    clock: float  # seconds: a recording's own, or the monotonic clock
    taken: float  # on the monotonic clock
    setup: Setup
    may_reuse: bool = True
    camera_fps: float | None = None
    is_asked: bool = False  # by a "look now"


@dataclass(frozen=True, eq=False)
class Query:
    """A view that waits for the engine."""

    tracker: "ViewTracker"
    look: Look
    judge: Judge
    thumbnail: Array | None
    is_refresh: bool = False  # nothing has changed, but the last answer is getting old
    crop: Crop | None = None  # an earlier picture, to be judged again


class _Answered(NamedTuple):
    look: Look  # with the crop in the frame's place
    judge: Judge
    thumbnail: Array | None
    crop: Crop
    answer: Answer
    is_refresh: bool  # such answers are spread out already


class ViewTracker:
    def __init__(self, view: View, position: int) -> None:
        """`position` spreads the moments at which still views are refreshed, so that they do not queue up."""
        self.view = view
        self._lifetime_share = 1 - position * _GOLDEN_RATIO % 1 / 2
        self._debouncer, self._unfamiliarity = Debouncer(), Unfamiliarity()
        self._last: _Answered | None = None
        self.is_reported = False  # whether the table has had a reading since the start, or since the camera was lost

    @property
    def version(self) -> int | None:
        """That of its last answer."""
        return self._last.judge.version.number if self._last else None

    def reuse_or_query(self, look: Look, judge: Judge | None) -> Reading | Query:
        if doubt := self.view.doubt_about(look.frame, judge.version.cut if judge else _UNTAUGHT_CUT):
            self._last = None
            self._unfamiliarity.pause()
            return self._reading(look, None, doubt=doubt)
        if judge is None:
            return self._reading(look, self.view.crop(look.frame, _UNTAUGHT_CUT))
        if not (longest_reuse := look.may_reuse and not look.is_asked and look.setup.longest_reuse):
            return Query(self, look, judge, None)
        thumbnail, last = self._thumbnail(look.frame, judge.version.cut), self._last
        # Against the picture that was judged, not the previous frame, so that a slow fade adds up.
        before = last.thumbnail if last and last.judge == judge else None
        if not last or before is None or before.shape != thumbnail.shape or not is_unchanged(before, thumbnail):
            return Query(self, look, judge, thumbnail)
        if not 0 <= look.clock - last.look.clock < longest_reuse * (1 if last.is_refresh else self._lifetime_share):
            return Query(self, look, judge, thumbnail, is_refresh=True)
        return self._reading(look, last.crop, last, reused=True)

    def take_answer(self, query: Query, crop: Crop, found: Answer) -> Reading:
        kept = replace(query.look, frame=replace(query.look.frame, pixels=ArrayPixels(crop.pixels)))
        before, self._last = self._last, _Answered(kept, query.judge, query.thumbnail, crop, found, query.is_refresh)
        # Holding is for a scene that flickers. What a lesson or a correction changes shows at once.
        is_taught = before is not None and before.answer.prediction.version != found.prediction.version
        return self._reading(query.look, crop, self._last, at_once=is_taught and self._debouncer.is_steady)

    def query_again(self, judge: Judge | None) -> Query | None:
        """A view that waits to be asked shows what a new version makes of its last picture."""
        if not ((last := self._last) and judge):
            return None
        if not last.crop.fits(last.crop.region, judge.version.cut):
            self._last, self.is_reported = None, False
            return None
        look = replace(last.look, frame=replace(last.look.frame, time=time.time()), taken=time.monotonic())
        return Query(self, look, judge, None, crop=last.crop)

    def rest(self, table: StateTable) -> Reading:
        """The reading of a view that is paused, or is yet to be asked."""
        self.is_reported = True
        return replace(table.unavailable(self.view), held=PAUSED if self.view.paused else NOT_ASKED)

    def lose_camera(self, table: StateTable) -> Reading:
        last, self._last, self.is_reported = self._last, None, self.view.paused
        self._unfamiliarity.pause()
        self._debouncer.update(UNAVAILABLE, 0, 0)
        runtime = last.judge.encoder.runtime if last else None
        return replace(table.unavailable(self.view), runtime=runtime, drift=self._unfamiliarity.is_lasting)

    def _thumbnail(self, frame: Frame, cut: Cut) -> Array:
        """Coarser for a small view, since in cells of a few pixels a video's compression looks like change."""
        area = within(self.view.region, cut.part)
        left, top, right, bottom = area.box(*frame.size) if area else (0, 0, *frame.size)
        cells = round(math.sqrt((right - left) * (bottom - top)) / _CELL_PIXELS)
        return frame.crop(area, min(max(cells, _FEWEST_CELLS), THUMBNAIL_SIZE)).astype(np.int16)

    def _reading(
        self,
        look: Look,
        crop: Crop | None,
        judged: _Answered | None = None,
        reused: bool = False,
        at_once: bool = False,
        doubt: str | None = None,
    ) -> Reading:
        view, prediction = self.view, confident(judged.answer.prediction, self.view) if judged else None
        seen, self.is_reported = State(None, reason=doubt) if doubt else State.of(prediction), True
        if look.is_asked:
            self._debouncer = Debouncer()  # which takes its first state at once
        held = self._debouncer.update(seen, look.clock, 0 if at_once or not (judged or doubt) else view.hold)
        if judged:
            self._unfamiliarity.update(
                judged.answer.prediction.label is None, look.clock, look.setup.config.drift_after
            )
        return Reading(
            *(view.name, view.camera, view.classifier, look.source, look.frame.time),
            version=prediction.version if prediction else 0,
            held=held,
            frame=look.frame.number,
            offset=look.frame.offset,
            prediction=prediction,
            runtime=judged.judge.encoder.runtime if judged else None,
            latency_ms=round(1000 * (time.monotonic() - look.taken), 2),
            camera_fps=look.camera_fps,
            reused=reused,
            drift=self._unfamiliarity.is_lasting,
            crop=crop,
            signature=judged.answer.signature if judged else None,
            asked=look.is_asked,
        )
