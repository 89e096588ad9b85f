import csv
import io
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

from camera import wait_for
from edge_fsdil import EdgeFsdilError
from edge_fsdil.outputs import recorder as event_recorder
from edge_fsdil.outputs.history import VIEWS, Bounds, Change, History, parse_since
from edge_fsdil.outputs.recorder import Recorder

DAY = 86_400


def event(state, at, view="gate"):
    label = None if state in ("unknown", "unavailable") else state
    return Change(at, at, view, "yard", "gates", state, label, state != "unavailable", 0.9 if label else None, 1)


def record(log, events, days=30, megabytes=50):
    recorder = Recorder(log, days, megabytes)
    for one in events:
        recorder.record(one)
    recorder.close()


def states(log, limit=-1, **query):
    return [found.state for found in log.events(Bounds(**query), limit)]


@contextmanager
def full_disk():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(event_recorder, "_BATCH_SECONDS", 0.01)
    monkeypatch.setattr(event_recorder, "_RETRY_SECONDS", 0.05)
    (folder := tmp_path / "site ?#% 夜").mkdir()
    return History(folder)


def test_a_timeline_and_the_time_in_each_state(log):
    assert (log.events(), log.durations(), list(log.path.parent.iterdir())) == ([], {}, [])
    start = float(int(time.time()) - 1000)
    changes = [("closed", 0), ("open", 100), ("unavailable", 130), ("closed", 200)]
    record(log, [*(event(state, start + at) for state, at in changes), event("full", start, "bin")])

    assert states(log, view="gate") == ["closed", "open", "unavailable", "closed"]
    assert states(log, view="gate", since=start + 110, until=start + 150) == ["open", "unavailable"]
    assert states(log, view="gate", limit=2) == ["unavailable", "closed"]
    assert log.durations(Bounds(start + 40, start + 300)) == {
        "gate": {"closed": 160, "open": 30, "unavailable": 70},
        "bin": {"full": 260},
    }
    assert not any(found.ongoing for found in log.events()) and log.events(Bounds(since=time.time() + 1)) == []
    assert all(path.stat().st_mode & 0o077 == 0 for path in log.path.parent.iterdir())


def test_time_without_a_process_belongs_to_no_state(log):
    program = (
        "import pathlib, sys, time; from edge_fsdil.outputs.recorder import *;"
        "recorder = Recorder(History(pathlib.Path(sys.argv[1])), 30, 50);"
        "recorder.record(Change(time.time() - 100, 0, 'gate', 'yard', 'gates', 'open', 'open', True, 1, 1));"
        "time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", program, log.path.parent]) as process:
        try:
            assert wait_for(log.events)[0].ongoing
            with closing(log.connect()) as database:
                quiet = time.time() + 1  # no change since, and no heartbeat
                wait_for(lambda: log.last_alive(database) > quiet, 20)
        finally:
            process.kill()
    killed = time.time()
    (cut_off,) = log.events()
    assert not cut_off.ongoing and quiet <= cut_off.until <= killed

    record(log, [event("open", back := time.time() + 1)])
    assert [(found.time, found.pauses) for found in log.events()] == [(cut_off.time, ((cut_off.until, back),))]


def test_a_restart_is_no_change(log):
    start = float(int(time.time()) - 1000)
    record(log, [event("open", start)])
    with closing(log.connect()) as database, database:
        database.execute("UPDATE events SET until = time + 100")
    record(log, [event("open", start + 135), event("closed", start + 200)])
    assert [(found.state, found.seconds) for found in log.events(Bounds(until=start + 150))] == [("open", 165)]
    assert log.durations(Bounds(start + 110, start + 210)) == {"gate": {"open": 65, "closed": 10}}


@pytest.mark.parametrize("shifts", [(0, 40 * DAY, 0), (1e5 - time.time(), 0, 0), (0, -400 * DAY, 400 * DAY)])
def test_a_wrong_clock_loses_no_row_and_adds_no_time(log, monkeypatch, shifts):
    real, expected = time.time, ["first"]
    record(log, [event("first", real())])
    monkeypatch.setattr(time, "time", lambda: real() + shifts[0])
    recorder = Recorder(log, 30, 50)
    for number, shift in enumerate(shifts):
        monkeypatch.setattr(time, "time", lambda shift=shift: real() + shift)
        expected.append(f"state {number}")
        recorder.record(event(expected[-1], time.time()))
        wait_for(lambda: expected[-1] in states(log))
    recorder.close()
    assert states(log) == expected and sum(log.durations()["gate"].values()) < 600


