"""Sharing the cores: learning gives way to this user's own inference, and inference rests while a lesson runs.

Each side holds a shared lock while it works, which the other can see and which ends with its process.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from edge_fsdil.core.paths import backbones_path

# Three tenths of a core that another program also wants. Much more, and a busy machine starves the lesson for good,
# since a process cannot take its priority back.
NICENESS = 4
_REST = 1.5  # times the engine's work, while learning needs the same cores
_LONGEST_REST = 0.25  # seconds


class Work:
    """A kind that any process of this user may be doing."""

    def __init__(self, name: str) -> None:
        self._file = f".{name}.lock"

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as held:
            with suppress(OSError):  # on a read-only disk both still work, only without taking turns
                (folder := backbones_path().parent).mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = os.open(folder / self._file, os.O_RDONLY | os.O_CREAT, 0o600)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield

    def is_running(self) -> bool:
        """Cheap enough to ask after every frame."""
        try:
            with (backbones_path().parent / self._file).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


INFERENCE, LEARNING = Work("inference"), Work("learning")


class EngineShare:
    """Leaves a lesson its share of the time. A frame loop that has enough idle time anyway never waits for that."""

    def __init__(self) -> None:
        self._rested_at = 0.0  # when all work so far will have been made up for

    @contextmanager
    def working(self) -> Iterator[None]:
        """It counts the thread's own time, since a frame that waits for the lesson takes nothing from it."""
        started, used = time.monotonic(), time.thread_time()
        yield
        owed = (1 + _REST) * (time.thread_time() - used)
        self._rested_at = min(max(self._rested_at, started) + owed, time.monotonic() + 2 * _LONGEST_REST)

    def rest_if_due(self) -> None:
        if (overdue := self._rested_at - time.monotonic() - _LONGEST_REST) > 0 and LEARNING.is_running():
            time.sleep(overdue)


@contextmanager
def behind_inference() -> Iterator[None]:
    """Around a lesson. If inference is running, the priority stays lower for the rest of this process."""
    if INFERENCE.is_running():
        lower_priority()
    with LEARNING.running():
        yield


def lower_priority(process: int | None = None) -> None:
    """Of this process, or of a child. Call it before PyTorch is imported, whose idle threads would otherwise spin."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    niceness = max(os.getpriority(os.PRIO_PROCESS, 0), NICENESS)
    # Linux keeps a priority per thread, and NumPy has started some already.
    for thread in [process or 0, *(int(task.name) for task in Path(f"/proc/{process or 'self'}/task").glob("*"))]:
        with suppress(OSError, AttributeError):  # it has ended, or the system has no such policy
            os.setpriority(os.PRIO_PROCESS, thread, niceness)
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))  # waking, it never interrupts a frame
