"""From a picture's features to its probabilities, its novelty, and whether it gets a label.

`judged` is the one place where that is decided. Every engine and the export run it as the end of their graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays, Operations, Spans, Tensor
from edge_fsdil.head.corrections import SKETCH_WIDTH, Points, correction_inputs, nearest_correction, sketch_of
from edge_fsdil.head.novelty import FAR, Gauge, gauge_inputs, novelties, scores
from edge_fsdil.head.sums import windows_of
from edge_fsdil.head.vote import Linear

UNLIKE, TOO_CLOSE, NOT_TAUGHT = "unlike anything taught", "too close to call", "nothing taught yet"
REASONS = (None, NOT_TAUGHT, UNLIKE, TOO_CLOSE)  # by their numbers in a graph's output
_DOUBT_POWER = 8  # of novelty / threshold, which is the odds that the answer means nothing
_CORRECTED = 0.99  # a correction's share in the probabilities near it

# What `judged` is given, all in FP32. A graph fixes the sizes of `features`, `sketch` and `channels`.
INPUTS: dict[str, tuple[int | str, ...]] = {
    "weight": ("rows", "features"),
    "bias": ("rows",),
    "row_classes": ("rows", "classes"),
    "means": ("means", "features"),
    "mean_lengths": ("means", "domains"),
    "limits": ("means", 1),
    "counted": ("domains", "features"),
    "patch_means": ("domains", 1, "channels"),
    "whitenings": ("domains", "channels", "channels"),
    "mean_shares": ("domains",),
    "worst_shares": ("domains", 1),
    "usuals": ("domains",),
    "sketches": ("points", "sketch"),
    "sketched": ("points", "sketch"),
    "reaches": ("points",),
    "corrected_classes": ("points", "classes"),
    "mean_sketches": ("means", "sketch"),
    "mean_classes": ("means", "classes"),
    "least_lead": (1,),
    "chance": (1,),
    "is_untaught": (1,),
    "thresholds": ("batch", 1),
}


class Judged(NamedTuple):
    probabilities: Array  # [pictures, classes]
    novelties: Array  # [pictures]; NaN before the first lesson
    reasons: list[str | None]  # why each picture is unknown, or None if it has a label
    entropies: Array | None = None  # [pictures]; of each one's mixture, for a pool of prompts


def judged(xp: Operations, given: Mapping[str, Tensor], features: Tensor, patches: Tensor, spans: Spans) -> Tensor:
    """[pictures, 2 + classes]: the number of the reason, the novelty, and the probabilities."""
    is_number = xp.sum(features * features, axis=1, keepdims=True) < FAR  # an engine in 16 bits can overflow
    finite = xp.where(is_number, features, 0.0)
    domain_novelties = novelties(xp, given, *scores(xp, given, features, windows_of(patches)))
    novelty = xp.where(is_number, xp.amin(domain_novelties, axis=1, keepdims=True), FAR)

    logits = finite @ given["weight"].T + given["bias"]
    odds = xp.exp(logits - xp.amax(logits, axis=1, keepdims=True)) @ given["row_classes"]
    probabilities = odds / xp.sum(odds, axis=1, keepdims=True)

    label, distance = nearest_correction(xp, given, sketch_of(finite, spans, xp))
    probabilities = xp.where(distance < 1, probabilities + _CORRECTED * (label - probabilities), probabilities)
    novelty = xp.where(distance < 1, xp.minimum(novelty, distance / 2), novelty)

    nearly_best = xp.amax(probabilities, axis=1, keepdims=True) * (1 - given["least_lead"])
    contenders = xp.sum(xp.where(nearly_best < probabilities, 1.0, 0.0), axis=1, keepdims=True)
    excess, reason = novelty / given["thresholds"], 0.0
    for cause, holds in {
        TOO_CLOSE: contenders > 1,
        UNLIKE: excess > 1,
        NOT_TAUGHT: xp.where(distance < 1, 0.0, given["is_untaught"]) > 0,
    }.items():
        reason = xp.where(holds, float(REASONS.index(cause)), reason)
    sureness = 1 / (1 + xp.clip(excess, 0.0, 2.0) ** _DOUBT_POWER)
    return xp.concatenate([reason, novelty, sureness * probabilities + (1 - sureness) * given["chance"]], axis=1)


def fixed_sizes(spans: Spans, channels: int) -> dict[int | str, int]:
    return {"features": spans[-1].stop, "sketch": SKETCH_WIDTH * len(spans), "channels": channels}


@dataclass(eq=False)
class Head:
    """What a version gives `judged`."""

    class_ids: Array
    linear: Linear
    gauges: tuple[Gauge, ...]
    points: Points
    spans: Spans
    least_lead: float = 0.0
    chance: float = 0.0  # what each probability fades to, far from everything taught

    def __post_init__(self) -> None:
        # A row for each class in each domain
        self.means = np.vstack([np.zeros((0, self.spans[-1].stop), np.float32), *(each.means for each in self.gauges)])
        self.mean_ids = np.concatenate([self.class_ids[:0], *(each.class_ids for each in self.gauges)])
        self.mean_domains = [each.domain for each in self.gauges for _ in each.class_ids]
        self._inputs: dict[tuple[int, ...], Arrays] = {}

    @classmethod
    def of_nothing(cls, spans: Spans) -> "Head":
        return cls(np.zeros(1, np.int64), Linear.empty(spans[-1].stop), (), (), spans)

    def inputs(self, spans: Spans, channels: int) -> Arrays:
        """All but `thresholds`, for a graph with those blocks. They are the same arrays each time."""
        sizes = fixed_sizes(spans, channels)
        if (key := tuple(sizes.values())) not in self._inputs:
            self._inputs[key] = {
                name: _fitted(array, [sizes.get(axis) for axis in INPUTS[name]]) for name, array in self._own().items()
            }
        return self._inputs[key]

    def judge(self, features: Array, patches: Array, threshold: float = 1.0) -> Judged:
        """In NumPy, for pictures that were read already."""
        given = self.inputs(self.spans, patches.shape[-1]) | {"thresholds": np.float32(threshold)}
        with np.errstate(invalid="ignore"):
            return self.unpacked(judged(np, given, features, patches.astype(np.float32), self.spans))

    def unpacked(self, answers: Array, entropies: Array | None = None) -> Judged:
        """What `judged` gave."""
        novelties = answers[:, 1] if self.gauges else np.full(len(answers), np.nan)
        reasons = [REASONS[int(number)] for number in answers[:, 0].tolist()]
        return Judged(answers[:, 2 : 2 + len(self.class_ids)], novelties, reasons, entropies)

    def _own(self) -> Arrays:
        class_ids, width, classes = self.class_ids, self.spans[-1].stop, len(self.class_ids)
        linear = Linear.of(np.zeros((classes, width)), class_ids) if self.linear.is_empty else self.linear
        is_untaught = self.linear.is_empty or (classes == 1 and not self.gauges)  # not even the names tell it anything
        numbers = {"least_lead": self.least_lead, "chance": self.chance, "is_untaught": is_untaught}
        return {
            "weight": _fitted(linear.weight, [None, width]),
            "bias": linear.bias,
            "row_classes": linear.class_ids[:, None] == class_ids,
            **gauge_inputs(self.gauges or [Gauge.of_nothing(width)]),
            **correction_inputs(self.points, class_ids, self.means, self.mean_ids, self.spans),
            **{name: np.array([number]) for name, number in numbers.items()},
        }


def _fitted(array: Array, sizes: Sequence[int | None]) -> Array:
    """A graph that stops early has only the first blocks, and what reads only the embedding lacks those."""
    array = array[tuple(map(slice, sizes))]
    if any(missing := [(size or own) - own for size, own in zip(sizes, array.shape, strict=True)]):
        array = np.pad(array, [(count, 0) for count in missing])
    return np.ascontiguousarray(array, np.float32)
