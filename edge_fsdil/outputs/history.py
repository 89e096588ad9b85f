"""Reading the history, which has a row for each change of a view's state. It holds no pictures."""

import fcntl
import json
import math
import os
import re
import sqlite3
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.names import name_order
from edge_fsdil.outputs.spreadsheet import as_csv, local_time
from edge_fsdil.outputs.totals import Kind, StateTotal, Step, Stretches, add_up, whole_periods
from edge_fsdil.watching.states import State

VIEWS = ""  # the scope of views' names; that of a class's name is its classifier
HEARTBEAT_SECONDS = 30  # how often the recorder syncs that it is alive; more often would wear out an SD card
PULSE = struct.Struct("<dd")  # the last heartbeat, and a later time. It is not synced, and so outlasts only a crash
_MIGRATIONS = [  # each leads to the next format
    """
    CREATE TABLE events (time, until, view, camera, classifier, label, available, confidence, version);
    CREATE TABLE heartbeat (time REAL NOT NULL);
    INSERT INTO heartbeat VALUES (0);
    """,
    # `view` and `label` are ids of names. `uptime` counts the seconds recorded; a row has that at its end.
    """
    ALTER TABLE heartbeat ADD uptime REAL NOT NULL DEFAULT 0;
    CREATE TABLE names (id INTEGER PRIMARY KEY, scope TEXT, name TEXT, mark TEXT, UNIQUE (scope, name));
    INSERT INTO names (scope, name)
        SELECT '', view FROM events UNION SELECT classifier, label FROM events WHERE label NOT NULL;
    ALTER TABLE events RENAME TO old;
    CREATE TABLE events (
        id INTEGER PRIMARY KEY, time REAL NOT NULL, until REAL, view INTEGER NOT NULL, camera TEXT, classifier TEXT,
        label INTEGER, available INTEGER, confidence REAL, version INTEGER, uptime REAL, pauses TEXT
    );
    INSERT INTO events SELECT
        rowid, time, until, (SELECT id FROM names WHERE scope = '' AND name = view), camera, classifier,
        (SELECT id FROM names WHERE scope = classifier AND name = label), available, confidence, version,
        min(until - (SELECT time FROM heartbeat), 0), NULL FROM old;
    DROP TABLE old;
    CREATE INDEX events_by_end ON events (until);
    CREATE INDEX events_by_view ON events (view);
    CREATE TABLE outbox (receiver TEXT, change TEXT, body BLOB, UNIQUE (receiver, change));
    """,
    "ALTER TABLE events ADD reason TEXT;",
]
# Columns. A state that has not ended is known to have lasted up to `:end`.
_WHEN = "id, pauses, time, coalesce(until, max(time, :end))"
_DETAILS = """
    (SELECT name FROM names WHERE names.id = view), camera, classifier, (SELECT name FROM names WHERE names.id = label),
    available, confidence, version, until IS NULL AND :is_live, reason
"""
_IDS = 1 << 26  # more names than a history will hold
# A code for the view and its state, and whether that is a change: a first row is none, nor is one for a new reason.
_NUMBERS = f"""view * {_IDS} + coalesce(label + 1, available), (
    SELECT label IS NOT events.label OR available != events.available FROM events AS earlier
    WHERE view = events.view AND id < events.id ORDER BY id DESC LIMIT 1
) IS 1"""
_PAGE_ROWS = 5_000  # a reader holds up the recorder only while it fetches one page
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


@dataclass(frozen=True)
class Change:
    """A view entered a state at `time`, and was seen in it up to `until`. Both are Unix seconds."""

    time: float
    until: float
    view: str
    camera: str
    classifier: str
    state: str
    label: str | None
    available: bool
    confidence: float | None
    version: int | None
    ongoing: bool = False
    pauses: tuple[tuple[float, float], ...] = ()  # from when to when it was not watched, and found unchanged after
    reason: str | None = None  # why it is unknown or unavailable

    @property
    def seconds(self) -> float:
        """For which it was seen."""
        return self.until - self.time - sum(back - left for left, back in self.pauses)


class Bounds(NamedTuple):
    """Which of the history is wanted. That begins with the states that were in force at `since`."""

    since: float = 0
    until: float = math.inf
    view: str | None = None  # None: all


ALL = Bounds()


