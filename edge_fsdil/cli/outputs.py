"""events, publish and retire: the history of states, and the broker."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Option

from edge_fsdil import EdgeFsdilError
from edge_fsdil.cli.options import Broker, Csv, Fleet, Where, Which, at_most_one
from edge_fsdil.cli.terminal import emit, note, say, table
from edge_fsdil.core.names import find_name, quoted
from edge_fsdil.outputs.history import Bounds, Change, History, parse_since
from edge_fsdil.outputs.spreadsheet import local_time
from edge_fsdil.outputs.totals import StateTotal, Step, totals_as_csv
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.versions.store import Home

_TIMES = "An age such as 30m, 2h or 7d, a date, or a date and time"
_NOTHING_RECORDED = "No state was recorded in that time. `edge-fsdil serve` records them while it runs."


def events(
    where: Where,
    since: Annotated[str | None, Option(help=f"{_TIMES}. Default: all.")] = None,
    until: Annotated[str | None, Option(help="In the same forms. Default: now.")] = None,
    view: Annotated[str | None, Option(help="One view of the site. Default: all.")] = None,
    totals: Annotated[bool, Option("--totals", help="The time in each state, and the changes into it.")] = False,
    by: Annotated[Step | None, Option(help="Totals for each whole local hour or day.")] = None,
    csv: Csv = False,
) -> None:
    """The changes of state that `serve` has recorded, oldest first."""
    at_most_one(csv=csv, json=where.as_json)
    site = SiteFolder(where.folder, {})
    history = History(site.path)
    if not history.path.exists():
        site.require_started()
    views = dict.fromkeys([*history.views(), *site.setup().views])
    if view is not None:
        view = find_name(view, views, "view")
    bounds = Bounds(0 if since is None else parse_since(since), math.inf if until is None else parse_since(until), view)
    totals = totals or by is not None
    if csv:
        sys.stdout.buffer.writelines(totals_as_csv(history.totals(bounds, by), by) if totals else history.csv(bounds))
    elif where.as_json and by:
        sys.stdout.writelines(f"{json.dumps(vars(total))}\n" for total in history.totals(bounds, by))
    elif where.as_json and totals:
        emit(history.durations(bounds))
    elif where.as_json:
        for change in history.stream(bounds):
            emit(change)
    elif totals:
        _show_totals(history.totals(bounds, by), by)
    else:
        _show_changes(history.stream(bounds), with_view=len(views) > 1)


def _show_changes(changes: Iterable[Change], with_view: bool) -> None:
    change = None
    for change in changes:
        length = _length(change.seconds) + (" so far" if change.ongoing else "")
        if change.pauses:
            length += f", and {_length(change.until - change.time - change.seconds)} not watched"
        view = f"{change.view}  " if with_view else ""
        state = f"{change.state}: {change.reason}" if change.reason else change.state
        say(f"{local_time(change.time)}  {view}{state}  ({length})")
    if change is None:
        note(_NOTHING_RECORDED)


def _show_totals(totals: list[StateTotal], step: Step | None) -> None:
    watched = defaultdict[tuple[str | None, str], float](float)  # seconds, by period and view
    for total in totals:
        watched[total.period, total.view] += total.seconds

    def row(total: StateTotal) -> list[object]:
        share = total.seconds / (watched[total.period, total.view] or 1)
        cells = [total.view, total.name, _length(total.seconds), f"{share:.0%}", total.changes]
        unrecorded = _length(total.unrecorded) if total.unrecorded else None
        return [total.period, *cells, unrecorded] if step else cells

    columns = ["view", "state", "time", "share", "changes"]
    if totals:
        table([step.value, *columns, "unrecorded"] if step else columns, map(row, totals))
    else:
        note(_NOTHING_RECORDED)


def _length(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def publish(which: Which, joining: Fleet) -> None:
    """Offer each classifier's active version, or the named one's, to a fleet. `serve --adopt` adds it to its own."""
    from edge_fsdil.outputs import fleet as fleets
    from edge_fsdil.outputs.device import Device

    site = which.open_site(joining.settings)
    config, homes = site.setup().config, site.homes()
    if not config.mqtt or not config.fleet:
        raise EdgeFsdilError("There is no broker or no fleet to publish to.", "Give --mqtt URL and --fleet NAME.")
    started = [name for name in homes if Home(homes[name]).exists()]
    if not started:
        raise EdgeFsdilError("This site has no classifier to publish yet.", "Teach one first.")
    taught = [name for name in started if Home(homes[name]).active().lessons] or started
    has_failed = False
    for name in [site.choose_classifier(which.classifier)[0]] if which.classifier else taught:
        fleet = fleets.fleet_of(config.fleet, name)
        try:
            done = fleets.publish(config, fleet, homes[name], Device(config, site.path).name)
        except EdgeFsdilError as error:  # the site's other classifiers have fleets of their own
            note(f"Error: {error}")
            has_failed = True
            continue
        words = f"Offered version {done.version} to the fleet {fleet!r}."
        words += f" Taken by {quoted(done.taken_by)}." if done.taken_by else ""
        words += "".join(f" Refused by {device!r}: {reason}" for device, reason in done.refused_by.items())
        words += f" No answer yet from {quoted(done.no_answer)}." if done.no_answer else ""
        which.report(vars(done) | {"fleet": fleet, "classifier": name}, words)
    if has_failed:
        sys.exit(1)


def retire(
    where: Where,
    broker: Broker,
    name: Annotated[str | None, Argument(help="The device's name. Default: that of this site.")] = None,
    force: Annotated[bool, Option("--force", help="Go ahead although the broker shows it as online.")] = False,
) -> None:
    """Remove a device that no longer runs from the broker, and so from Home Assistant."""
    from edge_fsdil.outputs import device as devices

    site = SiteFolder(where.folder, broker.settings | {"name": name})
    config = site.setup().config
    if not config.mqtt:
        raise EdgeFsdilError("There is no broker to remove the device from.", "Give --mqtt URL.")
    device = devices.Device(config, site.path)
    topics = devices.retire(device, force)
    where.report({"name": device.name, "topics": topics}, f"Removed {device.name!r} and its {topics} topics.")
