"""infer and serve: the frame loop, alone or with the page and the outputs."""

import json
import logging
import re
import secrets
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Annotated

from typer import Argument, BadParameter, Option

from edge_fsdil import EdgeFsdilError, Reading
from edge_fsdil.cli.options import Camera, Engines, Fleet, Where, at_most_one
from edge_fsdil.cli.terminal import emit, note, queued_output, say
from edge_fsdil.core.names import name_order, quoted
from edge_fsdil.meters.meters import Meters, MeterState
from edge_fsdil.outputs.spreadsheet import as_csv
from edge_fsdil.pictures.folders import listed_files
from edge_fsdil.pictures.video import is_video
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.watching.frame_loop import FrameLoop
from edge_fsdil.watching.states import Lasted, Row, StateTable, lasted_states

_TABLE_FPS = 10  # looks for each second of a video whose camera sets no `fps`

log = logging.getLogger(__name__)


@dataclass
class Watching(Engines, Where):
    camera: Camera = None
    fps: Annotated[float | None, Option(help="The most looks per second, for cameras that set none.")] = None
    hold: Annotated[float | None, Option(min=0, help="Seconds that a change must last to become the state.")] = None
    skip_unchanged: Annotated[
        float | None, Option(min=0, help="Seconds that a still view keeps its result. Default: 30.")
    ] = None


@dataclass
class Serving(Fleet, Watching):
    adopt: Annotated[bool | None, Option("--adopt", help="Merge in what is published to the fleet.")] = None
    host: Annotated[
        str | None, Option(help="Default: 127.0.0.1. Any other address needs a token, and serves HTTPS.")
    ] = None
    port: Annotated[int | None, Option(min=0, max=65535, help="Default: 8321.")] = None
    token: Annotated[str | None, Option(help="Other users can see flags; EDGE_FSDIL_TOKEN is safer.")] = None
    unsure_frames: Annotated[int | None, Option(min=0, help="A view's unsure frames to ask about. Default: 8.")] = None


def infer(
    watching: Watching,
    paths: Annotated[
        list[Path] | None, Argument(metavar="[PATH]...", help="Pictures, folders or videos. Default: the cameras.")
    ] = None,
    frames: Annotated[int | None, Option(min=1, help="Stop after this many of each camera.")] = None,
    changes: Annotated[bool, Option("--changes", help="Print a view only when its state changes.")] = False,
    csv: Annotated[bool, Option("--csv", help="Print a video's states, with their times, as CSV.")] = False,
) -> None:
    """Classify files or live cameras, following each new version as it becomes active."""
    if paths and watching.camera is not None and SiteFolder(watching.folder, {}, needs_view=True).setup().is_flat:
        raise BadParameter("Give paths or --camera, not both.")
    at_most_one(csv=csv, json=watching.as_json)
    if csv and not (paths and len(paths) == 1 and is_video(*listed_files(paths)[:1])):
        raise BadParameter("--csv takes one video. For cameras, `events --csv` prints what `serve` has recorded.")
    site, failures = watching.open_site(watching.settings), []
    if not site.setup().views:
        site.setup().view(None)  # says how to add one

    def report_failure(error: EdgeFsdilError) -> None:
        failures.append(error)
        note(f"Error: {error}")

    try:
        with (
            closing(FrameLoop(site, site.named_camera)) as loop,
            closing(Meters(loop.table, is_live=not paths)) as meters,
        ):
            if paths:
                readings = loop.play(_unglobbed(paths), report_failure, frames, _TABLE_FPS if csv else None)
            else:
                readings = _watch(loop, frames)
            if csv:
                sys.stdout.buffer.writelines(as_csv(Lasted._fields, lasted_states(readings)))
            else:
                prints_all = bool(paths or frames or watching.as_json) and not changes
                printer = _Printer(loop.table, watching.as_json, changes, prints_all, is_live=not paths)
                printer.show(readings, meters)
    except KeyboardInterrupt:
        if paths:  # a camera has no other end, but files were left unread
            note("Stopped before the last file.")
            raise
    if failures:
        sys.exit(1)


def _watch(loop: FrameLoop, frames: int | None) -> Iterator[Reading]:
    loop.start()
    if len(loop.table.setup.cameras) == 1:  # with others, it goes on without one that cannot be opened
        next(iter(loop.feeds.values())).camera.wait_until_open()
    yield from loop.watch(frames)
    short = {name: feed for name, feed in loop.feeds.items() if feed.tracks and feed.frames_taken != frames}
    if lost := [name for name, feed in short.items() if feed.camera.is_lost]:
        raise EdgeFsdilError(f"There were too few frames from {quoted(lost)}.", "See the warnings above.")


def _unglobbed(paths: list[Path]) -> list[Path]:
    """A shell puts 10 before 2, with or without regard to punctuation. Any other order is the user's own."""
    names = list(map(str, paths))
    is_a_shells = names in (sorted(names), sorted(names, key=lambda name: re.sub(r"[\W_]", "", name).casefold()))
    is_one_series = len({re.sub(r"\d+", "0", name) for name in names}) == 1
    return sorted(paths, key=lambda path: name_order(str(path))) if is_a_shells and is_one_series else paths