class History:
    """Reads the history of a home or a site, whether or not it is running. Safe across threads."""

    def __init__(self, folder: Path) -> None:
        self.path, self.lock_path = folder / "events.sqlite", folder / ".events.lock"
        self.pulse_path = folder / ".events.pulse"

    def events(self, bounds: Bounds = ALL, limit: int = -1) -> list[Change]:
        """Oldest first. A limit keeps the newest."""
        newest = self._rows(f"{_WHEN}, {_DETAILS}", bounds, f"ORDER BY id DESC LIMIT {limit:d}")
        return [_change(row) for row in reversed(newest)]

    def stream(self, bounds: Bounds = ALL) -> Iterator[Change]:
        """All of them, without holding them in memory."""
        return (_change(row) for page in self._pages(_DETAILS, bounds) for row in page)

    def stretches(self, bounds: Bounds) -> Stretches:
        """Cut to the bounds. Only numbers are fetched, which is several times quicker than `stream`."""
        parts = [np.empty((0, 4))]
        for page in self._pages(_NUMBERS, bounds):
            rows = [row[2:] for row in page if not row[1]]
            for _, pauses, start, end, code, is_change in (row for row in page if row[1]):
                edges = [start, *chain(*json.loads(pauses)), end]
                rows += [(edges[at], edges[at + 1], code, is_change and not at) for at in range(0, len(edges), 2)]
            parts.append(np.array(rows, float))
        times, ends, codes, are_changes = np.concatenate(parts).T
        are_changes = (are_changes > 0) & (bounds.since <= times) & (times < bounds.until)
        times, ends = np.maximum(times, bounds.since), np.minimum(ends, bounds.until)
        counts, names = (times < ends) | are_changes, dict(self._select("SELECT id, name FROM names"))
        codes, places = np.unique(codes[counts], return_inverse=True)
        found = [_kind(int(code), names) for code in codes]
        order = sorted(range(len(found)), key=lambda at: (name_order(found[at].view), name_order(found[at].state)))
        own = np.argsort(order)[places]
        return Stretches([found[at] for at in order], own, times[counts], ends[counts], are_changes[counts])

    def totals(self, bounds: Bounds = ALL, step: Step | None = None, zone: tzinfo | None = None) -> list[StateTotal]:
        """Hours and days are whole ones, of the `zone` or else of this device."""
        if step:
            bounds = Bounds(*whole_periods(bounds.since, bounds.until, step, zone), bounds.view)
        return add_up(self.stretches(bounds), step, zone)

    def durations(self, bounds: Bounds = ALL) -> dict[str, dict[str, float]]:
        """Seconds by view and state."""
        found: dict[str, dict[str, float]] = {}
        for total in self.totals(bounds):
            found.setdefault(total.view, {})[total.name] = total.seconds
        return found

    def csv(self, bounds: Bounds = ALL, zone: tzinfo | None = None) -> Iterator[bytes]:
        def row(each: Change) -> list[object]:
            when = [local_time(each.time, zone), local_time(each.until, zone), round(each.seconds, 1)]
            confidence = each.confidence and round(each.confidence, 4)
            return [*when, each.view, each.camera, each.classifier, each.state, confidence, each.version, each.reason]

        columns = "from", "to", "seconds", "view", "camera", "classifier", "state", "confidence", "version", "reason"
        return as_csv(columns, map(row, self.stream(bounds)))

    def views(self) -> list[str]:
        """Also those that were removed."""
        query = "SELECT name FROM names WHERE scope = '' AND EXISTS (SELECT 1 FROM events WHERE view = names.id)"
        return [name for (name,) in self._select(query)]

    def beginning(self, since: float, until: float) -> float:
        """When the first state within those bounds began, or else `since`."""
        rows = self._rows("coalesce(min(time), :since)", Bounds(since, until))
        return max(rows[0][0], since) if rows else since

    def owed(self, receiver: str) -> list[tuple[str, bytes]]:
        """The id and the body of each change that a webhook has yet to get, oldest first."""
        return self._select("SELECT change, body FROM outbox WHERE receiver = :key ORDER BY rowid", key=receiver)

    def connect(self) -> sqlite3.Connection:
        """For reading and writing, since a reader may be the one to finish what a power cut interrupted."""
        database = sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=rw", uri=True, timeout=10)
        database.execute("PRAGMA temp_store = MEMORY")
        return database

    def last_alive(self, database: sqlite3.Connection) -> float:
        """Up to when the recorder is known to have run, with every change on the disk."""
        (heartbeat,) = database.execute("SELECT time FROM heartbeat").fetchone()
        with suppress(OSError, struct.error):
            since, pulse = PULSE.unpack(self.pulse_path.read_bytes())
            return float(pulse if since == heartbeat else heartbeat)
        return float(heartbeat)

    def upgrade(self, database: sqlite3.Connection) -> None:
        """To the newest format, whole or not at all."""
        while (found := database.execute("PRAGMA user_version").fetchone()[0]) < len(_MIGRATIONS):
            try:
                if not found:
                    database.execute("PRAGMA auto_vacuum = FULL")
                database.executescript(f"BEGIN IMMEDIATE; {_MIGRATIONS[found]} PRAGMA user_version = {found + 1}; END")
            except sqlite3.OperationalError:
                database.rollback()
                if database.execute("PRAGMA user_version").fetchone()[0] == found:  # or another was quicker
                    raise
        if found > len(_MIGRATIONS):
            raise EdgeFsdilError(f"{self.path} was written by a newer release.", "Upgrade edge-fsdil.")

    def _pages(self, columns: str, bounds: Bounds) -> Iterator[list[Any]]:
        last, columns = 0, f"{_WHEN}, {columns}"
        while page := self._rows(columns, bounds, f"AND id > {last} ORDER BY id LIMIT {_PAGE_ROWS}"):
            yield page
            last = page[-1][0]

    def _rows(self, columns: str, bounds: Bounds, rest: str = "") -> list[Any]:
        """Of the states that overlap those bounds."""
        own = "" if bounds.view is None else "view = (SELECT id FROM names WHERE scope = '' AND name = :view) AND"
        overlaps = "(until IS NULL AND :end >= :since OR until > :since) AND time <= :until"
        return self._select(f"SELECT {columns} FROM events WHERE {own} {overlaps} {rest}", **bounds._asdict())

    def _select(self, query: str, **values: object) -> list[Any]:
        try:
            if not self.path.exists():
                return []
            with closing(self.connect()) as database:
                self.upgrade(database)
                alive, now = self.last_alive(database), time.time()
                is_live = 0 <= now - alive < 2 * HEARTBEAT_SECONDS and self._is_being_recorded()
                values |= {"end": now if is_live else alive, "is_live": is_live}
                return database.execute(query, values).fetchall()
        except (sqlite3.Error, OSError) as error:
            cause = f"Cannot read the history in {self.path}: {summarize(error)}."
            raise EdgeFsdilError(cause, self._cure_for(error)) from error

    def _cure_for(self, error: Exception) -> str:
        if is_damage(error):
            return "Start `serve` again, which sets the damaged file aside and begins a new one."
        if "locked" in str(error):
            return "Close the program that holds it, such as a database browser, and try again."
        if not all(os.access(each, os.R_OK | os.W_OK) for each in (self.path, self.path.parent)):
            return "Run as the user who owns it, and try again."
        return "Free some space or check the disk, and try again."  # SQLite has the same words for many reasons

    def _is_being_recorded(self) -> bool:
        with suppress(FileNotFoundError), self.lock_path.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


