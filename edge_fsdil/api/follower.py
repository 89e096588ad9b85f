"""Following a home: whenever its pointer or settings change, the next frame gets a new snapshot, whole."""

import logging
import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.novelty import Novelty
from edge_fsdil.core.version import Version
from edge_fsdil.store.config import Config, config_path, read_config
from edge_fsdil.store.home import Home

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Snapshot:
    version: Version
    config: Config

    @cached_property
    def novelty(self) -> Novelty | None:
        return Novelty(self.version.statistics) if self.version.statistics else None


class Follower:
    def __init__(self, home: Home, flags: dict[str, Any], unsaved: Version | None = None) -> None:
        """`unsaved` stands in while the home is empty."""
        self._home, self._flags, self._unsaved = home, flags, unsaved
        self._lock = threading.Lock()
        self._stamp = self._look()
        self._snapshot = self._read()

    def current(self) -> Snapshot:
        """A half-saved config.toml or a missing disk must not stop inference, so the last good snapshot stays."""
        with self._lock:
            if (stamp := self._look()) != self._stamp:
                self._stamp = stamp
                try:
                    version = self._version()
                    self._snapshot = Snapshot(version, self._snapshot.config)
                    self._snapshot = Snapshot(version, read_config(self._home.path, **self._flags))
                except EdgeFsdilError as error:
                    log.warning(
                        "%s Going on with version %d and the settings as they were.",
                        error.cause,
                        self._snapshot.version.number,
                    )
            return self._snapshot

    def _read(self) -> Snapshot:
        return Snapshot(self._version(), read_config(self._home.path, **self._flags))

    def _version(self) -> Version:
        return self._unsaved if self._unsaved and not self._home.exists() else self._home.active()

    def _look(self) -> list[object]:
        stamp: list[object] = []
        for path in (self._home.pointer_path, config_path(self._home.path)):
            try:
                stamp += [path.read_bytes(), path.stat().st_mtime_ns]
            except OSError:
                stamp.append(None)
        return stamp
