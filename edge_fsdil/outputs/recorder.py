"""Writing the history: changes of state, the names that views and classes go by, and what webhooks have yet to get."""

import itertools
import json
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from filelock import FileLock, Timeout

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.outputs.history import HEARTBEAT_SECONDS, PULSE, VIEWS, Change, History, is_damage

_MOST_WAITING = 20_000  # steps that wait in memory while the disk takes none
_BATCH_SECONDS, _RETRY_SECONDS, _CLOSE_SECONDS = 0.5, 5, 5
_CLOCK_SLACK_SECONDS = 2
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 7 * 86_400  # seconds; within a state that counts as one
_PRUNED_SHARE = 0.05

_OWE = "INSERT INTO outbox VALUES (?, ?, ?)"
_BYTES_USED = """
    SELECT (page_count - freelist_count) * page_size - (SELECT 2 * total(length(body)) FROM outbox)
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DROP_OLDEST = """
    DELETE FROM events WHERE id IN (
        SELECT id FROM events WHERE +until IS NOT NULL ORDER BY id
        LIMIT 1 + CAST(:share * (SELECT count(*) FROM events) AS INTEGER)
    )
"""

Step = tuple[Callable[..., object], tuple[Any, ...]]  # called with the database and these arguments
_execute = sqlite3.Connection.execute

log = logging.getLogger(__name__)


class Recorder:
    """Writes from a thread of its own, so no call waits for the disk. `days` and `megabytes` may change at any time."""

    def __init__(self, history: History, days: float, megabytes: float) -> None:
        self.days, self.megabytes, self.history = days, megabytes, history
        self.written = threading.Event()  # set once all that waits now is on the disk, or cannot be
        self._only_writer = FileLock(history.lock_path, timeout=0.2, mode=0o600, thread_local=False)
        self.lock, self._news, self._closing = threading.RLock(), threading.Event(), threading.Event()
        self._current: dict[str, Change] = {}
        self._marks: dict[str, dict[str, str]] = {}
        self._waiting: list[Step] = [(_end, ())]  # what the last run left unfinished
        self._counted = time.monotonic()
        self._clock_offset = time.time() - self._counted
        self._has_begun = self._is_failing = self._was_off = False
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self._thread.start()

    def record(self, event: Change) -> None:
        """The view is in this state from `event.time` on."""
        with self.lock:
            self._current.pop(event.view, None)
            self._add(_begin, event)
            self._current[event.view] = event

    def end(self, view: str) -> None:
        """The view is no longer watched."""
        with self.lock:
            if self._current.pop(view, None):
                self._add(_end, time.time(), view)

    def follow(self, scope: str, marks: dict[str, str], renamed: dict[str, str]) -> None:
        """The VIEWS that there are now, or a classifier's classes, each with a mark that a new name leaves alone."""
        with self.lock:
            for old in renamed.keys() & self._current.keys():
                self._current[renamed[old]] = replace(self._current.pop(old), view=renamed[old])
            if marks != self._marks.get(scope):
                self._marks[scope] = marks
                self._add(_follow, scope, marks, renamed)

    def owe(self, receiver: str, change: str, body: bytes) -> None:
        self._add(_execute, _OWE, (receiver, change, body))

    def settle(self, receiver: str, change: str) -> None:
        self._add(_execute, "DELETE FROM outbox WHERE receiver = ? AND change = ?", (receiver, change))

    def owe_only(self, receivers: list[str]) -> None:
        query = "DELETE FROM outbox WHERE receiver NOT IN (SELECT value FROM json_each(?))"
        self._add(_execute, query, [json.dumps(receivers)])

    def close(self) -> None:
        for view in list(self._current):
            self.end(view)
        self._closing.set()
        self._news.set()
        self._thread.join(_CLOSE_SECONDS)

    def _add(self, step: Callable[..., object], *arguments: Any) -> None:
        with self.lock:
            self._watch_clock()
            if len(self._waiting) >= _MOST_WAITING:  # the history gets a gap
                self._waiting = [each for each in self._waiting if each[0] is _follow]
                self._begin_again()
            self._waiting.append((step, arguments))
        self._news.set()

    def _watch_clock(self) -> float:
        """If the machine slept or its clock was set, every state ends by the old clock and begins again by the new."""
        now, steady = time.time(), time.monotonic()
        if abs(now - steady - self._clock_offset) > _CLOCK_SLACK_SECONDS:
            self._begin_again(steady + self._clock_offset)
        self._clock_offset = now - steady
        return now

    def _begin_again(self, ended: float | None = None) -> None:
        self._waiting += [(_end, (ended,)), *((_follow, (scope, marks, {})) for scope, marks in self._marks.items())]
        self._waiting += [(_begin, (replace(event, time=time.time()),)) for event in self._current.values()]

    def _run(self) -> None:
        is_last, heartbeat = False, 0.0
        while not is_last:
            self._news.clear()
            is_last = self._closing.is_set()
            with self.lock:
                if self._was_off and self.days:
                    self._begin_again()
                now, self._was_off = self._watch_clock(), not self.days
                batch, written, self._waiting, self.written = self._waiting, self.written, [], threading.Event()
            if not (batch or is_last or self._is_failing) and now - heartbeat < HEARTBEAT_SECONDS:
                self._pulse(heartbeat, now)
                written.set()
                self._news.wait(_BATCH_SECONDS)
                continue
            if not self._try_writing(batch, heartbeat := now):
                with self.lock:
                    self._waiting[:0] = batch
                    self.written.set()
            written.set()
            self._closing.wait(_RETRY_SECONDS if self._is_failing else _BATCH_SECONDS)  # spares an SD card
        self._only_writer.release(force=True)

    def _pulse(self, heartbeat: float, now: float) -> None:
        if self._has_begun and self._current:
            with suppress(OSError):
                self.history.pulse_path.touch(0o600)
                with self.history.pulse_path.open("r+b") as file:  # in place, so that no crash finds it empty
                    file.write(PULSE.pack(heartbeat, now))

    def _try_writing(self, batch: list[Step], now: float) -> bool:
        """False if the batch has to be tried again."""
        exists = self.history.path.exists()
        try:
            if self._has_begun and not exists:  # deleting the file clears the history
                self._has_begun = False
                with self.lock:
                    self._begin_again()
                self._news.set()
            if exists or self.days or any(step is _execute and given[0] == _OWE for step, given in batch):
                self._write(batch, now)
        except Timeout:
            self._fail("another process records there")
            with self.lock:  # the batch goes, or its time would count twice once the other has gone
                self._begin_again()
            return True
        except (sqlite3.Error, OSError, EdgeFsdilError) as error:
            if is_damage(error) and self._set_aside():
                self._news.set()
            else:
                self._fail(summarize(error))
            return False
        if self._is_failing:
            log.info("The history is being written again.")
        self._is_failing = False
        return True

    def _fail(self, cause: str) -> None:
        if not self._is_failing:
            log.warning("Cannot write the history to %s: %s. Trying again.", self.history.path, cause)
        self._is_failing = True

    def _write(self, batch: list[Step], now: float) -> None:
        if not self._only_writer.is_locked:
            self._only_writer.acquire()
        self.history.path.touch(0o600)  # SQLite gives its journal the same permissions
        with closing(self.history.connect()) as database:
            if not self._has_begun and database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("its check failed")
            self.history.upgrade(database)
            self._has_begun, steady, days = True, time.monotonic(), self.days
            with database:
                alive = self.history.last_alive(database), steady - self._counted
                database.execute("UPDATE heartbeat SET time = ?, uptime = uptime + ?", alive)
                for step, arguments in batch:
                    step(database, *arguments)
                database.execute("UPDATE heartbeat SET time = ?", (now,))
                self._prune(database, now, days)
            self._counted, is_needed = steady, days or database.execute("SELECT 1 FROM outbox").fetchone()
        if not is_needed:
            self.history.path.unlink()
            self.history.pulse_path.unlink(missing_ok=True)
            self._has_begun = False

    def _prune(self, database: sqlite3.Connection, now: float, days: float) -> None:
        """A row must be old by the time that was recorded since, too. No wrong clock can fake that."""
        if not days:
            database.execute("DELETE FROM events")
        query = "DELETE FROM events WHERE until < :now - :age AND uptime < (SELECT uptime FROM heartbeat) - :age"
        database.execute(query, {"now": now, "age": days * 86_400})
        while database.execute(_BYTES_USED).fetchone()[0] > self.megabytes * 1e6:
            if not database.execute(_DROP_OLDEST, {"share": _PRUNED_SHARE}).rowcount:
                break

    def _set_aside(self) -> bool:
        suffixes = itertools.chain([".damaged"], (f".damaged-{number}" for number in itertools.count(2)))
        damaged = next(path for path in map(self.history.path.with_suffix, suffixes) if not os.path.lexists(path))
        with suppress(OSError):
            self.history.path.replace(damaged)
            log.warning("The history was damaged. It is kept as %s, and a new one begins.", damaged)
            return True
        return False


