"""The terminal. Results go to standard output and everything else to standard error; names are never markup."""

import dataclasses
import json
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler, QueueListener
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table

from edge_fsdil.core.names import printable
from edge_fsdil.learning.report import Advice
from edge_fsdil.workbench.workbench import Progress

_MOST_FOLDED = 500  # rows; fitting a table to the terminal takes a millisecond for each
_MOST_QUEUED = 2_000  # lines; every view of a large site may change at once


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str) -> None:
    print(printable(text), flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def emit(result: Any) -> None:
    print(json.dumps(result, default=dataclasses.asdict), flush=True)


def report(result: Any, as_json: bool, text: str) -> None:
    emit(result) if as_json else say(text)


def table_width() -> int:
    return out.width if (out := console()).is_terminal else 240


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [["–" if cell is None else printable(str(cell)) for cell in row] for row in (columns, *rows)]
    if len(lines) > _MOST_FOLDED:
        widths = [max(map(cell_len, set(column))) for column in zip(*lines, strict=True)]
        sys.stdout.writelines("  ".join(map(set_cell_size, line, widths)).rstrip() + "\n" for line in lines)
        return
    grid = Table(box=None, pad_edge=False)
    for column in lines[0]:
        grid.add_column(column, overflow="fold")
    for line in lines[1:]:
        grid.add_row(*line)
    (out := console()).width = table_width()
    out.print(grid, soft_wrap=False)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on a terminal; in a log, a line for each stage of some length."""
    from rich.progress import Progress as Bars

    out, latest = console(stderr=True), ""
    bars = Bars(console=out, transient=True, disable=not out.is_terminal, redirect_stdout=False)
    task = bars.add_task("", total=None)

    def advance(stage: str, done: int, total: int) -> None:
        nonlocal latest
        if stage != latest and stage == "Learning" and not out.is_terminal:
            note(f"Learning in {total} steps.")
        if stage != latest:
            bars.reset(task)
        latest = stage
        bars.update(task, description=stage, completed=done, total=total)

    if not out.is_terminal:
        yield advance
        return
    with bars:
        yield advance


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a log on a full disk must not end the thread that reports the full disk
            note(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


class _DroppingHandler(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


class _Writer(QueueListener):
    """Writes past Python's handlers and buffers, whose locks a stuck write would hold while the program ends."""

    def __init__(self, lines: queue.Queue[logging.LogRecord], descriptor: int) -> None:
        super().__init__(lines)
        self._descriptor = descriptor

    def handle(self, record: logging.LogRecord) -> None:
        line = ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        with suppress(OSError):
            os.write(self._descriptor, f"{printable(line)}\n".encode())

    def stop_unless_full(self) -> None:
        with suppress(queue.Full):
            self.stop()


@contextmanager
def _queued_lines(descriptor: int) -> Iterator[logging.Handler]:
    lines: queue.Queue[logging.LogRecord] = queue.Queue(_MOST_QUEUED)
    writer = _Writer(lines, descriptor)
    writer.start()
    try:
        yield _DroppingHandler(lines)
    finally:
        stopping = threading.Thread(target=writer.stop_unless_full, daemon=True)
        stopping.start()
        stopping.join(1)


@contextmanager
def queued_output() -> Iterator[Callable[[str], object]]:
    """For a reader that may stop reading, which must not hold up the frame loop. Yields a function like `say`."""
    log = logging.getLogger("edge_fsdil")
    with _queued_lines(sys.stdout.fileno()) as results, _queued_lines(sys.stderr.fileno()) as notices:
        before, log.handlers = log.handlers, [notices]
        try:
            yield lambda line: results.handle(logging.makeLogRecord({"msg": line, "levelno": logging.INFO}))
        finally:
            log.handlers = before


def show_advice(advice: Sequence[Advice], tell: Callable[[str], None] = say) -> None:
    if advice:
        tell("")
        tell("What to do next, the best first:")
    for number, step in enumerate(advice, 1):
        tell(f"{number}. {step.text}")
        tell(f"   {step.command}")
