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
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import Thread
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from edge_fsdil import EdgeFsdilError, Reading
from edge_fsdil.cameras.address import CameraAddress
from edge_fsdil.cli import options
from edge_fsdil.cli.output import emit, note, queued_output, say
from edge_fsdil.core.names import name_order, quoted
from edge_fsdil.meters.meters import Meters, MeterState
from edge_fsdil.outputs.spreadsheet import as_csv
from edge_fsdil.pictures.playback import listed_files
from edge_fsdil.pictures.video import is_video
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.watching.frame_loop import FrameLoop
from edge_fsdil.watching.states import Lasted, Row, StateTable, lasted_states, only_changes

_REPEAT_SECONDS = 1.0  # without --json, a lone view's unchanged reading is printed this seldom
_TABLE_FPS = 10  # looks for each second of a video whose camera sets no `fps`

log = logging.getLogger(__name__)


@dataclass
class Watching(options.Engines):
    camera: options.Camera = None
    fps: Annotated[float | None, Option(help="The most looks per second, for cameras that set none.")] = None
    hold: Annotated[float | None, Option(min=0, help="Seconds that a change must last to become the state.")] = None
    skip_unchanged: Annotated[
        float | None,
        Option(min=0, help="Seconds that a still view keeps its result. Default: 30; lone home: 0."),
    ] = None

    @property
    def flags(self) -> dict[str, Any]:
        return vars(self) | super().flags


@dataclass
class Serving(options.BrokerFlags):
    name: Annotated[
        str | None, Option(help="This device in topics and Home Assistant. Default: its host and folder.")
    ] = None
    fleet: options.Fleet = None
    adopt: Annotated[bool | None, Option("--adopt", help="Merge in what is published to the fleet.")] = None
    host: Annotated[
        str | None, Option(help="Default: 127.0.0.1. Any other address needs a token, and serves HTTPS.")
    ] = None
    port: Annotated[int | None, Option(min=0, max=65535, help="Default: 8321.")] = None
    token: Annotated[str | None, Option(help="Other users can see flags; EDGE_FSDIL_TOKEN is safer.")] = None
    unsure_frames: Annotated[int | None, Option(min=0, help="Doubtful frames of a view to ask about. Default: 8.")] = (
        None
    )


def infer(
    watching: Watching,
    where: options.Where,
    paths: Annotated[
        list[Path] | None, Argument(metavar="[PATH]...", help="Pictures, folders or videos. Default: the cameras.")
    ] = None,
    frames: Annotated[int | None, Option(min=1, help="Stop after this many of each camera.")] = None,
    changes: Annotated[bool, Option("--changes", help="Print a view only when its state changes.")] = False,
    as_spreadsheet: Annotated[bool, Option("--csv", help="Print a video's states, with their times, as CSV.")] = False,
) -> None:
    """Classify files or live cameras, following each new version as it becomes active."""
    if paths and watching.camera is not None and SiteFolder(where.folder, {}, needs_view=True).setup().is_lone:
        raise BadParameter("Give paths or --camera, not both.")
    options.at_most_one(csv=as_spreadsheet or None, json=where.as_json or None)
    if as_spreadsheet and not (paths and len(paths) == 1 and is_video(*listed_files(paths)[:1])):
        raise BadParameter("--csv takes one video. For cameras, `events --csv` prints what `serve` has recorded.")
    site, failures = where.open_site(**watching.flags), []
    if not (setup := site.setup()).views:
        setup.view(None)  # says how to add one

    def report_failure(error: EdgeFsdilError) -> None:
        failures.append(error)
        note(f"Error: {error}")

    try:
        with (
            closing(FrameLoop(site, camera=None if setup.is_lone else watching.camera)) as loop,
            closing(Meters(loop.table, is_live=not paths)) as meters,
        ):
            if setup.is_lone and not paths:  # a site goes on without a camera; alone, that would be pointless
                loop.start()
                loop.cameras[setup.view(None).camera].wait_until_open()
            usual_fps = _TABLE_FPS if as_spreadsheet else None
            readings = loop.play(_unglobbed(paths), report_failure, frames, usual_fps) if paths else loop.watch(frames)
            if as_spreadsheet:
                sys.stdout.buffer.writelines(as_csv(Lasted._fields, lasted_states(readings)))
            else:
                printer = _Printer(loop.table, where.as_json, not paths, prints_all=bool(paths or frames or changes))
                readings = printer.with_meters(readings, meters, changes)
                for reading in only_changes(readings) if changes else readings:
                    printer.show(reading)
            if not paths and (lost := loop.unfinished(frames)):
                raise EdgeFsdilError(f"There were too few frames from {quoted(lost)}.", "See the warnings above.")
    except KeyboardInterrupt:
        if paths:  # a camera has no other end, but files were left unread
            note("Stopped before the last file.")
            raise
    if failures:
        sys.exit(1)


