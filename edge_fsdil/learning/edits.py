"""The changes that need no lesson: of the classes, and of the corrections. The prompts stay as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Array, squared_distances
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_CORRECTIONS
from edge_fsdil.core.names import clean_class_names
from edge_fsdil.head.corrections import Point, distinct_from, sketch_of
from edge_fsdil.head.sums import Sums
from edge_fsdil.head.vote import Linear
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.prompts.methods import PER_CLASS
from edge_fsdil.versions.store import CORRECTION, DROPPING, RENAMING
from edge_fsdil.versions.version import ClassEntry, Origin, Version


def child_of(parent: Version, action: str) -> Version:
    return following(parent, parent, Origin(action))


def following(parent: Version, model: Version, origin: Origin) -> Version:
    """The model, numbered as the parent's child."""
    return replace(model, number=parent.number + 1, parent=parent.number, origin=origin)


def class_entries(backbone: Backbone, names: list[str], first_id: int) -> tuple[ClassEntry, ...]:
    tower = backbone.architecture.text
    if tower is None:
        return tuple(ClassEntry(first_id + index, name, "") for index, name in enumerate(names))
    from edge_fsdil.model.tokenizer import TEXT_PREFIX, tokenize

    texts = [f"{TEXT_PREFIX} {name.replace('_', ' ')}." for name in names]
    entries: list[ClassEntry] = []
    for name, text, tokens in zip(names, texts, tokenize(tower, texts), strict=True):
        if len(tower.prefix_tokens) + len(tokens) > tower.context_length:
            raise EdgeFsdilError(
                f"The class name {name!r} is too long for the text tower, which reads {tower.context_length} tokens.",
                "Shorten it.",
            )
        entries.append(ClassEntry(first_id + len(entries), name, text, tuple(tokens)))
    return tuple(entries)


def with_classes(version: Version, names: list[str]) -> Version:
    """The same version with room for more classes, of which its head knows nothing yet."""
    added = clean_class_names([*version.class_names, *names])[len(version.classes) :]
    classes = version.classes + class_entries(version.backbone, added, version.next_class_id)
    return replace(with_class_list(version, classes, {}), next_class_id=version.next_class_id + len(added))


def without_class(parent: Version, name: str) -> Version:
    classes = list(parent.classes)
    del classes[parent.class_index(name)]
    return child_of(with_class_list(parent, classes, {}), "remove class")


def renamed(parent: Version, old: str, new: str) -> Version:
    """Only the display name changes. The text that the prompts were learned with stays, and so does every answer."""
    index, names, classes = parent.class_index(old), list(parent.class_names), list(parent.classes)
    names[index] = new
    classes[index] = msgspec.structs.replace(classes[index], name=clean_class_names(names)[index])
    return replace(child_of(parent, RENAMING), classes=tuple(classes))


def with_class_list(version: Version, classes: Sequence[ClassEntry], new_ids: Mapping[int, int]) -> Version:
    """Each of its own classes keeps its id unless it has a new one. What it knows of any that is not listed goes."""
    clean_class_names(entry.name for entry in classes)
    listed = [entry.id for entry in classes]

    def placed(old_ids: Array) -> tuple[Array, Array]:
        """The new ids of these rows, and which of the rows stay."""
        ids = np.array([new_ids.get(each, each) for each in old_ids.tolist()], np.int64)
        return ids, np.flatnonzero(np.isin(ids, listed))

    def head(old: Linear) -> Linear:
        ids, rows = placed(old.class_ids)
        return Linear(old.weight[rows], old.bias[rows], ids[rows])

    def lesson(old: Sums) -> Sums:
        ids, rows = placed(old.class_ids)
        return replace(old, class_ids=ids).with_rows(rows[np.argsort(ids[rows])])

    state = dict(version.state)
    ids, rows = placed(version.class_ids)
    for name, old in version.state.items():
        if name.startswith(PER_CLASS):
            state[name] = np.zeros((len(classes), *old.shape[1:]), old.dtype)
            state[name][np.searchsorted(listed, ids[rows])] = old[rows]
    points = (replace(each, class_id=new_ids.get(each.class_id, each.class_id)) for each in version.corrections)
    return replace(
        version,
        classes=tuple(classes),
        state=state,
        own_head=head(version.own_head),
        former_head=version.former_head and head(version.former_head),
        lessons=tuple(each for each in map(lesson, version.lessons) if len(each.class_ids)),
        corrections=tuple(point for point in points if point.class_id in listed),
    )


def corrected(parent: Version, views: Array, label: str, domain: str | None) -> Version:
    """From a picture's features [views, F]. It takes the place of earlier corrections of that picture.

    The domain is by default the one most like it.
    """
    entry, head = parent.classes[parent.class_index(label)], parent.head
    if not domain and parent.lessons:
        domain = head.mean_domains[squared_distances(views[:1], head.means).argmin()]
    point = Point.of(domain or parent.latest_domain, entry.id, views, parent.spans)
    if len(kept := distinct_from(parent.corrections, [point])) >= MAX_CORRECTIONS:
        raise EdgeFsdilError(
            f"This classifier has {MAX_CORRECTIONS:,} corrections, which is the most.",
            "Teach such pictures in a lesson, or drop a correction with `edge-fsdil rollback --only VERSION`.",
        )
    rivals = head.mean_ids[point.are_same(sketch_of(head.means, parent.spans)) & (head.mean_ids != entry.id)]
    objections = tuple(
        f"This picture cannot be told from what was taught as {parent.class_name(rival)!r}. "
        "If that was taught wrongly, roll that lesson back. Otherwise teach a lesson with a few shots of both."
        for rival in rivals[:1]
    )
    origin = Origin(CORRECTION, domain=point.domain, images=1, label=entry.name, objections=objections)
    return following(parent, replace(parent, corrections=(*kept, point)), origin)


def without_correction(parent: Version, number: int) -> Version:
    """A draft without the correction that made that version, and with everything since."""
    kept = tuple(point for point in parent.corrections if point.number != number)
    if len(kept) == len(parent.corrections):
        raise EdgeFsdilError(
            f"The active version holds no correction of version {number}.", "Name one from `edge-fsdil history`."
        )
    return replace(child_of(parent, DROPPING), corrections=kept)


def carried_corrections(target: Version, before: Version, after: Version) -> Version:
    """`target` gains and loses the corrections that `after` did since `before`."""
    earlier, later = ({point.key for point in version.corrections} for version in (before, after))
    # The papers' prompts move a sketch, and a correction that was carried over has another number.
    gone = {mark for point in before.corrections if point.key not in later for mark in (point.key, point.number)}
    kept = [point for point in target.corrections if gone.isdisjoint((point.key, point.number))]
    new = [replace(point, number=None) for point in after.corrections if point.key not in earlier]
    return replace(target, corrections=(*kept, *new))