def _change(row: Sequence[Any]) -> Change:
    _, pauses, start, end, view, camera, classifier, label, available, confidence, version, ongoing, reason = row
    state, pauses = State(label, available).name, tuple(map(tuple, json.loads(pauses))) if pauses else ()
    available, ongoing = bool(available), bool(ongoing)
    return Change(
        start, end, view, camera, classifier, state, label, available, confidence, version, ongoing, pauses, reason
    )


def _kind(code: int, names: dict[int, str]) -> Kind:
    view, state = divmod(code, _IDS)
    label = names[state - 1] if state > 1 else None
    return Kind(names[view], State(label, state > 0).name, label, state > 0)


def is_damage(error: BaseException) -> bool:
    """A full disk, a lock or a missing permission raises a subclass."""
    return type(error) is sqlite3.DatabaseError


def parse_since(text: str) -> float:
    """Unix seconds from an age such as `2h`, from a date or a time in ISO form, or from Unix seconds."""
    text = text.strip()
    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.lower()):
        return time.time() - float(age[1]) * _UNIT_SECONDS[age[2]]
    if re.fullmatch(r"0|\d{9,10}(\.\d+)?", text):  # a shorter number is an age that lacks its unit
        return float(text)
    try:
        return datetime.fromisoformat(text.upper().replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        raise EdgeFsdilError(
            f"{text!r} is not a time.",
            "Give an age such as 30m, 2h or 7d, a date such as 2025-06-30, or a time such as '2025-06-30 08:00'.",
        ) from None
