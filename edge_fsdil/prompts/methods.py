"""The methods that `learn` offers. Each is imported when it first trains, since PyTorch comes with it."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.prompts.task import Task, Trained
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Version


@dataclass(frozen=True)
class Method:
    name: str
    train: Callable[[Task], Trained]


def unchanged(task: Task) -> Trained:
    return Trained(task.parent.state, task.parent.prompts, task.parent.own_head)


def _trained_by(trainer: str) -> Callable[[Task], Trained]:
    return lambda task: pkgutil.resolve_name(trainer)(task).train()


METHODS = {
    DEFAULT_METHOD: Method(DEFAULT_METHOD, _trained_by("edge_fsdil.prompts.pgo_ben:PgoNames")),
    "pgo-ben": Method("pgo-ben", _trained_by("edge_fsdil.prompts.pgo_ben:PgoBen")),
    SUMS_ONLY: Method(SUMS_ONLY, unchanged),
    "vprompt": Method("vprompt", _trained_by("edge_fsdil.prompts.vprompt:VPrompt")),
}


def method_for(parent: Version, name: str | None) -> Method:
    """A pool and deep prompts cannot grow out of each other, so a home stays with the kind it began with."""
    has_pool = parent.prompts.keys is not None
    name = name or ("vprompt" if has_pool else DEFAULT_METHOD)
    if name not in METHODS:
        raise EdgeFsdilError(f"Unknown method {name!r}.", f"Choose one of {', '.join(METHODS)}.")
    if name != SUMS_ONLY and len(parent.prompts.tokens) and has_pool != (name == "vprompt"):
        raise EdgeFsdilError(
            f"This classifier's prompts were learned by {'vprompt' if has_pool else 'PGO-BEn'}, "
            f"which {name} cannot continue.",
            f"Leave --method out, or start another home with --home for {name}.",
        )
    return METHODS[name]
