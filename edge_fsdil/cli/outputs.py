"""events, publish and retire: the history of states, and the broker."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Option

from edge_fsdil import EdgeFsdilError
from edge_fsdil.cli import options
from edge_fsdil.cli.output import emit, note, report, say, table
from edge_fsdil.core.names import find_name, quoted
from edge_fsdil.outputs.history import Change, History, parse_since
from edge_fsdil.outputs.spreadsheet import local_time
from edge_fsdil.outputs.totals import StateTotal, Step, totals_as_csv
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.versions.store import Home

_NOTHING_RECORDED = "No state was recorded in that time. `edge-fsdil serve` records them while it runs."


def events(
    where: options.Where,
    since: Annotated[
        str | None, Option("--since", help="An age such as 30m, 2h or 7d, a date, or a date and time. Default: all.")
    ] = None,
    until: Annotated[str | None, Option("--until", help="In the same forms. Default: now.")] = None,
    view: Annotated[str | None, Option("--view", help="One view of the site. Default: all.")] = None,
    totals: Annotated[bool, Option("--totals", help="The time in each state, and the changes into it.")] = False,
    by: Annotated[Step | None, Option("--by", help="Totals for each whole local hour or day.")] = None,
    as_spreadsheet: Annotated[bool, Option("--csv", help="Print CSV for a spreadsheet.")] = False,
) -> None:
    """The changes of state that `serve` has recorded, oldest first."""
    options.at_most_one(csv=as_spreadsheet or None, json=where.as_json or None)
    site = SiteFolder(where.folder, {})
    if not (history := History(site.path)).path.exists():
        site.require_started()
    if view is not None:
        view = find_name(view, dict.fromkeys([*history.views(), *site.setup().views]), "view")
    query = (None if since is None else parse_since(since), None if until is None else parse_since(until), view)
    if totals and where.as_json and not by:
        emit(history.durations(*query))
    elif totals or by:
        _print_totals(history.totals(*query, by), by, as_spreadsheet, where.as_json)
    elif as_spreadsheet:
        sys.stdout.buffer.writelines(history.csv(*query))
    elif where.as_json:
        for event in history.stream(*query):
            emit(event)
    else:
        _print_changes(history.stream(*query), with_view=not site.setup().is_lone)


def publish(which: options.Which, broker: options.BrokerFlags, fleet: options.Fleet = None) -> None:
    """Offer each classifier's active version, or the named one's, to a fleet. `serve --adopt` adds it to its own."""
    from edge_fsdil.outputs import fleet as fleets
    from edge_fsdil.outputs.device import Device

    site = which.open_site(fleet=fleet, **vars(broker))
    config, homes = site.setup().config, site.homes()
    if not config.mqtt or not config.fleet:
        raise EdgeFsdilError("There is no broker or no fleet to publish to.", "Give --mqtt URL and --fleet NAME.")
    if not (started := [name for name in homes if Home(homes[name]).exists()]):
        raise EdgeFsdilError("This site has no classifier to publish yet.", "Teach one first.")
    taught, failed = [name for name in started if Home(homes[name]).active().lessons] or started, False
    for name in [site.choose_classifier(which.classifier)[0]] if which.classifier else taught:
        its_fleet = fleets.fleet_of(config.fleet, name)
        try:
            done = fleets.publish(config, its_fleet, homes[name], Device.of(config, site.path).name)
        except EdgeFsdilError as error:  # the site's other classifiers have fleets of their own
            note(f"Error: {error}")
            failed = True
            continue
        words = [f"Offered version {done.version} to the fleet {its_fleet!r}."]
        words += [f"Taken by {quoted(done.taken_by)}."] * bool(done.taken_by)
        words += [f"Refused by {device!r}: {reason}" for device, reason in done.refused_by.items()]
        words += [f"No answer yet from {quoted(done.no_answer)}."] * bool(done.no_answer)
        report(vars(done) | {"fleet": its_fleet, "classifier": name}, which.as_json, " ".join(words))
    if failed:
        sys.exit(1)


def retire(
    where: options.Where,
    broker: options.BrokerFlags,
    name: Annotated[str | None, Argument(help="The device's name. Default: that of this site.")] = None,
    force: Annotated[bool, Option("--force", help="Go ahead although the broker shows it as online.")] = False,
) -> None:
    """Remove a device that no longer runs from the broker, and so from Home Assistant."""
    from edge_fsdil.outputs import device as devices

    site = SiteFolder(where.folder, {"name": name, **vars(broker)})
    if not (config := site.setup().config).mqtt:
        raise EdgeFsdilError("There is no broker to remove the device from.", "Give --mqtt URL.")
    topics = devices.retire(device := devices.Device.of(config, site.path), config, force)
    report({"name": device.name, "topics": topics}, where.as_json, f"Removed {device.name!r} and its {topics} topics.")


def _print_changes(changes: Iterable[Change], with_view: bool) -> None:
    event = None
    for event in changes:
        length = _length(event.seconds) + (" so far" if event.ongoing else "")
        length += f", and {_length(event.until - event.time - event.seconds)} not watched" if event.pauses else ""
        state = f"{event.state}: {event.reason}" if event.reason else event.state
        say(f"{local_time(event.time)}  {f'{event.view}  ' if with_view else ''}{state}  ({length})")
    if event is None:
        note(_NOTHING_RECORDED)


def _print_totals(totals: list[StateTotal], step: Step | None, as_spreadsheet: bool, as_json: bool) -> None:
    if as_spreadsheet:
        sys.stdout.buffer.writelines(totals_as_csv(totals, step))
    elif as_json:
        sys.stdout.writelines(f"{json.dumps(vars(total))}\n" for total in totals)
    elif not totals:
        note(_NOTHING_RECORDED)
    else:
        watched, (first, end) = defaultdict[tuple[str | None, str], float](float), (0, None) if step else (1, -1)
        for total in totals:
            watched[total.period, total.view] += total.seconds
        rows = (
            (
                *(total.period, total.view, total.name, _length(total.seconds)),
                f"{total.seconds / (watched[total.period, total.view] or 1):.0%}",
                *(total.changes, _length(total.unrecorded) if total.unrecorded else None),
            )[first:end]
            for total in totals
        )
        table((step.value if step else "", "view", "state", "time", "share", "changes", "unrecorded")[first:end], rows)


def _length(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
