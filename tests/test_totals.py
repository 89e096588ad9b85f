import cProfile
import pstats
import random
import time
from collections import Counter
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from edge_fsdil.outputs import metrics
from edge_fsdil.outputs.history import Bounds
from edge_fsdil.outputs.totals import Step
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.watching.states import State, StateTable
from edge_fsdil.web import history as routes
from recorded import BERLIN, HOUR, at, history
from sites import write_site


def test_days_and_hours_follow_summer_time_and_leave_out_what_was_not_watched(tmp_path):
    spring, autumn, off = at("2025-03-29 12:00"), at("2025-10-26 00:00"), at("2025-03-31 01:00")
    rows = [("gate", "open", 100, 160), ("gate", "shut", spring, at("2025-03-31 06:00"), (off, off + 2 * HOUR))]
    log = history(tmp_path, [*rows, ("gate", "open", autumn, at("2025-10-27 00:00"))])
    days = log.totals(step=Step.day, zone=BERLIN)
    assert [(each.period, each.state, each.seconds / HOUR, each.changes, each.unrecorded) for each in days] == [
        ("1970-01-01", "open", 1 / 60, 0, 24 * HOUR - 60),
        ("2025-03-29", "shut", 12, 1, 12 * HOUR),
        ("2025-03-30", "shut", 23, 0, 0),
        ("2025-03-31", "shut", 4, 0, 20 * HOUR),
        ("2025-10-26", "open", 25, 1, 0),
    ]
    assert log.totals(Bounds(autumn + 9 * HOUR, autumn + 10 * HOUR), step=Step.day, zone=BERLIN) == days[-1:]
    assert log.totals(Bounds(-1e15, 1e15), step=Step.day, zone=BERLIN) == days
    hours = log.totals(Bounds(autumn + 1.5 * HOUR, autumn + 4 * HOUR), step=Step.hour, zone=BERLIN)
    assert [(each.period[11:], each.seconds, each.until - each.time, each.changes) for each in hours] == [
        ("01:00+02:00", HOUR, HOUR, 0),
        ("02:00+02:00", HOUR, HOUR, 0),
        ("02:00+01:00", HOUR, HOUR, 0),
    ]


@pytest.mark.parametrize(
    ("zone", "day"),
    [("Asia/Kathmandu", "2025-06-01"), ("America/Santiago", "2025-09-06"), ("Pacific/Chatham", "2025-04-05")],
)
def test_totals_equal_a_count_minute_by_minute(tmp_path, zone, day):
    draw, rows, zone = random.Random(zone), [], ZoneInfo(zone)
    since, until = (start := int(at(day, zone))) + 5 * HOUR + 420, start + 50 * HOUR
    for view in ("gate", "bin"):
        now = start
        while now < until + HOUR:
            end = now + 60 * draw.choice([0, 1, 7, 60, 300])
            pauses = [(now + 600, end - 600)] if end - now > HOUR and draw.random() < 0.3 else []
            rows.append((view, draw.choice(["open", "shut", "unknown", "unavailable"]), now, end, *pauses))
            now = end + 60 * draw.choice([0, 0, 0, 90])
    log = history(tmp_path, sorted(rows, key=lambda row: row[2]))
    for step, pattern in ((Step.day, "%F"), (Step.hour, "%F %H:00%z"), (None, "")):
        minutes = range(start - 48 * HOUR, until + 48 * HOUR, 60)
        names = {minute: datetime.fromtimestamp(minute, zone).strftime(pattern).replace(":", "") for minute in minutes}
        asked = range(since, until, 60)
        touched = {names[minute] for minute in asked}
        periods = {minute: name for minute, name in names.items() if (name in touched if step else minute in asked)}
        seconds, changes, last = Counter(), Counter(), {}
        unrecorded = Counter((name, view) for name in periods.values() for view in ("gate", "bin"))
        for view, state, begin, end, *pauses in rows:
            for minute in periods.keys() & range(begin, end, 60):
                if not any(left <= minute < back for left, back in pauses):
                    seconds[periods[minute], view, state] += 60
                    unrecorded[periods[minute], view] -= 1
            if begin in periods and last.get(view, state) != state:
                changes[periods[begin], view, state] += 1
            last[view] = state
        found = {
            ((each.period or "").replace(":", ""), each.view, each.state): (each.seconds, each.changes, each.unrecorded)
            for each in log.totals(Bounds(since, until), step, zone)
        }
        assert found == {
            key: (seconds[key], changes[key], step and 60 * unrecorded[key[:2]]) for key in seconds | changes
        }


