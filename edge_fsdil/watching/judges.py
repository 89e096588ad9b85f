"""The classifiers that a frame loop runs. One that is empty, broken or still being built holds up no other."""

import logging
import math
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from edge_fsdil.core.errors import EdgeFsdilError, as_ours
from edge_fsdil.engines.encoder import Encoder
from edge_fsdil.versions.store import Home
from edge_fsdil.versions.version import Version
from edge_fsdil.watching.states import StateTable

_RETRY_SECONDS = 30.0  # for a classifier that cannot run

log = logging.getLogger(__name__)


class Judge(NamedTuple):
    """A classifier as it was when a frame was taken, so that an answer never mixes two versions."""

    version: Version
    encoder: Encoder


class Judges:
    def __init__(self, table: StateTable) -> None:
        self.site, self.table = table.site, table
        self.troubles: dict[str, EdgeFsdilError] = {}  # by classifier that cannot run
        self._open_at: dict[str, float] = {}  # by classifier: when to try again; never, while it is being opened

    def is_opening(self, name: str) -> bool:
        return self._open_at.get(name) == math.inf and name not in self.troubles

    def get(self, name: str, home: Path) -> Judge | None:
        """None while its home is empty or broken, or its engine is being built."""
        with suppress(EdgeFsdilError):
            if (store := self.site.store(home)).is_open:
                judge = Judge(version := store.version(), store.encoder(version))
                self.troubles.pop(name, None)
                return judge
        if time.monotonic() >= self._open_at.get(name, 0) and _is_started(home):
            self._open_at[name] = math.inf
            threading.Thread(target=self._open_engine, args=(name, home), name="engine", daemon=True).start()
        return None

    def open_all(self) -> None:
        """Raises if there are classifiers and none of them can run."""
        homes = {name: home for name, home in self.table.setup.homes.items() if _is_started(home)}
        for name, home in homes.items():
            self._open_engine(name, home, quietly=len(homes) == 1)
        if homes and self.troubles.keys() == homes.keys():
            raise next(iter(self.troubles.values()))

    def _open_engine(self, name: str, home: Path, quietly: bool = False) -> None:
        try:
            store = self.site.store(home)
            runtime = store.encoder(store.version()).runtime
            log.info("Running %s%s.", "" if len(self.table.setup.homes) == 1 else f"{name!r} on ", runtime)
        except Exception as failure:  # of any kind, or it would be opening for ever
            error = as_ours(failure)
            if not quietly and name not in self.troubles:
                log.warning("The classifier %r cannot run, so its views are unknown. %s", name, error)
            self.troubles[name], self._open_at[name] = error, time.monotonic() + _RETRY_SECONDS
        else:
            self.troubles.pop(name, None)
            self._open_at.pop(name, None)


def _is_started(home: Path) -> bool:
    """One that cannot be looked into counts, so that opening it says why."""
    with suppress(EdgeFsdilError):
        return Home(home).exists()
    return True