def _unglobbed(paths: list[Path]) -> list[Path]:
    """A shell puts 10 before 2, with or without regard to punctuation. Any other order is the user's own."""
    names = list(map(str, paths))
    is_a_shells = names in (sorted(names), sorted(names, key=lambda name: re.sub(r"[\W_]", "", name).casefold()))
    is_one_series = len({re.sub(r"\d+", "0", name) for name in names}) == 1
    return sorted(paths, key=lambda path: name_order(str(path))) if is_a_shells and is_one_series else paths


class _Printer:
    def __init__(self, table: StateTable, as_json: bool, is_live: bool, prints_all: bool) -> None:
        self._table, self._as_json, self._is_live, self._prints_all = table, as_json, is_live, prints_all or as_json
        self._shown: dict[str, tuple[object, float]] = {}
        self._seen: set[str] = set()  # classifiers

    def show(self, reading: Reading) -> None:
        if reading.classifier not in self._seen:
            self._seen.add(reading.classifier)
            if (version := self._table.versions.get(reading.classifier)) is None or version.head.linear.is_empty:
                note(
                    f"Warning: {reading.classifier!r} has learned nothing, so all is unknown until `edge-fsdil learn`."
                )
        essence = reading.held, reading.reason, reading.version, reading.prediction and reading.prediction.best
        before, shown_at = self._shown.get(reading.view, (None, 0.0))
        is_due = self._table.setup.is_lone and time.monotonic() - shown_at > _REPEAT_SECONDS
        if self._prints_all or is_due or essence != before:
            self._shown[reading.view] = essence, time.monotonic()
            emit(reading.as_json()) if self._as_json else say(self._line(reading))

    def with_meters(self, readings: Iterable[Reading], meters: Meters, changes: bool) -> Iterator[Reading]:
        """Prints each meter's line after that of its last view."""
        looks, shown = list[MeterState](), dict[str, object]()
        meters.on_look.append(looks.append)
        for reading in readings:
            yield reading
            for state in looks:
                if (self._prints_all and not changes) or shown.get(state.reading) != state.essence:
                    shown[state.reading], line = state.essence, state.as_json() | {"source": reading.source}
                    emit(line) if self._as_json else say(f"{self._where(reading)}  {_meter_line(state)}")
            looks.clear()

    def _where(self, reading: Reading) -> str:
        if self._is_live:
            return time.strftime("%H:%M:%S", time.localtime(reading.time))
        return reading.source + ("" if reading.offset is None else f" #{reading.frame} at {reading.offset:.2f} s")

    def _line(self, reading: Reading) -> str:
        where = self._where(reading) + ("" if self._table.setup.is_lone else f"  {reading.view}")
        found = reading.prediction
        if found is None:
            return f"{where}  {_with_reason(reading.state, reading.reason)}"
        verdict = f"{found.best} {found.confidence:.0%}"
        verdict = verdict if reading.held.label == found.best else f"{reading.state} (best: {verdict})"
        verdict += f": {reading.reason}" if reading.reason else ""
        rate = f", camera {reading.camera_fps:g} fps" if reading.camera_fps else ""
        untaught = _never_taught(found.untaught)
        return f"{where}  {verdict}  (version {reading.version}, {reading.latency_ms:.0f} ms{rate}{untaught})"


