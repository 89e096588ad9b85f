"""Reading the history, which has a row for each change of a view's state. It holds no pictures."""

import fcntl
import json
import os
import re
import sqlite3
import struct
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.names import name_order
from edge_fsdil.outputs.spreadsheet import as_csv, local_time
from edge_fsdil.outputs.totals import Kind, StateTotal, Step, Stretches, add_up, whole_periods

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
_NAME = "(SELECT name FROM names WHERE names.id = {})"
_STATE = f"coalesce({_NAME.format('label')}, CASE WHEN available THEN 'unknown' ELSE 'unavailable' END)"

_IDS = 1 << 26  # more names than a history will hold, so that one number can stand for a view and a state
_PAGE_ROWS = 5_000  # a reader holds up the recorder only while it fetches one page
_OVERLAPPING = "(until IS NULL AND :end >= :since OR until > :since) AND time <= :until"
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

    def stretches(self, since: float = 0, until: float = float("inf")) -> list[tuple[float, float]]:
        """From when to when it was seen, within those bounds."""
        edges = [self.time, *chain(*self.pauses), self.until]
        clipped = ((max(start, since), min(end, until)) for start, end in zip(edges[::2], edges[1::2], strict=True))
        return [(start, end) for start, end in clipped if start <= end]

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.stretches())


