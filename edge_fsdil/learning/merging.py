"""Several versions' lessons as one version: the union of their sums, and of their corrections."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import name_key, quoted
from edge_fsdil.head.corrections import distinct_from
from edge_fsdil.head.sums import Lessons, Sums
from edge_fsdil.learning.edits import following, with_class_list
from edge_fsdil.learning.guard import check_costs, check_held_out, check_labels, drawn_shots
from edge_fsdil.learning.next_version import are_right, percent, scored
from edge_fsdil.versions.version import Origin, Version
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Workbench


def merged(own: Version, others: Sequence[Version], declined: Collection[int] = ()) -> Version | None:
    """A draft with the guard's findings, or None if the others add nothing but `declined` lessons."""
    own, *others = _with_same_classes(own, others)
    versions = [own, *(_as_offered(own, other, declined) for other in others)]
    lessons = _each_once(lesson for version in versions for lesson in version.lessons)
    points, cells = own.corrections, _cells(lessons)
    for other in versions[1:]:
        points += tuple(replace(point, number=None) for point in distinct_from(other.corrections, points))
    if cells == _cells(own.lessons) and points == own.corrections:
        return None

    # One that has every lesson has the prompts for them all, and has moved its sums along with those.
    whole = next((each for each in versions if _cells(each.lessons) == cells), None)
    leader = whole or next(each for each in versions if each.lessons)
    draft = whole if whole and not all(_read_alike(whole, each) for each in versions) else leader.with_lessons(lessons)
    draft = replace(draft, corrections=points, region=own.region)
    draft = replace(draft, found_region=own.found_region) if own.lessons else draft
    costs, objections = dict[str, float](), list[str]()
    judge = own if own.lessons and _read_alike(own, leader) else leader
    for version in versions:
        if _read_alike(leader, version):
            for lesson in (each for each in version.lessons if not _cells(judge.lessons) >= _cells((each,))):
                _, found = check_labels(judge, lesson.domain, *drawn_shots(lesson, judge.spans))
                objections += [f"In {lesson.domain!r}: {each}" for each in found]
        elif not _cells(leader.lessons) >= _cells(version.lessons) or (version.corrections and version is not own):
            raise EdgeFsdilError(
                "Their sums do not add up, since they were taken under different prompts in the image tower: "
                "those of pgo-ben or vprompt, or of a release before 0.4.",
                "Take one whole with `edge-fsdil load FILE`, or teach both again with `learn --afresh`. "
                "From then on, the default's lessons add up.",
            )
        lost, too_costly = check_costs(version, draft) if version.blocks == draft.blocks else ({}, [])
        costs |= {domain: max(cost, costs.get(domain, 0)) for domain, cost in lost.items()}
        objections += too_costly
    origin = Origin("merge", images=draft.shots - own.shots, costs=costs, objections=tuple(objections[:1]))
    return following(own, draft, origin)


def checked_merge(own: Version, draft: Version, pictures: Shots, bench: Workbench, threshold: float) -> Version:
    """With the accuracy before and after, and an objection if it falls by more than chance."""
    before, after = (are_right(scored(each, pictures, bench, threshold)) for each in (own, draft))
    objections = (*draft.origin.objections, *check_held_out(draft, pictures, before, after))
    return draft.noting(before=percent(before), after=percent(after), objections=objections)


def _cells(lessons: Lessons) -> set[tuple[int, int]]:
    """Which lesson has shown which class."""
    return {(each, class_id) for lesson in lessons for each in lesson.ids for class_id in lesson.class_ids.tolist()}


def _each_once(lessons: Iterable[Sums]) -> Lessons:
    """In their order, without any that another holds whole. Of two alike, the earlier stays."""
    kept: dict[Sums, set[tuple[int, int]]] = {}
    for lesson in lessons:
        cells = _cells((lesson,))
        if not any(cells <= known for known in kept.values()):
            kept = {each: known for each, known in kept.items() if not known < cells} | {lesson: cells}
    return tuple(kept)


def _as_offered(own: Version, other: Version, declined: Collection[int]) -> Version:
    """Without what is declined. Another device's regions mean nothing here."""
    seen = {each: (lesson.outlines, lesson.rotation) for lesson in own.lessons for each in lesson.ids}
    wanted = tuple(lesson for lesson in other.lessons if not {*lesson.ids} <= {*declined} - seen.keys())
    here = ((each, *seen.get(each.ids[0], ((), None))) for each in wanted)
    lessons = tuple(replace(each, outlines=outlines, rotation=rotation) for each, outlines, rotation in here)
    return replace(other.with_lessons(wanted), lessons=lessons)


def _read_alike(one: Version, other: Version) -> bool:
    """Whether a picture has the same features in both."""
    return one.blocks == other.blocks and np.array_equal(one.prompts.tokens, other.prompts.tokens)


def _with_same_classes(own: Version, others: Sequence[Version]) -> list[Version]:
    """Its own classes, and then the others' new ones by name. Each version keeps the texts that it learned with."""
    matches = [_matches(own, other) for other in others]
    new = {
        name_key(entry.name): entry
        for other, match in zip(others, matches, strict=True)
        for entry in other.classes
        if entry.id not in match
    }
    ids = {key: own.next_class_id + index for index, key in enumerate(sorted(new))}
    classes = (*own.classes, *(msgspec.structs.replace(new[key], id=number) for key, number in ids.items()))
    versions = [with_class_list(own, classes, {})]
    for other, match in zip(others, matches, strict=True):
        match |= {entry.id: ids[name_key(entry.name)] for entry in other.classes if entry.id not in match}
        learned = {match[entry.id]: entry for entry in other.classes}
        listed = [msgspec.structs.replace(learned.get(each.id, each), id=each.id, name=each.name) for each in classes]
        versions.append(with_class_list(other, listed, match))
    return [replace(version, next_class_id=own.next_class_id + len(ids)) for version in versions]


def _matches(own: Version, other: Version) -> dict[int, int]:
    """Own class ids by the other's: of the same name or, if one was renamed, of the same pictures."""
    by_name = {name_key(entry.name): entry.id for entry in own.classes}
    match = {entry.id: by_name[key] for entry in other.classes if (key := name_key(entry.name)) in by_name}
    renamed = {class_id for _, class_id in _cells(own.lessons) & _cells(other.lessons)} - {*match} - {*match.values()}
    if not (match or renamed):
        raise EdgeFsdilError(
            f"That version's classes are {quoted(other.class_names)}, and none is among {quoted(own.class_names)}.",
            "If they mean the same, rename them with `edge-fsdil classes rename`. Otherwise load it into another home.",
        )
    return match | {class_id: class_id for class_id in renamed}
