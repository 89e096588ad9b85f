"""The text of a site's file. Tables that an edit leaves alone keep every byte, and are not parsed."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import tomlkit

from edge_fsdil.core.errors import EdgeFsdilError, summarize

NAMED_TABLES, SINGLE_TABLE = ("cameras", "views", "readings"), "home_assistant"
TABLES = (*NAMED_TABLES, SINGLE_TABLE)

# A table begins with the comments right above its header, unless those are the file's first lines.
_TABLE = re.compile(
    r"(?m)((?<=\n)(?:[ \t]*#.*\n)*|\A)[ \t]*"
    rf"(\[[ \t]*(?:(?:{'|'.join(NAMED_TABLES)})[ \t]*\..*?|{SINGLE_TABLE}[ \t]*)\])(?=[ \t]*(?:#|$))"
)
_AFTERWORD = re.compile(r"(?m)^[ \t]*\n(?:[ \t]*(?:#.*)?\n)*\Z")  # comments after a blank line belong to no table
_STRING_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\\n])*"|'[^'\n]*'|(#.*)""")


def read_toml(path: Path) -> dict[str, Any]:
    """A missing file is an empty one."""
    try:
        return dict(msgspec.toml.decode(path.read_text(encoding="utf-8-sig") + "\n"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise EdgeFsdilError(
            f"Cannot read {path}: {summarize(error)}.", "Correct the file, and save it as TOML in UTF-8."
        ) from error


def rewritten(text: str, document: dict[str, Any], renamed: dict[tuple[str, str], str]) -> str:
    """`text`, changed to say what `document` does. `renamed` has new names, by the kind and the old name."""
    newline, text = "\r\n" if "\r\n" in text else "\n", text.replace("\r\n", "\n").rstrip() + "\n"
    wanted = {key: value for key, value in json.loads(json.dumps(document)).items() if value != {}}
    with suppress(ValueError, msgspec.DecodeError, tomlkit.exceptions.TOMLKitError):
        if msgspec.toml.decode(edited := _table_by_table(text, wanted, renamed)) == wanted:
            return edited.replace("\n", newline)
    # Dotted keys and inline tables become plain tables, below all the comments.
    comments = "".join(f"{comment}\n" for comment in _STRING_OR_COMMENT.findall(text) if comment)
    return (comments + tomlkit.dumps(wanted)).replace("\n", newline)


def _table_by_table(text: str, wanted: dict[str, Any], renamed: dict[tuple[str, str], str]) -> str:
    headers = list(_TABLE.finditer(text, re.match(r"(#.*\n)*", text).end()))  # type: ignore[union-attr]
    ends = [*(header.start() for header in headers), len(text)]
    left = {(kind, name): table for kind in NAMED_TABLES for name, table in wanted.get(kind, {}).items()}
    left |= {(SINGLE_TABLE, ""): wanted[SINGLE_TABLE]} if SINGLE_TABLE in wanted else {}
    parts = [_updated(text[: ends[0]], {key: value for key, value in wanted.items() if key not in TABLES})]
    for header, end in zip(headers, ends[1:], strict=True):
        ((kind, names),) = msgspec.toml.decode(header[2]).items()
        old = next(iter(names), "")
        name, body = renamed.get((kind, old), old), text[header.end() : end]
        afterword = found[0] if (found := _AFTERWORD.search(body, body.index("\n") + 1)) else ""
        if (kind, name) in left:
            line = header[0] if name == old else header[1] + _header(kind, name)
            parts += [line, _updated(body.removesuffix(afterword), left.pop((kind, name))), afterword]
        else:
            parts.append(afterword.lstrip("\n"))
    new = (f"\n{_header(*key)}\n{tomlkit.dumps(_inline(table))}" for key, table in left.items())
    return "".join(["".join(parts).strip("\n"), "\n", *new])


def _header(kind: str, name: str) -> str:
    return f"[{kind}.{tomlkit.key(name).as_string()}]" if name else f"[{kind}]"


def _inline(table: dict[str, Any]) -> dict[str, Any]:
    """With each table within it on one line, since a header would end it."""
    lines = dict(table)
    for key, value in table.items():
        if isinstance(value, dict):
            lines[key] = tomlkit.inline_table()
            lines[key].update(value)
    return lines


def _updated(text: str, wanted: dict[str, Any]) -> str:
    if (before := msgspec.toml.decode(text)) == wanted:
        return text
    if before.keys() & TABLES:
        raise ValueError("some tables have no header of their own")
    lines = tomlkit.parse((own := text.rstrip("\n")) + "\n")
    for key in before.keys() - wanted.keys():
        del lines[key]
    lines.update(_inline({key: value for key, value in wanted.items() if before.get(key) != value}))
    return lines.as_string() + text[len(own) + 1 :]