def test_a_history_of_format_1_opens_whole(log):
    now = float(int(time.time()))
    rows = [
        (now - 40 * DAY, now - 35 * DAY, "gate", "yard", "gates", "open", "open", 1, 0.9, 1),
        (now - 35 * DAY, now - 50, "gate", "yard", "gates", "unavailable", None, 0, None, 1),
        (now - 60, now - 50, "007", "yard", "bays", "unknown", "unknown", 1, 0.8, 2),
        (now - 50, None, "gate", "yard", "gates", "unknown", None, 1, None, 3),
    ]
    with closing(sqlite3.connect(log.path)) as database, database:
        database.executescript(f"""
            PRAGMA auto_vacuum = FULL;
            CREATE TABLE events (
                id INTEGER PRIMARY KEY, time REAL NOT NULL, until REAL, view TEXT NOT NULL, camera TEXT NOT NULL,
                classifier TEXT NOT NULL, state TEXT NOT NULL, label TEXT, available INTEGER NOT NULL, confidence REAL,
                version INTEGER
            );
            CREATE INDEX events_by_end ON events (until);
            CREATE INDEX events_by_view ON events (view, until);
            CREATE TABLE heartbeat (time REAL NOT NULL);
            INSERT INTO heartbeat VALUES ({now - 20});
            PRAGMA user_version = 1;
        """)
        database.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
    expected = [Change(start, end or now - 20, *rest) for start, end, *rest in rows]
    assert log.events() == expected
    record(log, [event("closed", now)])
    assert log.events()[:-1] == expected[1:], "they go on ageing as they did"


def test_the_history_is_bounded_in_age_and_size(log):
    now = time.time()
    record(log, [event("a", now - 9 * DAY), event("b", now - 8 * DAY), event("c", now - DAY)], days=7)
    assert states(log) == ["a", "b", "c"], "the clock alone makes no row old"
    with closing(log.connect()) as database, database:
        database.execute("UPDATE heartbeat SET uptime = ?", (8 * DAY,))
    record(log, [], days=7)
    assert states(log) == ["b", "c"], "a state is kept while any of it lies within the limit"
    record(log, [event(f"state {number % 9}", now + number / 1e6) for number in range(6_000)], megabytes=0.2)
    assert 150_000 < log.path.stat().st_size <= 200_000 and states(log)[-1] == "state 5"
    record(log, [event("open", now)], days=0)
    assert not log.path.exists()


def test_views_and_classes_keep_their_own_past_under_new_names(log):
    recorder, start = Recorder(log, 30, 50), time.time() - 100
    recorder.follow(VIEWS, {"gate": "left", "door": "right"}, {})
    recorder.follow("gates", {"open": "0", "closed": "1"}, {})
    for one in (event("open", start), event("closed", start, "door")):
        recorder.record(one)
    recorder.end("door")
    recorder.follow(VIEWS, {"gate": "left"}, {})
    recorder.follow(VIEWS, {"door": "moved"}, {"gate": "door"})
    recorder.follow("gates", {"ajar": "0", "closed": "1"}, {})
    recorder.record(event("ajar", start + 60, "door"))
    recorder.close()
    assert [(found.view, found.state) for found in log.events()] == [("door", "ajar"), ("door (removed, 2)", "closed")]
    recorder = Recorder(log, 30, 50)
    recorder.follow(VIEWS, {"renamed while stopped": "moved"}, {})
    recorder.close()
    assert states(log, view="renamed while stopped") == ["ajar"]


