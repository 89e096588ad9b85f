"""Adding, removing and renaming classes. The prompts stay as they are, so no engine is rebuilt."""

from dataclasses import replace

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.core.head import Head
from edge_fsdil.core.names import clean_class_names
from edge_fsdil.core.version import Origin, Version
from edge_fsdil.learning.method import PER_CLASS


def with_classes(version: Version, names: list[str]) -> Version:
    """The same version with room for more classes, of which its head knows nothing yet."""
    from edge_fsdil.learning.first_version import class_entries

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
    records = (record.without(class_id) for record in parent.statistics)
    return replace(
        child_of(parent, "remove class"),
        classes=classes,
        state=parent.state | {key: np.delete(rows, index, axis=0) for key, rows in _per_class(parent).items()},
        head=parent.head.without(class_id),
        statistics=tuple(record for record in records if len(record.class_ids)),
    )


def renamed(parent: Version, old: str, new: str) -> Version:
    """Only the display name changes. The text that the prompts were learned with stays, and so does every answer."""
    index, names, classes = parent.class_index(old), list(parent.class_names), list(parent.classes)
    names[index] = new
    classes[index] = msgspec.structs.replace(classes[index], name=clean_class_names(names)[index])
    return replace(child_of(parent, "rename class"), classes=tuple(classes))


def child_of(parent: Version, action: str, head: Head | None = None) -> Version:
    return replace(
        parent, number=parent.number + 1, parent=parent.number, origin=Origin(action), head=head or parent.head
    )


def _per_class(version: Version) -> Arrays:
    return {name: rows for name, rows in version.state.items() if name.startswith(PER_CLASS)}
