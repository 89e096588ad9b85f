"""Lines for a reader that may stop reading. They wait in a bounded queue, so the frame loop never does."""

import logging
import os
import queue
import threading
from contextlib import suppress

from edge_fsdil.core.names import printable

_CAPACITY = 1_000


class Journal(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: queue.Queue[str | None] = queue.Queue(_CAPACITY)
        self._writer = threading.Thread(target=self._write, name="journal", daemon=True)
        self._writer.start()

    def add(self, line: str | None) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def emit(self, record: logging.LogRecord) -> None:
        self.add(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    def finish(self) -> None:
        self.add(None)
        self._writer.join(1)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                os.write(self._descriptor, f"{printable(line)}\n".encode())