@dataclass
class _Printer:
    """Unless it prints all, a view or a meter gets a line only when its essence has changed."""

    table: StateTable
    as_json: bool
    changes: bool
    prints_all: bool
    is_live: bool

    def show(self, readings: Iterable[Reading], meters: Meters) -> None:
        """Each meter's line follows that of its last view."""
        looks: list[MeterState] = []
        meters.on_look.append(looks.append)
        views_shown, meters_shown, classifiers_seen = dict[str, object](), dict[str, object](), set[str]()
        for reading in readings:
            if reading.classifier not in classifiers_seen:
                classifiers_seen.add(reading.classifier)
                self._warn_if_untaught(reading.classifier)
            essence = self._essence(reading)
            if self.prints_all or views_shown.get(reading.view) != essence:
                views_shown[reading.view] = essence
                emit(reading.as_json()) if self.as_json else say(self._view_line(reading))
            for state in looks:
                if self.prints_all or meters_shown.get(state.reading) != state.essence:
                    meters_shown[state.reading] = state.essence
                    result = state.as_json() | {"source": reading.source}
                    emit(result) if self.as_json else say(f"{self._when(reading)}  {_meter_line(state)}")
            looks.clear()

    def _warn_if_untaught(self, classifier: str) -> None:
        version = self.table.versions.get(classifier)
        if version is None or version.head.linear.is_empty:
            note(f"Warning: {classifier!r} has learned nothing, so all is unknown until `edge-fsdil learn`.")

    def _essence(self, reading: Reading) -> object:
        if self.changes:
            return reading.held
        second = int(time.monotonic()) if len(self.table.setup.views) == 1 else None  # a single view has room to repeat
        return reading.held, reading.reason, reading.version, reading.prediction and reading.prediction.best, second

    def _when(self, reading: Reading) -> str:
        if self.is_live:
            return time.strftime("%H:%M:%S", time.localtime(reading.time))
        return reading.source + ("" if reading.offset is None else f" #{reading.frame} at {reading.offset:.2f} s")

    def _view_line(self, reading: Reading) -> str:
        found, state, figures = reading.prediction, reading.state, ""
        if found:
            best = f"{found.best} {found.confidence:.0%}"
            state = best if reading.held.label == found.best else f"{state} (best: {best})"
            rate = f", camera {reading.camera_fps:g} fps" if reading.camera_fps else ""
            figures = f"  (version {reading.version}, {reading.latency_ms:.0f} ms{rate}{_never_taught(reading)})"
        return f"{self._when(reading)}  {_verdict(self.table, reading.view, state, reading.reason)}{figures}"


def _meter_line(state: MeterState) -> str:
    value = "no value" if state.value is None else f"{state.value:.12g} {state.unit}".rstrip()
    since = time.strftime("held since %F %T: ", time.localtime(state.held_since)) if state.held_since else ""
    why = since + "; it reads ".join(filter(None, (state.reason, state.seen)))
    return f"{state.reading}  {value}" + (f"  ({why})" if state.reason else "")


def _verdict(table: StateTable, view: str, state: str, reason: str | None) -> str:
    """A single view needs no name."""
    words = f"{state}: {reason}" if reason else state
    return words if len(table.setup.views) == 1 else f"{view}  {words}"


def _never_taught(reading: Reading) -> str:
    classes = reading.prediction and reading.prediction.untaught
    return f"; never taught: {quoted(classes, 4)}" if classes else ""


def serve(
    serving: Serving,
    phone: Annotated[
        bool, Option("--phone", help="Serve HTTPS on the network, make a token if there is none, and pair a phone.")
    ] = False,
    pair: Annotated[
        bool, Option("--pair", help="Only print a new pairing code, for the `serve --phone` that runs on this folder.")
    ] = False,
) -> None:
    """`infer` with a web page, an HTTP API and MQTT. Prints each change of state.

    With nothing set up yet, the page leads from a camera to a first lesson.
    """
    from edge_fsdil.web import pairing
    from edge_fsdil.web.server import is_loopback, open_service

    site = SiteFolder(serving.folder, serving.settings)
    if pair:
        listening = pairing.Listening.find(site.path)
        say(*listening.certificate_lines(site.path), *listening.pairing_lines(site.path))
        return
    if phone and serving.host is None and is_loopback(site.setup().config.host):
        site = SiteFolder(serving.folder, serving.settings | {"host": "0.0.0.0"})
    site.start()
    if phone and not site.setup().config.token:  # it is stored, so that a phone stays paired after a restart
        site.set_setting("token", secrets.token_urlsafe(18))
    site = SiteFolder(serving.folder, site.flags)

    def print_news(row: Row) -> None:
        if row.is_news:
            reading = row.reading
            when = time.strftime("%F %T", time.localtime(reading.time))
            verdict = _verdict(service.table, reading.view, reading.state, row.state.reason)
            line = f"{when}  {verdict}  (version {reading.version}{_never_taught(reading)})"
            tell(json.dumps(row.as_json()) if serving.as_json else line)

    def print_meter(state: MeterState) -> None:
        tell(json.dumps(state.as_json()) if serving.as_json else f"{time.strftime('%F %T')}  {_meter_line(state)}")

    with queued_output() as tell, suppress(KeyboardInterrupt), open_service(site) as (service, listening):
        signal.signal(signal.SIGUSR1, lambda *_: Thread(target=service.stop_when_idle, daemon=True).start())
        service.table.on_row.append(print_news)
        service.outputs.meters.on_news.append(print_meter)
        lines = [f"The page is at {listening.address()}", *listening.certificate_lines(site.path)]
        if phone and (sys.stderr.isatty() or not pairing.was_paired(site.path)):  # others may read a log
            with suppress(EdgeFsdilError):  # a full disk must not stop the start
                lines += listening.pairing_lines(site.path)
        if phone:
            lines.append("To pair a phone later, run `edge-fsdil serve --pair` on the same folder.")
        for line in lines:
            log.info("%s", line)
        service.run()
