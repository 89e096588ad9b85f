"""What every engine offers, and the description of one to build or open."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.engines.device_config import DeviceConfig
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.readout import HALF, PROMPTED, WHOLE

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

    def layers(self, tower: str) -> int:
        return int(getattr(self.backbone.architecture, tower).layers)


def tower_of(graph: str) -> str:
    return "text" if graph == "text" else "image"


class Reader(ABC):
    """One graph, from arrays to arrays. Not safe across threads. Its twin for learning is `Learner`."""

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