def _meter_line(state: MeterState) -> str:
    value = "no value" if state.value is None else f"{state.value:.12g} {state.unit}".rstrip()
    since = time.strftime("held since %F %T: ", time.localtime(state.held_since)) if state.held_since else ""
    why = since + "; it reads ".join(filter(None, (state.reason, state.seen)))
    return f"{state.reading}  {value}" + (f"  ({why})" if state.reason else "")


def _with_reason(state: str, reason: str | None) -> str:
    return f"{state}: {reason}" if reason else state


def _never_taught(classes: tuple[str, ...]) -> str:
    return f"; never taught: {quoted(classes, 4)}" if classes else ""


def serve(
    watching: Watching,
    serving: Serving,
    where: options.Where,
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

    site = SiteFolder(where.folder, flags := watching.flags | vars(serving))
    if pair:
        listening = pairing.Listening.find(site.path)
        for line in listening.certificate_lines(site.path) + listening.pairing_lines(site.path):
            say(line)
        return
    if phone and serving.host is None and is_loopback(site.setup().config.host):
        site = SiteFolder(where.folder, flags | {"host": "0.0.0.0"})
    if not site.setup().is_lone:
        _start_site(site, watching.camera)
    if phone and not site.setup().config.token:  # it is stored, so that a phone stays paired after a restart
        site.set_setting("token", secrets.token_urlsafe(18))
    site = SiteFolder(where.folder, site.flags)

    def print_news(row: Row) -> None:
        if row.is_news:
            now, view = row.state, "" if service.table.setup.is_lone else f"{row.state.view}  "
            when, state = time.strftime("%F %T", time.localtime(now.time)), _with_reason(now.state, now.reason)
            line = f"{when}  {view}{state}  (version {now.version}{_never_taught(now.untaught)})"
            tell(json.dumps(asdict(now)) if where.as_json else line)

    def print_meter(state: MeterState) -> None:
        tell(json.dumps(state.as_json()) if where.as_json else f"{time.strftime('%F %T')}  {_meter_line(state)}")

    with queued_output() as tell, suppress(KeyboardInterrupt), open_service(site) as (service, listening):
        signal.signal(signal.SIGUSR1, lambda *_: Thread(target=service.stop_when_idle, daemon=True).start())
        service.table.on_row.append(print_news)
        service.outputs.meters.on_news.append(print_meter)
        lines = [f"The page is at {listening.address()}", *listening.certificate_lines(site.path)]
        if phone and (sys.stderr.isatty() or not pairing.was_paired(site.path)):  # others may read a log
            with suppress(EdgeFsdilError):  # a full disk must not stop the start
                lines += listening.pairing_lines(site.path)
        for line in lines + ["To pair a phone later, run `edge-fsdil serve --pair` on the same folder."] * phone:
            log.info("%s", line)
        service.run()


def _start_site(site: SiteFolder, camera: str | None) -> None:
    """Write a first site.toml. A camera given to a new site becomes its first, and may be given at every start."""
    address = None if camera is None else CameraAddress.parse(camera)
    if not site.has_site_file:
        with site.editing():
            pass
    known = [settings.address for settings in site.setup().cameras.values()]
    if address is not None and known and address not in known:
        raise EdgeFsdilError(
            f"The site in {site.path} has other cameras than {address}.",
            "Leave --camera out, and add the camera on the page or in site.toml.",
        )
    if address is not None and not known:
        with site.editing() as (cameras, _):
            cameras["camera"] = {"source": address.target, "fps": 2}
