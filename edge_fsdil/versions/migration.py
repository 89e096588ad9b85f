"""Formats 1 to 3 in the terms of format 4. Nothing else knows them.

A version goes on answering with the head that it stored, until its lessons change. Its sums lose the axes from which
their shots could be solved for, and its corrections become sketches.
"""

from dataclasses import replace

import msgspec
import numpy as np

from edge_fsdil.core.arrays import Array, Arrays, checksum
from edge_fsdil.core.names import name_key
from edge_fsdil.head.corrections import SKETCH_WIDTH, Point, sketch_of
from edge_fsdil.head.sums import Outline, Sums, by_domain, leading_axes, per_block, stacked_axes
from edge_fsdil.head.trial import STRANGERS
from edge_fsdil.head.tuning import Tuning
from edge_fsdil.head.vote import Linear
from edge_fsdil.model.readout import Blocks, spans_of, standard_blocks
from edge_fsdil.pictures.region import Region
from edge_fsdil.versions.version import SUMS_ONLY, Version, outline

# These formats met no strangers and no views, so they get what CLIP's commonly show.
_VIEW_DISTANCES = {"grid": 0.17, "maximum": 0.03, "embedding": 0.05}  # squared
_STRANGER_DISTANCES = {"grid": 0.8, "maximum": 0.1, "embedding": 0.9}
_STRANGER_SHARE = 0.5  # of the windows' squared length, by which a stranger's differ in every direction
_ROOM = 0.15  # for the error of these estimates: what was known must stay known


class _Sight(msgspec.Struct):
    outlines: tuple[Outline, ...] = ((),)
    patch_reach: float = 0.0  # over 1 where later prompts moved the patches far


class _Entry(msgspec.Struct):
    domain: str
    absorbed: tuple[str, ...] = ()
    sights: tuple[_Sight, ...] = ()  # for each class
    region: Region | None = None  # format 1, in place of those


class _Manifest(msgspec.Struct):
    """What it has beside the fields of a version."""

    statistics: tuple[_Entry, ...]
    blocks: Blocks = ()  # format 1 read only the embedding
    head_blocks: Blocks = ()


def former_checksum(format: int, manifest: bytes, tensors: Arrays) -> str:
    return checksum(manifest if format == 1 else b"%d %b" % (format, manifest), tensors.items())


def migrated(format: int, described: bytes, tensors: Arrays) -> Version:
    manifest, parts = msgspec.json.decode(described, type=_Manifest), dict[str, Arrays]()
    for name, tensor in tensors.items():
        part, field = name.split(".", 1) if name.startswith("state.") else name.rsplit(".", 1)
        parts.setdefault(part, {})[field] = tensor
    trained = {"state": parts.get("state", {}), "prompts": parts["prompts"]}
    trained["own_head"] = parts["own_head" if format > 1 else "head"]
    version = msgspec.convert(msgspec.json.decode(described) | trained | {"blocks": (), "tuning": {}}, Version)
    standard = standard_blocks(version.backbone.architecture)
    blocks = (manifest.blocks or standard[-1:]) if manifest.statistics else standard

    records = [parts[f"statistics.{at}"] for at in range(len(manifest.statistics))]
    taught = [class_id for record in records if "pulls" not in record for class_id in record["class_ids"].tolist()]
    lessons, points = [], list[Point]()
    for at, (entry, record) in enumerate(zip(manifest.statistics, records, strict=True)):
        sums = _sums(entry, record, parts.get(f"patches.{at}"), blocks)
        if "pulls" in record:  # corrections, which also stood in for a lesson of any class that had none
            points += _points(sums, record.get("dropped"), blocks)
            sums = sums.with_rows(~np.isin(sums.class_ids, taught))
        if len(sums.class_ids):
            lessons.append(sums)
    if points and version.origin.action == "correct":
        points[-1] = replace(points[-1], number=version.number)

    head = _widened(Linear(**parts["head"]), manifest.head_blocks or standard[-1:], blocks)
    if format == 3 and points:  # after a row for each class in each domain, it had one for each correction
        whole = len(by_domain(lessons)) * len(np.unique(head.class_ids))
        head = Linear(*(rows[: max(whole, len(rows) - len(points))] for rows in vars(head).values()))
    if format == 1:  # it did not store that head. Where it was blended in, the mean of each class's rows stands in
        class_ids = head.class_ids[:0] if version.method == SUMS_ONLY else np.unique(head.class_ids)
        version = replace(version, own_head=version.own_head.for_classes(class_ids))
    version = replace(version, blocks=blocks, lessons=tuple(lessons), corrections=tuple(points))
    return replace(version, former_head=head) if lessons else version


