"""One classified frame or picture."""

from dataclasses import dataclass, field
from typing import Any

from edge_fsdil.api.results import Prediction
from edge_fsdil.core.arrays import Array
from edge_fsdil.live.decisions import State


@dataclass(frozen=True, eq=False)
class Reading:
    source: str
    frame: int | None
    time: float  # Unix seconds
    version: int
    state: State
    prediction: Prediction | None = None  # None while the camera is unavailable
    latency_ms: float | None = None
    camera_fps: float | None = None
    reused: bool = False  # the scene was unchanged, so the engine did not run
    pixels: Array | None = field(default=None, repr=False)

    def as_json(self) -> dict[str, Any]:
        told = {
            name: getattr(self.prediction, name, None) for name in ("label", "best", "confidence", "novelty", "entropy")
        }
        return {
            "source": self.source,
            "frame": self.frame,
            "time": self.time,
            **told,
            "version": self.version,
            "latency_ms": self.latency_ms,
            "state": self.state.name,
            "available": self.state.available,
            "camera_fps": self.camera_fps,
            "reused": self.reused,
        }
