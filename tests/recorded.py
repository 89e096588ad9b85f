"""A history that was recorded at given times."""

import json
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

from edge_fsdil.outputs.history import History

HOUR, BERLIN = 3_600, ZoneInfo("Europe/Berlin")


def at(text, zone=BERLIN):
    return datetime.fromisoformat(text).replace(tzinfo=zone).timestamp()


def history(folder, rows):
    """Of view, state, time, until and pauses."""
    (log := History(folder)).path.touch()
    with closing(log.connect()) as database, database:
        log.upgrade(database)
        ids = {name: number for number, name in enumerate({name for row in rows for name in row[:2]}, 1)}
        views = {row[0] for row in rows}
        for name, number in ids.items():
            database.execute("INSERT INTO names VALUES (?, ?, ?, NULL)", (number, "" if name in views else "c", name))
        for view, state, start, end, *pauses in rows:
            label, paused = None if state.startswith("un") else ids[state], json.dumps(pauses) if pauses else None
            database.execute(
                "INSERT INTO events (view, label, available, time, until, pauses) VALUES (?, ?, ?, ?, ?, ?)",
                (ids[view], label, state != "unavailable", start, end, paused),
            )
    return log
