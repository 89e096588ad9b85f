"""The methods that `learn` offers. PyTorch is imported only by those that need gradients."""

from collections.abc import Sequence

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.head import Head
from edge_fsdil.core.statistics import DomainStatistics
from edge_fsdil.core.version import Version
from edge_fsdil.learning.lda import statistics_head
from edge_fsdil.learning.method import Method, Task, Trained
from edge_fsdil.learning.settings import Settings

DEFAULT_METHOD = "pgo-lda"


def unchanged(task: Task) -> Trained:
    return Trained(task.parent.state, task.parent.prompts, task.parent.head)


def _train_pgo_ben(task: Task) -> Trained:
    from edge_fsdil.learning.pgo_ben import PgoBen

    return PgoBen(task).train()


def _train_pgo_lda(task: Task) -> Trained:
    """One class alone gives prompts nothing to tell apart, so only the statistics learn it."""
    from edge_fsdil.learning.pgo_ben import PgoBen

    learner = PgoBen(task)
    return learner.train() if len(task.lesson.present) > 1 else learner.untrained()


def _train_vprompt(task: Task) -> Trained:
    from edge_fsdil.learning.vprompt import VPrompt

    return VPrompt(task).train()


def _lda_head(trained: Trained, statistics: Sequence[DomainStatistics], settings: Settings) -> Head:
    return statistics_head(statistics, settings.shrinkage)


def _blended_head(trained: Trained, statistics: Sequence[DomainStatistics], settings: Settings) -> Head:
    return statistics_head(statistics, settings.shrinkage, trained.head, settings.blend)


METHODS = {
    method.name: method
    for method in (
        Method("pgo-lda", _train_pgo_lda, _blended_head),
        Method("pgo-ben", _train_pgo_ben),
        Method("lda", unchanged, _lda_head),
        Method("vprompt", _train_vprompt),
    )
}


def method_for(parent: Version, name: str | None) -> Method:
    """A pool and deep prompts cannot grow out of each other, so a home stays with the kind it began with."""
    has_pool = parent.prompts.keys is not None
    name = name or ("vprompt" if has_pool else DEFAULT_METHOD)
    if name not in METHODS:
        raise EdgeFsdilError(f"Unknown method {name!r}.", f"Choose one of {', '.join(METHODS)}.")
    if name != "lda" and len(parent.prompts.tokens) and has_pool != (name == "vprompt"):
        raise EdgeFsdilError(
            f"This classifier's prompts were learned by {'vprompt' if has_pool else 'PGO-BEn'}, "
            f"which {name} cannot continue.",
            f"Leave --method out, or start another home with --home for {name}.",
        )
    return METHODS[name]
