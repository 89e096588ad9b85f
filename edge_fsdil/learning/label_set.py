"""Adding, removing and renaming classes. The prompts stay as they are, so no engine is rebuilt."""

from dataclasses import replace

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.names import clean_class_names
from edge_fsdil.head.sums import without_classes
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.prompts.methods import PER_CLASS
from edge_fsdil.versions.version import ClassEntry, Origin, Version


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
    grown = {
        name: np.concatenate([rows, np.zeros((len(added), *rows.shape[1:]), rows.dtype)])
        for name, rows in _per_class(version).items()
    }
    return replace(
        version,
        classes=version.classes + class_entries(version.backbone, added, version.next_class_id),
        next_class_id=version.next_class_id + len(added),
        state=version.state | grown,
    )


def without_class(parent: Version, name: str) -> Version:
    index = parent.class_index(name)
    class_id, classes = parent.classes[index].id, parent.classes[:index] + parent.classes[index + 1 :]
    clean_class_names(entry.name for entry in classes)
    return replace(
        child_of(parent, "remove class"),
        classes=classes,
        state=parent.state | {key: np.delete(rows, index, axis=0) for key, rows in _per_class(parent).items()},
        own_head=parent.own_head.without(class_id),
        former_head=parent.former_head and parent.former_head.without(class_id),
        lessons=without_classes(parent.lessons, [class_id]),
        corrections=tuple(point for point in parent.corrections if point.class_id != class_id),
    )


def renamed(parent: Version, old: str, new: str) -> Version:
    """Only the display name changes. The text that the prompts were learned with stays, and so does every answer."""
    index, names, classes = parent.class_index(old), list(parent.class_names), list(parent.classes)
    names[index] = new
    classes[index] = msgspec.structs.replace(classes[index], name=clean_class_names(names)[index])
    return replace(child_of(parent, "rename class"), classes=tuple(classes))


def child_of(parent: Version, action: str) -> Version:
    return following(parent, parent, Origin(action))


def following(parent: Version, model: Version, origin: Origin) -> Version:
    """The model, numbered as the parent's child."""
    return replace(model, number=parent.number + 1, parent=parent.number, origin=origin)


def _per_class(version: Version) -> Arrays:
    return {name: rows for name, rows in version.state.items() if name.startswith(PER_CLASS)}