def _id_of(database: sqlite3.Connection, scope: str, name: str) -> int:
    database.execute("INSERT OR IGNORE INTO names (scope, name) VALUES (?, ?)", (scope, name))
    return int(database.execute("SELECT id FROM names WHERE scope = ? AND name = ?", (scope, name)).fetchone()[0])


def _end(database: sqlite3.Connection, at: float | None = None, view: str | None = None) -> None:
    """By default every state, at the last heartbeat."""
    query = """
        UPDATE events SET (until, uptime) = (SELECT max(events.time, coalesce(?, time)), uptime FROM heartbeat)
        WHERE until IS NULL AND +view = coalesce(?, view)
    """
    database.execute(query, (at, view and _id_of(database, VIEWS, view)))


def _begin(database: sqlite3.Connection, event: Change) -> None:
    """The state that the view was last seen in is no change: its row goes on, with a pause if it had ended."""
    view, label = _id_of(database, VIEWS, event.view), event.label and _id_of(database, event.classifier, event.label)
    query = "SELECT id, until, pauses, label, available, reason FROM events WHERE view = ? ORDER BY id DESC LIMIT 1"
    number, until, pauses, *state = database.execute(query, (view,)).fetchone() or (None, None, None)
    away = 0 if until is None else event.time - until
    if state == [label, event.available, event.reason] and -_CLOCK_SLACK_SECONDS < away < _LONGEST_PAUSE:
        if away > _SHORTEST_PAUSE:
            pauses = json.dumps([*json.loads(pauses or "[]"), (until, event.time)])
        database.execute("UPDATE events SET until = NULL, pauses = ? WHERE id = ?", (pauses, number))
        return
    _end(database, event.time, event.view)
    database.execute(
        "INSERT INTO events (time, view, camera, classifier, label, available, confidence, version, reason) "
        "VALUES (:time, :view, :camera, :classifier, :label, :available, :confidence, :version, :reason)",
        vars(event) | {"view": view, "label": label},
    )


def _follow(database: sqlite3.Connection, scope: str, marks: dict[str, str], renamed: dict[str, str]) -> None:
    """A name that has come in the place of one with its mark keeps that one's id, even if nothing ran meanwhile."""
    before = dict(database.execute("SELECT name, mark FROM names WHERE scope = ? AND mark NOT NULL", (scope,)))
    gone, come = before.keys() - marks.keys(), marks.keys() - before.keys()
    for old in sorted(gone, key=lambda name: name not in renamed):
        heirs = [renamed[old]] if old in renamed else [name for name in come if marks[name] == before[old]]
        if len(heirs) == 1:
            come.discard(heirs[0])
            rename = "UPDATE names SET name = {} WHERE scope = ? AND name = ?"
            database.execute(rename.format("name || ' (removed, ' || id || ')'"), (scope, heirs[0]))
            database.execute(rename.format("?"), (heirs[0], scope, old))
    database.execute("UPDATE names SET mark = NULL WHERE scope = ?", (scope,))
    query = "INSERT INTO names VALUES (NULL, ?, ?, ?) ON CONFLICT (scope, name) DO UPDATE SET mark = excluded.mark"
    database.executemany(query, [(scope, *each) for each in marks.items()])
