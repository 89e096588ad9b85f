"""Sharing the cores: inference comes first, and learning gets the time between its frames."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from edge_fsdil.sources.lending import BorrowedCamera


def lower_priority() -> None:
    """For the rest of this process. Call it before PyTorch is imported, whose idle threads would otherwise spin."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.nice(19)


@contextmanager
def behind_inference(home: Path) -> Iterator[None]:
    """If a process runs on this home, yield to it. It rests between frames for as long as the connection is open."""
    running = BorrowedCamera.find(home)
    if running is None:
        yield
        return
    lower_priority()
    with closing(running):
        yield
