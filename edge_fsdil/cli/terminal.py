"""The terminal. Results go to standard output and everything else to standard error; names are never markup."""

import dataclasses
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Column, Table

from edge_fsdil.core.names import printable
from edge_fsdil.learning.report import Advice
from edge_fsdil.workbench.workbench import Progress

Tell = Callable[[str], None]

_MOST_FOLDED = 500  # rows; fitting a table to the terminal takes a millisecond for each
_MOST_QUEUED = 2_000  # lines; every view of a large site may change at once


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(*lines: str) -> None:
    print("\n".join(map(printable, lines)), flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def emit(result: Any) -> None:
    print(json.dumps(result, default=dataclasses.asdict), flush=True)


def table_width() -> int:
    return out.width if (out := console()).is_terminal else 240


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [["–" if cell is None else printable(str(cell)) for cell in row] for row in (columns, *rows)]
    if len(lines) > _MOST_FOLDED:
        widths = [max(map(cell_len, set(column))) for column in zip(*lines, strict=True)]
        sys.stdout.writelines("  ".join(map(set_cell_size, line, widths)).rstrip() + "\n" for line in lines)
        return
    grid = Table(*(Column(title, overflow="fold") for title in lines[0]), box=None, pad_edge=False)
    for line in lines[1:]:
        grid.add_row(*line)
    out = console()
    out.width = table_width()
    out.print(grid, soft_wrap=False)


def show_advice(advice: Sequence[Advice], tell: Tell = say) -> None:
    if advice:
        tell("")
        tell("What to do next, the best first:")
    for number, step in enumerate(advice, 1):
        tell(f"{number}. {step.text}")
        tell(f"   {step.command}")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on a terminal; in a log, a line for each stage of some length."""
    from rich.progress import Progress as Bars

    out = console(stderr=True)
    bars = Bars(console=out, transient=True, redirect_stdout=False)
    task = bars.add_task("", total=None)

    def advance(stage: str, done: int, total: int) -> None:
        if stage != bars.tasks[0].description:
            bars.reset(task)
            if stage == "Learning" and not out.is_terminal:
                note(f"Learning in {total} steps.")
        bars.update(task, description=stage, completed=done, total=total)

    with bars if out.is_terminal else nullcontext():
        yield advance


class Notices(logging.Handler):
    def __init__(self, tell: Tell = note) -> None:
        super().__init__()
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a log on a full disk must not end the thread that reports the full disk
            self._tell(("Warning: " if record.levelno >= logging.WARNING else "") + self.format(record))


@contextmanager
def queued_output() -> Iterator[Tell]:
    """For a reader that may stop reading, which must not hold up the frame loop. Yields a function like `say`."""
    log = logging.getLogger("edge_fsdil")
    with _queued_lines(sys.stdout.fileno()) as results, _queued_lines(sys.stderr.fileno()) as notices:
        before, log.handlers = log.handlers, [Notices(notices)]
        try:
            yield results
        finally:
            log.handlers = before


@contextmanager
def _queued_lines(descriptor: int) -> Iterator[Tell]:
    """A thread writes them, past Python's buffers, whose locks a stuck write would hold while the program ends."""
    waiting = SimpleQueue[str | None]()

    def write() -> None:
        while (line := waiting.get()) is not None:
            with suppress(OSError):
                os.write(descriptor, f"{printable(line)}\n".encode())

    def add_unless_full(line: str) -> None:
        if waiting.qsize() < _MOST_QUEUED:
            waiting.put(line)

    writer = Thread(target=write, daemon=True)
    writer.start()
    try:
        yield add_unless_full
    finally:
        waiting.put(None)
        writer.join(1)
