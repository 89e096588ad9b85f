"""What `bench` times, through the calls that users make and in a process of its own."""

import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from edge_fsdil.api import Classifier
from edge_fsdil.core.arrays import Array
from edge_fsdil.core.child import Send
from edge_fsdil.engines import hardware
from edge_fsdil.engines.table import EngineSettings
from edge_fsdil.measure.telemetry import PowerMeter
from edge_fsdil.pictures.drawn import stranger_picture
from edge_fsdil.versions.version import DEFAULT_METHOD

AT_ONCE, BATCH = 40, 4  # pictures, in one call and in a learning step
_WARMUP_FRAMES, _WARMUP_STEPS, _CALLS_AT_ONCE = 5, 2, 3
_STEPS_PER_VIEW = 5  # as in the paper, where the teacher sees 4 views in 20 epochs


@dataclass(frozen=True)
class Timing:
    home: Path
    settings: EngineSettings
    frames: list[Array]  # BGR
    count: int  # of frames, or of steps
    method: str | None = None  # whose steps to time
    launched: float = field(default_factory=time.time)


def time_order(order: Timing, send: Send) -> None:
    classifier = Classifier(order.home, **asdict(order.settings))
    send(time_steps(classifier, order.method, order.count) if order.method else time_frames(classifier, order))


def time_frames(classifier: Classifier, order: Timing) -> dict[str, Any]:
    classifier.predict(order.frames[0], "bgr")
    startup, version = time.time() - order.launched, classifier.store.version()
    encoder, many = classifier.store.encoder(version), list(islice(cycle(order.frames), AT_ONCE))

    def timed(pictures: Array | list[Array]) -> tuple[float, float]:
        """In all, and in the engine."""
        started, busy = time.perf_counter(), encoder.busy_seconds
        classifier.predict(pictures, "bgr")
        return time.perf_counter() - started, encoder.busy_seconds - busy

    with PowerMeter(order.settings.device.power_rails) as meter:
        singly = [timed(frame) for frame in islice(cycle(order.frames), _WARMUP_FRAMES + order.count)]
    (seconds, in_engine), memory = np.array(singly[_WARMUP_FRAMES:]).T, peak_memory_mb()
    at_once = [timed(many)[0] for _ in range(1 + _CALLS_AT_ONCE)][1:]
    classifier.store.rollback(version.number)  # moves the pointer, as a lesson does
    return percentiles(seconds) | {
        "at_once_ms": round(1000 * float(np.median(at_once)) / AT_ONCE, 2),
        "fps": round(1 / seconds.mean(), 1),
        "stages": {"engine": percentiles(in_engine), "host": percentiles(seconds - in_engine)},
        "startup_s": round(startup, 2),
        "swap_ms": round(1000 * timed(order.frames[0])[0], 1),
        "peak_memory_mb": memory,
        "watts": meter.watts and round(meter.watts, 2),
        "joules_per_frame": meter.watts and round(meter.watts * seconds.mean(), 4),
    }


def time_steps(classifier: Classifier, method: str, steps: int) -> dict[str, Any]:
    """A later domain's epochs of one batch. The mean includes the teacher's share of passes."""
    marks, version = [], classifier.store.version()

    def mark(stage: str, done: int, total: int) -> None:
        if stage == "Learning" and done in (_WARMUP_STEPS, total):
            if (cuda := sys.modules["torch"].cuda).is_initialized():
                cuda.synchronize()  # the host runs ahead of the GPU
            marks.append(time.perf_counter())

    count = BATCH * (2 if method == DEFAULT_METHOD else 1)  # the default trains on half of its shots at a time
    pictures = [stranger_picture(seed, version.backbone.image_size) for seed in range(count)]
    shots = {name: pictures[first::2] for first, name in enumerate(version.class_names[:2])}
    settings: dict[str, Any] = {"epochs": _WARMUP_STEPS + steps, "views": _WARMUP_STEPS + steps // _STEPS_PER_VIEW}
    classifier.learn("timed", shots, method=method, force=True, progress=mark, batch=BATCH, **settings)
    classifier.rollback(version.number)
    return {"step_ms": round(1000 * (marks[1] - marks[0]) / steps, 1), "peak_memory_mb": peak_memory_mb()}


def percentiles(seconds: Sequence[float] | Array) -> dict[str, float]:
    return {f"p{rank}_ms": round(1000 * float(np.percentile(seconds, rank)), 2) for rank in (50, 90, 99)}


def peak_memory_mb() -> int:
    """Linux's own counter starts anew with the program, where getrusage inherits the parent's."""
    for line in hardware.system_file("proc/self/status").splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) >> 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20
