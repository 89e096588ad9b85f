"""Sharing the cores: inference comes first, and learning gets the time between its frames."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from edge_fsdil.sources.lending import BorrowedCamera


def lower_priority() -> None:
    """For the rest of this process. Call it before PyTorch is imported, whose idle threads would otherwise spin."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.nice(19)
    # Linux keeps a priority per thread, and NumPy has started some already. An idle thread gives way at once.
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # it has ended, or a sandbox allows no other policy
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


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
