"""The one place where a picture gets its label, or a reason for having none.

The first of these that holds makes it unknown: a doubt about its crop, a reason of the head's, or a confidence
below the least that its view demands.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.names import name_key
from edge_fsdil.engines.encoder import Encoder
from edge_fsdil.head.head import Judged
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.versions.version import Version

BELOW_LEAST = "below its least confidence"


class Demands(NamedTuple):
    """What a view asks of a picture before it gets a label."""

    unknown_threshold: float = 1.0
    least_confidence: Mapping[str, float] = {}  # by class, as its owner wrote them

    def least_confidences(self, classes: Collection[str]) -> dict[str, float]:
        least = {name_key(name): share for name, share in self.least_confidence.items()}
        # One for a class that is not there, such as a misspelled one, may have been meant for any other.
        stray = max((least[key] for key in least.keys() - map(name_key, classes)), default=0.0)
        return {name: least.get(name_key(name), stray) for name in classes}


@dataclass(frozen=True)
class Prediction:
    label: str | None  # None is unknown
    best: str
    confidence: float  # 0 to 1
    version: int
    probabilities: dict[str, float]
    novelty: float | None  # distance from what was learned; unknown above `unknown_threshold`
    entropy: float | None  # of VPrompt's mixture
    reason: str | None = None  # why it is unknown, in words
    untaught: tuple[str, ...] = ()  # the classes of which no picture was learned

    @property
    def withheld(self) -> str | None:
        """The label that only a least confidence kept it from having."""
        return self.best if self.reason == BELOW_LEAST else None


class Answer(NamedTuple):
    crop: Crop
    prediction: Prediction
    signature: Array  # a short unit vector that is alike for pictures that look alike, whatever the version


def answers(version: Version, encoder: Encoder, asked: Iterable[tuple[Crop, Demands]]) -> Iterator[Answer]:
    """In their order. They are taken a batch at a time, so that no more are in memory."""
    waiting = iter(asked)
    while batch := list(islice(waiting, encoder.batch_size)):
        images = np.array([crop.pixels for crop, _ in batch])
        thresholds = [demands.unknown_threshold for _, demands in batch]
        judged, signatures = encoder.answer(version.graph, version.prompts, version.head, images, thresholds)
        for index, (crop, demands) in enumerate(batch):
            yield Answer(crop, prediction_of(version, judged, index, crop.doubt, demands), signatures[index])


def prediction_of(version: Version, judged: Judged, index: int, doubt: str | None, demands: Demands) -> Prediction:
    """For one of the pictures that the version's head has judged, in an engine or in NumPy."""
    names, shares, novelty = version.class_names, judged.probabilities[index].tolist(), float(judged.novelties[index])
    confidence = max(shares)
    best = names[shares.index(confidence)]
    reason = doubt or judged.reasons[index]
    if not reason and demands.least_confidence and confidence < demands.least_confidences(names)[best]:
        reason = BELOW_LEAST
    return Prediction(
        label=None if reason else best,
        best=best,
        confidence=confidence,
        version=version.number,
        probabilities=dict(zip(names, shares, strict=True)),
        novelty=None if math.isnan(novelty) else novelty,
        entropy=None if judged.entropies is None else float(judged.entropies[index]),
        reason=reason,
        untaught=version.untaught,
    )