@pytest.mark.parametrize("step", [None, Step.hour])
def test_totals_make_no_call_for_each_row(tmp_path, step):
    """A history may have 300,000, over which a loop in Python took up to three times as long."""
    log = history(tmp_path, [("gate", ("open", "shut")[second % 2], second, second + 1) for second in range(20_000)])
    totals = (profile := cProfile.Profile()).runcall(log.totals, step=step, zone=BERLIN)
    assert sum(total.seconds for total in totals) == 20_000 and pstats.Stats(profile).total_calls < 5_000


def test_the_command_and_the_routes(tmp_path, run, monkeypatch):
    site, start = write_site(tmp_path / "site", 0), at("2025-06-01 23:00")
    log = history(site, [("left", "shut", start, start + 60), ("left", "=open", start + 60, start + 400 * HOUR)])
    events = ("events", "--site", site, "--totals")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Europe/Berlin")
        time.tzset()
        sheet, lines = run(*events, "--by", "day", "--csv").out, run(*events, "--by", "day", "--json").lines
        shown = run(*events, "--by", "hour").out.splitlines()
    time.tzset()
    assert sheet.splitlines()[:2] == [
        "\ufeffperiod,view,state,seconds,changes,unrecorded",
        "2025-06-01,left,'=open,3540.0,1,82800.0",
    ]
    assert shown[1].split() == "2025-06-01 23:00+02:00 left =open 59 min 0 s 98% 1 –".split() and len(shown) == 402
    assert run(*events, "--json").json == {"left": {"shut": 60, "=open": 400 * HOUR - 60}}

    (app := FastAPI()).include_router(routes.routes)
    app.state.service = SimpleNamespace(table=StateTable(SiteFolder(site, {})), outputs=SimpleNamespace(history=log))
    query = {"since": "0", "by": "day", "zone": "Europe/Berlin"}
    assert TestClient(app).get("/totals", params=query).json() == lines
    assert TestClient(app).get("/totals.csv", params=query).content.decode() == sheet


def test_the_counters_of_seconds_and_changes(home, tmp_path, monkeypatch):
    table, clock = StateTable(SiteFolder(write_site(tmp_path / "site", 0, home), {})), SimpleNamespace()
    counters, clock.monotonic, clock.time = metrics.Metrics(table), lambda: 0, time.time
    monkeypatch.setattr(metrics, "time", clock)

    def counted():
        text = counters.text([], [], False, None).decode()
        families = (each for each in text_string_to_metric_families(text) if each.name.startswith("edge_fsdil_state_"))
        own = ([each for each in family.samples if each.labels["view"] == "left"] for family in families)
        return [{each.labels["state"]: each.value for each in samples} for samples in own]

    zeros = dict.fromkeys(["red", "green", "blue", "unknown", "unavailable"], 0)
    assert counted() == [zeros, zeros]
    for now, label in [(10, "red"), (12, "red"), (15, None), (16, "red")]:
        clock.monotonic = lambda now=now: now
        table.record(replace(table.unavailable(table.setup.views["left"]), held=State(label)))
    clock.monotonic = lambda: 20
    assert counted() == counted() == [zeros | {"red": 9, "unknown": 1}, zeros | {"red": 1, "unknown": 1}]
