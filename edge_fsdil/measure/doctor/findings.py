"""A check yields findings, and running it puts its name on them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from edge_fsdil.core.errors import EdgeFsdilError, summarize


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "problem"]
    detail: str
    cure: str | None = None

    def __str__(self) -> str:
        return f"{self.level:8} {self.check}: {self.detail}" + (f"\n{'':8} → {self.cure}" if self.cure else "")


Findings = Iterator[Finding]
Checks = Mapping[str, Callable[[], Findings]]

ok = partial(Finding, "", "ok")
warning = partial(Finding, "", "warning")
problem = partial(Finding, "", "problem")


def examine(checks: Checks) -> Findings:
    """A check that fails is a finding too: this runs on broken installs, and the other checks may say why."""
    for name, check in checks.items():
        try:
            for finding in check():
                yield replace(finding, check=finding.check or name)
        except EdgeFsdilError as error:
            yield Finding(name, "problem", error.cause, error.next_step)
        except Exception as error:
            cure = "Mend the other problems first. If this one stays, please report it."
            yield Finding(name, "problem", f"The check failed: {type(error).__name__}: {summarize(error)}.", cure)
