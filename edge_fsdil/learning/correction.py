"""A correction as a change of version. head/corrections.py says where it acts."""

from dataclasses import replace

from edge_fsdil.core.arrays import Array, squared_distances
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_CORRECTIONS
from edge_fsdil.head.corrections import Point, distinct_from, sketch_of
from edge_fsdil.learning.label_set import child_of
from edge_fsdil.versions.store import CORRECTION, DROPPING
from edge_fsdil.versions.version import Origin, Version


def corrected(parent: Version, views: Array, label: str, domain: str | None) -> Version:
    """From a picture's features [views, F]. It takes the place of earlier corrections of that picture.

    The domain is by default the one most like it.
    """
    entry, head = parent.classes[parent.class_index(label)], parent.head
    point = Point.of(domain or _nearest_domain(parent, views[:1]), entry.id, views, parent.spans)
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
    return replace(child_of(parent, CORRECTION), origin=origin, corrections=(*kept, point))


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


def _nearest_domain(version: Version, features: Array) -> str:
    head = version.head
    return (
        head.mean_domains[squared_distances(features, head.means).argmin()]
        if version.lessons
        else version.latest_domain
    )
