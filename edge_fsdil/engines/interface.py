"""What every engine offers, the description of one to build or open, and how its check ended."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from edge_fsdil.core.arrays import Array, Arrays, Operations, Tensor
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines.hardware import DeviceConfig
from edge_fsdil.head.head import judged
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.readout import HALF, PROMPTED, WHOLE, Blocks, ReadOut, spans_of

ANSWERS, FEATURES, PATCHES = "answers", "features", "patches"  # a frame takes only the first from the device

Purpose = Literal["inference", "learning", "export"]


class Choice(Struct, frozen=True):
    engine: str
    precision: str
    device: str

    def __str__(self) -> str:
        return f"{self.engine} {self.precision} on {self.device}"


REFERENCE = Choice("torch", "fp32", "cpu")  # what every other engine is checked against


class Recipe(Struct, frozen=True):
    backbone: Backbone
    choice: Choice
    purpose: Purpose
    config: DeviceConfig
    wanted: tuple[str, ...] = ()  # the graphs to open, if not all

    @property
    def graphs(self) -> tuple[str, ...]:
        """Those that are built. The next version may need the other depth at once, but seldom has prompts."""
        if self.purpose == "inference" and PROMPTED not in self.wanted:
            return HALF, WHOLE
        return self.wanted or (("image", "text") if self.backbone.has_text else ("image",))

    @property
    def has_gradients(self) -> bool:
        return self.purpose == "learning"

    @property
    def batch_size(self) -> int:
        """The most pictures in one pass. Past two a core, a CPU only takes more memory."""
        chunk = self.config.image_chunk
        if self.has_gradients:
            return chunk
        return min(chunk, 2 * self.config.thread_count) if self.choice.device == "cpu" else 4 * chunk


class Verdict(Struct, frozen=True):
    failure: str | None
    cosines: dict[str, float] = {}  # the worst beside PyTorch, by what was compared
    files: dict[str, int] = {}  # CRC-32 by name
    next_step: str = "`edge-fsdil doctor --self-test` checks it again."
    broke_at: float | None = None  # when the build or the check ended in an error, which may pass

    @classmethod
    def of_error(cls, error: EdgeFsdilError) -> "Verdict":
        return cls(error.cause, next_step=error.next_step, broke_at=time.time())


class Reader(ABC):
    """One graph, from arrays to arrays. Not safe across threads. Its twin for learning is `GradientPass`."""

    def __init__(self) -> None:
        self._held: Arrays = {}

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> list[Array]:
        """An input that is the very array of the last run is not sent to the device again, so none may be changed."""
        changed = {name: array for name, array in inputs.items() if array is not self._held.get(name)}
        self._held = {}  # after a failure, all are sent again
        found = self._run(changed, outputs)
        self._held = inputs
        return found

    @abstractmethod
    def _run(self, changed: Arrays, outputs: Sequence[str]) -> list[Array]:
        """Any other input is as it was. No later run changes the results."""


def outputs_of(xp: Operations, blocks: Blocks, given: Mapping[str, Tensor], read: ReadOut) -> dict[str, Tensor]:
    """The end of a graph that classifies. A picture's `answers` are what the head made of it, and its signature."""
    features, patches, signatures = read
    answers = xp.concatenate([judged(xp, given, features, patches, spans_of(blocks)), signatures], axis=1)
    return {ANSWERS: answers, FEATURES: features, PATCHES: patches}
