"""The text files that name classes: a list of them, and a table that labels whole frames or a recording."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.names import name_key

_END = "\u0003"  # a last row, which an unclosed quote would swallow
_TIME = re.compile(r"(?:(?:([0-9]+):)?([0-9]+):(?=[0-5][0-9](?![0-9])))?([0-9]+(?:[.,][0-9]+)?)")
_DELIMITERS = ",;\t|"


class Label(NamedTuple):
    frame: str
    view: str
    label: str
    line: int


class Stretch(NamedTuple):
    start: float  # seconds into a recording
    end: float
    view: str  # empty if the table names none
    label: str
    line: int


def read_class_list(path: Path) -> list[str]:
    """One name per line, apart from comments."""
    names = []
    for number, line in enumerate(map(str.strip, _read_text(path, "class list").splitlines()), 1):
        if re.match(r"#+[^#\s]", line):
            raise EdgeFsdilError(
                f"Line {number} of {path} could be a comment or a class: {line[:60]!r}.",
                "Put a space after the # of a comment, or write \\# if the class begins with that sign.",
            )
        if line and not line.startswith("#"):
            names.append(line[1:] if line.startswith("\\#") else line)
    return names


def read_labels(path: Path) -> list[Label]:
    """The rows of a table with the columns frame, view and label, among any others."""
    records = _records(path, ("frame", "view", "label"))
    return [Label(frame, view, label, line) for line, (frame, view, label) in records]


def read_stretches(path: Path) -> list[Stretch]:
    """The rows of a table with the columns start, end and label, and perhaps view, the earliest first."""
    stretches = []
    for line, (start, end, label, view) in _records(path, ("start", "end", "label"), ("view",)):
        where = f"Line {line} of {path}"
        stretch = Stretch(_seconds(start, where), _seconds(end, where), view, label, line)
        if stretch.end <= stretch.start:
            raise EdgeFsdilError(f"{where} ends at {end}, and starts at {start}.", "Let it end later.")
        stretches.append(stretch)
    return sorted(stretches)


def as_time(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def _seconds(text: str, where: str) -> float:
    if not (match := _TIME.fullmatch(text)):
        raise EdgeFsdilError(f"{where} has {text!r} for a time.", "Write seconds, m:ss or h:mm:ss, such as 75 or 1:15.")
    hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds


def _records(path: Path, needed: tuple[str, ...], optional: tuple[str, ...] = ()) -> list[tuple[int, list[str]]]:
    """Each row's line, and its cells in those columns."""
    header_line, header, rows = _find_table(path, needed)
    columns, records = needed + optional, []
    if twice := next((column for column in columns if header.count(column) > 1), None):
        raise EdgeFsdilError(f"Line {header_line} of {path} has two columns named {twice}.", "Rename one of them.")
    for line, cells in rows:
        values = [dict(zip(header, cells, strict=False)).get(column, "") for column in columns]
        is_whole, is_header = all(values[: len(needed)]), tuple(map(name_key, values[: len(needed)])) == needed
        if not any(values) or is_header or (cells[0].startswith("#") and not is_whole):
            continue
        if not is_whole:
            raise EdgeFsdilError(
                f"Line {line} of {path} has no {columns[values.index('')]}.", "Fill it in, or delete the row."
            )
        if any(cells[len(header) :]):
            raise EdgeFsdilError(
                f"Line {line} of {path} has more cells than the header.",
                "Put quotes around text that holds the separator.",
            )
        records.append((line, values))
    if not records:
        raise EdgeFsdilError(f"The table {path} has no rows below its header.", "Add a row for each label.")
    return records


def _find_table(path: Path, columns: tuple[str, ...]) -> tuple[int, list[str], Iterator[tuple[int, list[str]]]]:
    """The header is the first row that names the columns, and its separator is the table's."""
    text = _read_text(path, "table")
    for delimiter in _DELIMITERS:
        rows = _rows(path, text, delimiter)
        with suppress(EdgeFsdilError):  # with another separator, a quote need not begin a cell
            for line, cells in rows:
                if set(columns) <= set(header := [name_key(cell) for cell in cells]):
                    return line, header, rows
    raise EdgeFsdilError(
        f"No row of {path} names the columns {columns[0]}, {columns[1]} and {columns[2]}; "
        f"it begins {text.strip()[:60]!r}.",
        "Give the table a header with those three names.",
    )


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that hold anything, each with the line that it starts on."""
    reader = csv.reader(io.StringIO(f"{text}\n{_END}"), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in takewhile([_END].__ne__, reader):
            if cells and cells[-1].endswith(_END):
                raise csv.Error("a quote is never closed")
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise EdgeFsdilError(
            f"Line {line} of {path} cannot be read: {summarize(error)}.", "Check its quotes, and save it as CSV."
        ) from error


def _read_text(path: Path, kind: str) -> str:
    import chardet

    try:
        data = path.read_bytes()
        return path.read_text(chardet.detect(data, max_bytes=len(data) + 1)["encoding"] or "utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise EdgeFsdilError(
            f"Cannot read the {kind} {path}: {summarize(error)}.", "Check the path, and save it as UTF-8 text."
        ) from error
