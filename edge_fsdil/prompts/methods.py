"""The methods that `learn` offers, and what they take and give. Only those that need gradients import PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.head.vote import Linear
from edge_fsdil.model.inputs import Prompts
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Version
from edge_fsdil.workbench.settings import Settings
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Workbench

PER_CLASS = "class."  # state under this prefix has a row for each of the version's classes


@dataclass(frozen=True, eq=False)
class Task:
    parent: Version
    lesson: Shots
    embeddings: Array  # [shots, views, embedding], under the parent's prompts
    settings: Settings
    bench: Workbench


@dataclass(frozen=True, eq=False)
class Trained:
    state: Arrays
    prompts: Prompts
    head: Linear


@dataclass(frozen=True)
class Method:
    name: str
    train: Callable[[Task], Trained]


def unchanged(task: Task) -> Trained:
    return Trained(task.parent.state, task.parent.prompts, task.parent.own_head)


def _train_pgo_ben(task: Task) -> Trained:
    from edge_fsdil.prompts.pgo_ben import PgoBen

    return PgoBen(task).train()


def _train_names(task: Task) -> Trained:
    from edge_fsdil.prompts.names import PgoNames

    return PgoNames(task).train()


def _train_vprompt(task: Task) -> Trained:
    from edge_fsdil.prompts.vprompt import VPrompt

    return VPrompt(task).train()


METHODS = {
    method.name: method
    for method in (
        Method(DEFAULT_METHOD, _train_names),
        Method("pgo-ben", _train_pgo_ben),
        Method(SUMS_ONLY, unchanged),
        Method("vprompt", _train_vprompt),
    )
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
