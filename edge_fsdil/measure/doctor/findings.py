"""A check yields notes, and running it makes findings of them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from edge_fsdil.core.errors import EdgeFsdilError, summarize

Level = Literal["ok", "warning", "problem"]
Note = tuple[Level, str, str | None]
Notes = Iterator[Note]
Checks = Mapping[str, Callable[[], Notes]]


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    detail: str
    cure: str | None = None

    def __str__(self) -> str:
        return f"{self.level:8} {self.check}: {self.detail}" + (f"\n{'':8} → {self.cure}" if self.cure else "")


def ok(detail: str) -> Note:
    return "ok", detail, None


def warning(detail: str, cure: str) -> Note:
    return "warning", detail, cure


def problem(detail: str, cure: str) -> Note:
    return "problem", detail, cure


def examine(checks: Checks) -> Iterator[Finding]:
    """A check that fails is a finding too: this runs on broken installs, and the other checks may say why."""
    for name, check in checks.items():
        try:
            for note in check():
                yield Finding(name, *note)
        except EdgeFsdilError as error:
            yield Finding(name, "problem", error.cause, error.next_step)
        except Exception as error:
            cure = "Mend the other problems first. If this one stays, please report it."
            yield Finding(name, "problem", f"The check failed: {type(error).__name__}: {summarize(error)}.", cure)
