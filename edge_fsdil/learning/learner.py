"""From a version and a lesson to the next version. `learn` and `evaluate` both come through here."""

import logging
from dataclasses import replace

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.names import quoted
from edge_fsdil.core.statistics import DomainStatistics
from edge_fsdil.core.version import Origin, Version
from edge_fsdil.learning import guard
from edge_fsdil.learning.lesson import Lesson
from edge_fsdil.learning.memory import carried_over, with_record
from edge_fsdil.learning.method import Method, Task, Trained
from edge_fsdil.learning.settings import Settings
from edge_fsdil.learning.workbench import Workbench

log = logging.getLogger(__name__)


def learn(
    parent: Version,
    domain: str,
    lesson: Lesson,
    method: Method,
    settings: Settings,
    bench: Workbench,
    held_out: Lesson | None = None,
) -> Version:
    """A draft, with the guard's objections in its origin. Every picture is read before training starts."""
    task = Task(parent, lesson, bench.embed(parent.prompts, lesson, "Reading"), settings, bench)
    held_out_before = bench.embed(parent.prompts, held_out, "Checking") if held_out else None
    trained = method.train(task)
    origin = Origin(
        "learn",
        domain=domain,
        method=method.name,
        settings=msgspec.structs.asdict(settings),
        engine=str(bench.choice) if bench.choice else None,
        images=len(lesson),
    )
    draft = replace(parent, number=parent.number + 1, parent=parent.number, origin=origin)
    moved = not np.array_equal(trained.prompts.tokens, parent.prompts.tokens)
    embeddings = bench.embed(trained.prompts, lesson, "Summing up") if moved else task.embeddings
    if not all(np.isfinite(array).all() for array in (embeddings, trained.head.weight, *trained.state.values())):
        # The draft keeps the parent's model, so that even --force cannot make it do harm.
        return replace(draft, origin=msgspec.structs.replace(origin, objections=(guard.NOT_FINITE,)))

    draft = _with_learning(draft, domain, task, method, trained, embeddings)
    objections = guard.check_shots(parent, lesson, task.embeddings) + guard.check_result(draft, lesson, embeddings)
    if held_out and held_out_before is not None:
        held_out_after = bench.embed(draft.prompts, held_out, "Checking") if moved else held_out_before
        before, after = _hits(parent, held_out, held_out_before), _hits(draft, held_out, held_out_after)
        objections += [] if parent.head.is_empty else guard.check_held_out(draft, held_out, before, after)
        accuracy = None if parent.head.is_empty else round(100 * float(before.mean()), 2)
        origin = msgspec.structs.replace(origin, before=accuracy, after=round(100 * float(after.mean()), 2))
    return replace(draft, origin=msgspec.structs.replace(origin, objections=tuple(objections)))


def warn_of_absent_classes(version: Version, lesson: Lesson) -> None:
    absent = [name for index, name in enumerate(version.class_names) if index not in lesson.present]
    if absent:
        log.warning(
            "No pictures of %s. What is known of them is kept; teach them in this domain when you can.", quoted(absent)
        )


def _with_learning(
    draft: Version, domain: str, task: Task, method: Method, trained: Trained, embeddings: Array
) -> Version:
    parent, lesson, records = task.parent, task.lesson, task.parent.statistics
    if embeddings is not task.embeddings and task.settings.correct_drift:
        records = carried_over(records, task.embeddings, embeddings)
    record = DomainStatistics.measure(domain, draft.number, embeddings, parent.class_ids[lesson.labels])
    statistics = with_record(records, replace(record, region=lesson.region))
    return replace(
        draft,
        region=lesson.region,
        method=method.name,
        state=trained.state,
        prompts=trained.prompts,
        head=method.head(trained, statistics, task.settings),
        statistics=statistics,
    )


def _hits(version: Version, lesson: Lesson, embeddings: Array) -> Array:
    hits: Array = version.probabilities(embeddings).argmax(axis=1) == lesson.labels
    return hits
