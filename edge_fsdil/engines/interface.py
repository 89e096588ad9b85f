"""What every engine offers, and the description of one to build or open."""

from typing import Literal, Protocol

import numpy as np
from msgspec import Struct

from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.backbone import Backbone
from edge_fsdil.engines.device_config import DeviceConfig

Purpose = Literal["inference", "learning", "export"]

_COTANGENT_LENGTH = 32


class Engine(Protocol):
    """One frozen tower. Not safe across threads."""

    def embed(self, inputs: Arrays) -> Array:
        """Unit embeddings [rows, embedding] for the inputs that export/README.md describes."""

    def prompt_gradients(self, cotangents: Array) -> Array:
        """[losses, rows, embedding] → [losses, *prompts.shape], for the latest `embed`. Learning engines only."""


def scaled_gradients(engine: Engine, cotangents: Array) -> Array:
    """The map is linear, so each loss goes through at a size where FP16 neither underflows nor overflows."""
    sizes = np.linalg.norm(cotangents, axis=-1).max(axis=-1) / _COTANGENT_LENGTH + np.float32(1e-30)
    return engine.prompt_gradients(cotangents / sizes[:, None, None]) * sizes[:, None, None, None, None]


class Choice(Struct, frozen=True):
    engine: str
    precision: str
    device: str

    def __str__(self) -> str:
        return f"{self.engine} {self.precision} on {self.device}"


class Recipe(Struct, frozen=True):
    backbone: Backbone
    choice: Choice
    purpose: Purpose
    config: DeviceConfig

    @property
    def towers(self) -> tuple[str, ...]:
        return ("image", "text") if self.backbone.has_text and self.purpose != "inference" else ("image",)

    @property
    def has_gradients(self) -> bool:
        return self.purpose == "learning"