def _sums(entry: _Entry, record: Arrays, patches: Arrays | None, blocks: Blocks) -> Sums:
    spans, least = spans_of(blocks), _view_distances(blocks) / 2
    counts, root, tuning = record["counts"], record["scatter_root"].astype(np.float32), Tuning()
    means, shots = (record["means"] + record.get("drift", 0)).astype(np.float32), int(counts.sum())
    variances = per_block((root**2).sum(axis=0) + record.get("leftover", 0), spans) / shots
    # A third of the axes, since each shot's own direction can no longer be told, to be left out.
    most = min((shots - len(counts)) // 3, len(root) // 2, tuning.lesson_axes)
    axes = stacked_axes([leading_axes(root[:, span], most) for span in spans]) / shots**0.5
    # Formats 1 and 2 name no lessons, and format 3 named theirs by the domain alone, below 0.
    unnamed = int(checksum(name_key(entry.domain).encode(), [("", counts), ("", means)])[:15], 16)
    ids = tuple(each if each >= 0 else unnamed for each in record.get("lessons", np.array([-1])).tolist())
    seen = [each for sight in entry.sights for each in sight.outlines] if entry.sights else [outline(entry.region)]
    spreads, outlines = np.tile(variances, (len(counts), 1)), tuple(dict.fromkeys(seen))
    sums = Sums(entry.domain, record["class_ids"], counts, counts, means, spreads, variances + least, axes)
    sums = replace(sums, ids=ids, absorbed=entry.absorbed, outlines=outlines)
    distances = np.maximum(variances * (shots + len(counts)) / max(shots - len(counts), 1), least)  # of a new picture
    far = sum(_STRANGER_DISTANCES[block.kind] for block in blocks)
    usual, strangers = np.log([max(distances.sum(), far / 4), far])
    if patches:
        mean, covariance, oddness, strangers = _patch_sums(patches, tuning)
        room = np.log(max(1, *(sight.patch_reach for sight in entry.sights)))
        usual = tuning.mean_share * np.log(distances[-1]) + (1 - tuning.mean_share) * oddness + room + _ROOM
        sums, strangers = replace(sums, patch_mean=mean, patch_covariance=covariance), strangers + room
    return replace(sums, usuals=np.full(len(counts), usual), strangers=np.full(STRANGERS, strangers))


def _patch_sums(patches: Arrays, tuning: Tuning) -> tuple[Array, Array, float, float]:
    """The first tap's mean and covariance, and the scores of held-out shots and of strangers."""
    mean, (count, total) = patches["mean"][0], patches["trials"][:2, 0]
    lower = np.zeros((len(mean), len(mean)), np.float32)
    lower[np.tri(len(mean), dtype=bool)] = patches["covariance"][0]
    variances = np.linalg.eigvalsh(lower).clip(1e-9)
    now, then = (1 / (variances + ridge * variances.mean()) for ridge in (tuning.patch_ridge, 1))
    held_out = count**-0.6 - 0.9 + total / (count + 0.5) + np.log(variances @ now / (variances @ then))
    strangers = np.log(_STRANGER_SHARE * (np.square(mean).mean() + variances.mean()) * now.mean())
    return mean, lower + np.tril(lower, -1).T, float(held_out), float(strangers)


def _points(sums: Sums, dropped: Array | None, blocks: Blocks) -> list[Point]:
    """Where some of a block was `dropped`, the rest is not the picture's own."""
    are_kept = np.ones(sums.spreads.shape, bool) if dropped is None else dropped < 1e-3
    sketches = np.where(are_kept.repeat(SKETCH_WIDTH, axis=1), sketch_of(sums.means, spans_of(blocks)), np.nan)
    reaches = (are_kept * (_view_distances(blocks) + sums.spreads)).sum(axis=1)
    return [Point(sums.domain, *row) for row in zip(sums.class_ids.tolist(), sketches, reaches.tolist(), strict=True)]


def _view_distances(blocks: Blocks) -> Array:
    return np.array([_VIEW_DISTANCES[block.kind] for block in blocks], np.float32)


def _widened(head: Linear, read: Blocks, blocks: Blocks) -> Linear:
    """From the blocks that it read to all of them."""
    spans = spans_of(blocks)
    weight, places = np.zeros((len(head.weight), spans[-1].stop)), dict(zip(blocks, spans, strict=True))
    for block, span in zip(read, spans_of(read), strict=True):
        weight[:, places[block]] = head.weight[:, span]
    return Linear.of(weight, head.class_ids, head.bias)