class History:
    """Reads the history of a home or a site, whether or not it is running. Safe across threads."""

    def __init__(self, folder: Path) -> None:
        self.path, self.lock_path = folder / "events.sqlite", folder / ".events.lock"
        self.pulse_path = folder / ".events.pulse"

    def events(
        self, since: float | None = None, until: float | None = None, view: str | None = None, limit: int | None = None
    ) -> list[Change]:
        """Oldest first, beginning with the states that were in force at `since`. A limit keeps the newest."""
        if limit is None:
            return list(self.stream(since, until, view))
        return [event for _, event in reversed(self._fetch(f"ORDER BY id DESC LIMIT {limit:d}", since, until, view))]

    def stream(
        self, since: float | None = None, until: float | None = None, view: str | None = None
    ) -> Iterator[Change]:
        """The same events, without holding them all in memory."""
        last = 0
        while page := self._fetch(f"AND id > {last} ORDER BY id LIMIT {_PAGE_ROWS}", since, until, view):
            yield from (event for _, event in page)
            last = page[-1][0]

    def totals(
        self,
        since: float | None = None,
        until: float | None = None,
        view: str | None = None,
        step: Step | None = None,
        zone: tzinfo | None = None,
    ) -> list[StateTotal]:
        """Hours and days are whole ones, of the `zone` or else of this device."""
        since, until = since or 0, float("inf") if until is None else until
        since, until = whole_periods(since, until, step, zone) if step else (since, until)
        return add_up(*self._stretches(since, until, view), since, until, step, zone)

    def durations(
        self, since: float | None = None, until: float | None = None, view: str | None = None
    ) -> dict[str, dict[str, float]]:
        """Seconds by view and state."""
        found: dict[str, dict[str, float]] = {}
        for total in self.totals(since, until, view):
            found.setdefault(total.view, {})[total.name] = total.seconds
        return found

    def csv(
        self,
        since: float | None = None,
        until: float | None = None,
        view: str | None = None,
        zone: tzinfo | None = None,
    ) -> Iterator[bytes]:
        rows = (
            (
                *(local_time(event.time, zone), local_time(event.until, zone), round(event.seconds, 1)),
                *(event.view, event.camera, event.classifier, event.state),
                *(event.confidence and round(event.confidence, 4), event.version, event.reason),
            )
            for event in self.stream(since, until, view)
        )
        columns = "from", "to", "seconds", "view", "camera", "classifier", "state", "confidence", "version", "reason"
        return as_csv(columns, rows)

    def views(self) -> list[str]:
        """Also those that were removed."""
        query = "SELECT name FROM names WHERE scope = '' AND EXISTS (SELECT 1 FROM events WHERE view = names.id)"
        return [name for (name,) in self._select(query, None, None, None)[0]]

    def beginning(self, since: float, until: float) -> float:
        """When the first state within those bounds began, or else `since`."""
        rows = self._select("SELECT coalesce(min(time), :since) FROM events WHERE {}", since, until, None)[0]
        return max(rows[0][0], since) if rows else since

    def owed(self, receiver: str) -> list[tuple[str, bytes]]:
        """The id and the body of each change that a webhook has yet to get, oldest first."""
        with self._reading() as database:
            query = "SELECT change, body FROM outbox WHERE receiver = ? ORDER BY rowid"
            return database.execute(query, (receiver,)).fetchall() if database else []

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

    def _stretches(self, since: float | None, until: float, view: str | None) -> tuple[list[Kind], Stretches]:
        """Only numbers are fetched, which is several times quicker than `stream`.

        A view's first row is no change, and nor is one that repeats the state before it for another reason.
        """
        query = f"""
            SELECT view * {_IDS} + coalesce(label + 1, available), time, coalesce(until, max(time, :end)), (
                SELECT label IS NOT events.label OR available != events.available FROM events AS earlier
                WHERE view = events.view AND id < events.id ORDER BY id DESC LIMIT 1
            ) IS 1, id, pauses FROM events WHERE {{}}
        """
        parts, last = [np.empty((0, 4))], 0
        while page := self._select(f"{query} AND id > {last} ORDER BY id LIMIT {_PAGE_ROWS}", since, until, view)[0]:
            rows, last = [row[:4] for row in page if not row[5]], page[-1][4]
            for code, start, end, is_change, _, pauses in (row for row in page if row[5]):
                edges = [start, *chain(*json.loads(pauses)), end]
                rows += [(code, *edges[at : at + 2], is_change and not at) for at in range(0, len(edges), 2)]
            parts.append(np.array(rows, float))
        codes, times, ends, are_changes = np.concatenate(parts).T
        names = dict(self._select("SELECT id, name FROM names", None, None, None)[0])

        def kind_of(code: float) -> Kind:
            view, state = divmod(int(code), _IDS)
            label = names[state - 1] if state > 1 else None
            return Kind(names[view], label or ("unknown" if state else "unavailable"), label, state > 0)

        codes, places = np.unique(codes, return_inverse=True)
        kinds = sorted(map(kind_of, codes), key=lambda kind: (name_order(kind.view), name_order(kind.state)))
        ranks = {kind: rank for rank, kind in enumerate(kinds)}
        own = np.array([ranks[kind_of(code)] for code in codes], int)[places]
        return kinds, Stretches(own, times, ends, are_changes > 0)

    def _fetch(
        self, order: str, since: float | None, until: float | None, view: str | None
    ) -> list[tuple[int, Change]]:
        query = f"""
            SELECT id, time, until, pauses, available, {_NAME.format("view")}, camera, classifier, {_STATE},
            {_NAME.format("label")}, confidence, version, reason FROM events WHERE {{}} {order}
        """
        rows, end, is_live = self._select(query, since, until, view)
        found = []
        for number, start, stop, pauses, available, name, camera, classifier, state, label, *answer in rows:
            times, names = (start, max(start, end) if stop is None else stop), (name, camera, classifier, state, label)
            more = is_live and stop is None, tuple(map(tuple, json.loads(pauses))) if pauses else ()
            found.append((number, Change(*times, *names, bool(available), answer[0], answer[1], *more, answer[2])))
        return found

    def _select(
        self, query: str, since: float | None, until: float | None, view: str | None
    ) -> tuple[list[Any], float, bool]:
        """The rows; the time up to which unfinished states are known to have lasted; and whether they still do."""
        with self._reading() as database:
            if database is None:
                return [], 0, False
            alive, now = self.last_alive(database), time.time()
            is_live = 0 <= now - alive < 2 * HEARTBEAT_SECONDS and self._is_being_recorded()
            end = now if is_live else alive
            bounds = {"since": since or 0, "until": float("inf") if until is None else until, "end": end, "view": view}
            own = "" if view is None else "view = (SELECT id FROM names WHERE scope = '' AND name = :view) AND "
            return database.execute(query.format(own + _OVERLAPPING), bounds).fetchall(), end, is_live

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        try:
            if not self.path.exists():
                yield None
                return
            with closing(self.connect()) as database:
                self.upgrade(database)
                yield database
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