@pytest.mark.parametrize("offset", [0, 8192])
def test_a_damaged_file_is_set_aside(log, notices, offset):
    record(log, [event("open", time.time())])
    with log.path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 8192)
    with pytest.raises(EdgeFsdilError, match="sets the damaged file aside"):
        log.events()
    recorder = Recorder(log, 30, 50)
    recorder.record(event("closed", time.time()))
    wait_for(lambda: "damaged" in notices.text and states(log) == ["closed"])
    log.path.unlink()
    recorder.record(event("open", time.time()))
    wait_for(lambda: states(log)[-1:] == ["open"])
    recorder.close()
    first = log.path.with_suffix(".damaged").read_bytes()
    log.path.write_bytes(b"second" * 2_000)
    recorder = Recorder(log, 30, 50)
    wait_for(log.path.with_suffix(".damaged-2").exists)
    recorder.close()
    assert log.path.with_suffix(".damaged").read_bytes() == first and len(first) > 8192


def test_changes_wait_out_a_disk_that_takes_nothing(log, notices):
    record(log, [event("first", time.time())])
    with full_disk():
        recorder = Recorder(log, 30, 50)
        for state in ("open", "closed"):
            recorder.record(event(state, time.time()))
        wait_for(lambda: "Cannot write the history" in notices.text)
        assert states(log) == ["first"]
    wait_for(lambda: states(log) == ["first", "open", "closed"])
    recorder.close()


def test_a_reader_on_a_full_disk_is_told_to_free_space(log):
    log.path.touch()  # as a first start on that disk leaves it
    with full_disk(), pytest.raises(EdgeFsdilError, match="Free some space"):
        log.events()


def test_a_stuck_disk_holds_up_no_caller_and_fills_no_memory(log, monkeypatch):
    monkeypatch.setattr(event_recorder, "_MOST_WAITING", 100)
    record(log, [event("first", time.time())])
    other = sqlite3.connect(log.path)
    other.execute("BEGIN EXCLUSIVE")
    recorder = Recorder(log, 30, 50)
    for number in range(1_000):
        recorder.record(event(str(number), time.time()))
    assert len(recorder._waiting) <= 100
    other.close()
    recorder.close()
    assert states(log)[-1] == "999"


def test_a_second_process_does_not_mix_in_its_states(log, notices):
    first = Recorder(log, 30, 50)
    first.record(event("open", time.time()))
    wait_for(log.events)
    record(log, [event("closed", time.time())])
    assert [(found.state, found.ongoing) for found in log.events()] == [("open", True)]
    assert "another process" in notices.text
    first.close()


def test_names_stay_text_in_a_spreadsheet(log):
    at_risk = ["=1+1", "＝A1", "+x", "-x", "@x", "007", "1-2", "1e5", "50%", "Mar-1", "3 pm", "TRUE", "'x", "#N/A"]
    harmless = ["open", 'a,"b"', "夜", "bay-01", "1st floor", "E1", "may"]
    record(log, [event(name, time.time(), view=name) for name in at_risk + harmless])
    content = b"".join(log.csv(zone=timezone(timedelta(hours=2))))
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    assert content.startswith(b"\xef\xbb\xbffrom,") and rows[0]["from"].endswith("+02:00")
    assert datetime.fromisoformat(rows[0]["from"]).timestamp() == pytest.approx(log.events()[0].time, abs=1)
    expected = [f"'{name}" for name in at_risk] + harmless
    assert [row["state"] for row in rows] == [row["view"] for row in rows] == expected


def test_times_as_people_write_them():
    assert parse_since(" 2H ") == pytest.approx(time.time() - 7_200, abs=60)
    assert parse_since("2025-06-30T08:00:00Z") == parse_since("1751270400") == 1_751_270_400
    assert parse_since("2025-06-30 08:00") - parse_since("2025-06-30") == 8 * 3_600
    for text in ("30", "nan", "-1h", "soon"):
        with pytest.raises(EdgeFsdilError, match="not a time"):
            parse_since(text)


def test_a_new_reason_is_a_row_but_no_change(log):
    start = float(int(time.time()) - 1000)
    reasons = enumerate(["too dark", "too dark", "too close to call"], 1)
    record(log, [event("open", start), *(replace(event("unknown", start + at), reason=why) for at, why in reasons)])
    assert [found.reason for found in log.events()] == [None, "too dark", "too close to call"]
    assert b",too dark\r\n" in b"".join(log.csv()) and [total.changes for total in log.totals()] == [0, 1]
