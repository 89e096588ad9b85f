"""`bench`: every engine that passes its check, timed on a scratch classifier of ten classes."""

import json
import logging
import pickle
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
import tomlkit

from edge_fsdil.cameras.pictures import prepare
from edge_fsdil.cameras.scene import LIGHTS, STATES, gate_picture
from edge_fsdil.cameras.video import recording_frames
from edge_fsdil.classifier.classifier import answer
from edge_fsdil.core.arrays import Array, Arrays
from edge_fsdil.core.child import Child, Send
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines import hardware
from edge_fsdil.engines.device_config import DeviceConfig, load_device_config
from edge_fsdil.engines.encoder import Encoder
from edge_fsdil.engines.interface import Choice, Purpose, Recipe
from edge_fsdil.engines.selection import candidates, passing_verdict, require_library, select
from edge_fsdil.measure import telemetry
from edge_fsdil.measure.telemetry import PowerMeter
from edge_fsdil.model.backbone import DEFAULT_BACKBONE, PAPERS_BACKBONE, Backbone
from edge_fsdil.model.readout import Outputs
from edge_fsdil.site.api import Classifier
from edge_fsdil.site.config import Config
from edge_fsdil.versions.store import Home

CLASSES = ("bottle", "box", "can", "cup", "jar", "carton", "bag", "tube", "tray", "crate")
_ROUNDS, _COMPARED_STEPS = 3, 5

log = logging.getLogger(__name__)


def home_backbone(home: Path | None, name: str | None, image_size: int | None) -> tuple[str, int | None]:
    if name is None and Home(home).exists():
        backbone = Home(home).active().backbone
        return backbone.name, image_size or backbone.image_size
    return name or DEFAULT_BACKBONE, image_size


def scratch_classifier(
    home: Path, backbone: str, image_size: int | None, video: str | None, **options: Any
) -> Classifier:
    """With a lesson, as one in use has. Its labels mean nothing."""
    classifier, frames = Classifier.create(home, CLASSES, backbone, image_size, **options), sample_frames(video)
    shots = {name: [frames[index % len(frames)]] for index, name in enumerate(CLASSES)}
    classifier.learn("bench", shots, color="bgr", force=True)
    classifier.close()
    return classifier


def run_benchmark(
    home: Path | None,
    config: Config,
    name: str | None,
    image_size: int | None,
    video: Path | None,
    frames: int,
    learning: bool,
) -> dict[str, Any]:
    device, source = load_device_config(config.device_config), str(video) if video else None
    sample_frames(source)
    results: dict[str, Any] = {"engines": [], "learning": [], "skipped": []}
    purposes: dict[Purpose, str] = (
        {"inference": "engines", "learning": "learning"} if learning else {"inference": "engines"}
    )
    with TemporaryDirectory() as scratch:
        flags: dict[str, Any] = {
            "engine": config.engine,
            "precision": config.precision,
            "device_config": config.device_config,
        }
        classifier = scratch_classifier(Path(scratch, "home"), *home_backbone(home, name, image_size), source, **flags)
        backbone = classifier.store.version().backbone
        for purpose, key in purposes.items():
            for choice in candidates(purpose, device, config.engine, config.precision):
                if purpose == "inference" and config.precision not in ("auto", choice.precision):
                    continue
                try:
                    require_library(choice)
                    passing_verdict(Recipe(backbone, choice, purpose, device))
                    log.info("Timing %s with %s.", purpose, choice)
                    count = STEPS if purpose == "learning" else frames
                    timings = time_in_child(Path(scratch), choice, device, purpose, source, count)
                    results[key].append(msgspec.structs.asdict(choice) | timings)
                except EdgeFsdilError as error:
                    results["skipped"].append(f"{purpose} with {choice}: {error.cause}")
    if not results["engines"]:
        raise EdgeFsdilError(f"No engine could be timed: {' '.join(results['skipped'])}", "Run `edge-fsdil doctor`.")
    meter = telemetry.PowerMeter(device.power_rails)
    return results | {
        "backbone": backbone.name,
        "image_size": backbone.image_size,
        "hardware": hardware.board() or hardware.describe(),
        "threads": device.thread_count,
        "frames": frames,
        "power": {"available": meter.reason is None, "reason": meter.reason, "rails": list(meter.rails)},
        "power_mode": telemetry.power_mode(),
        "temperature_c": telemetry.hottest_celsius(),
    }


def run_comparison(config: Config, video: Path | None, frames: int, learning: bool) -> dict[str, Any]:
    """What `auto` chooses, beside open_clip's ViT-B/16 in FP32: at the default settings, and at equal work."""
    from edge_fsdil.model.checkpoints import openai_clip_file
    from edge_fsdil.model.loading import obtain_backbone

    device, source = load_device_config(config.device_config), str(video) if video else None
    flags: dict[str, Any] = {key: getattr(config, key) for key in ("engine", "precision", "device_config")}
    order: dict[str, Any] = {"model": PAPERS_BACKBONE.partition("/")[0], "weights": openai_clip_file(PAPERS_BACKBONE)}
    order |= {"device": device.device, "texts": [f"a photo of a {name}." for name in CLASSES]}

    def ours(scratch: Path, backbone: Backbone, purpose: Purpose, count: int) -> dict[str, Any]:
        choice = select(backbone, purpose, device, config.engine, config.precision).recipe.choice
        return {purpose: str(choice)} | time_in_child(scratch, choice, device, purpose, source, count)

    def theirs(purpose: Purpose, count: int) -> dict[str, Any]:
        given = order | {"purpose": purpose, "count": count, "launched": time.time()}, sample_frames(source)
        command = [sys.executable, str(Path(__file__).with_name("baseline.py"))]
        ended = subprocess.run(command, input=pickle.dumps(given), capture_output=True, check=False)
        if ended.returncode:
            last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise EdgeFsdilError(f"open_clip could not be timed: {last_words}.", "Run `edge-fsdil doctor`.")
        return dict(json.loads(ended.stdout.splitlines()[-1]))

    with TemporaryDirectory() as place:
        runs: dict[str, Callable[[Purpose, int], dict[str, Any]]] = {"open_clip": theirs}
        for name, chosen in {
            "default settings": (DEFAULT_BACKBONE, None),
            "equal work": (PAPERS_BACKBONE, 224),
        }.items():
            made = scratch_classifier(Path(place, name, "home"), *chosen, source, **flags).status()
            runs[name] = partial(ours, Path(place, name), obtain_backbone(made.backbone, made.image_size))
        # They take turns, so that a slow spell of the machine hits all.
        rounds = [{name: run("inference", frames) for name, run in runs.items()} for _ in range(_ROUNDS)]
        rows = {name: sorted((each[name] for each in rounds), key=itemgetter("p50_ms"))[_ROUNDS // 2] for name in runs}
        times = {name: {"frame_ms": row["p50_ms"], "startup_s": row["startup_s"]} for name, row in rows.items()}
        for name, run in runs.items() if learning else ():
            step = run("learning", _COMPARED_STEPS)
            times[name]["step_ms"], rows[name]["learning"] = step.get("step_ms") or step["p50_ms"], step.get("learning")
    return {
        "hardware": hardware.board() or hardware.describe(),
        "engines": {
            name: [row.get("inference"), row.get("learning")] for name, row in rows.items() if name != "open_clip"
        },
        "times": times,
        "ratios": {
            name: {key: round(times["open_clip"][key] / value, 2) for key, value in row.items()}
            for name, row in times.items()
            if name != "open_clip"
        },
    }


def time_in_child(
    scratch: Path, choice: Choice, device: DeviceConfig, purpose: Purpose, video: str | None, count: int
) -> dict[str, Any]:
    """`count` is of frames, or of learning steps."""
    device_file = scratch / "device.toml"
    device_file.write_text(tomlkit.dumps(msgspec.to_builtins(msgspec.structs.replace(device, device=choice.device))))
    options = {"engine": choice.engine, "precision": choice.precision, "device_config": str(device_file)}
    order = Timing(scratch / "home", options, purpose, video, count)
    return Child("edge_fsdil.measure.benchmark:time_order", order, "The timing").result(dict)


BATCH, STEPS = 4, 20
_WARMUP_FRAMES, _KEPT_FRAMES = 5, 8
_WARMUP_STEPS = 2
_STEPS_PER_VIEW = 5  # as by default, where the teacher sees 4 views in 20 epochs


@dataclass(frozen=True)
class Timing:
    home: Path
    options: dict[str, Any]
    purpose: Purpose
    video: str | None
    count: int  # of frames, or of steps
    launched: float = field(default_factory=time.time)


def time_order(order: Timing, send: Send) -> None:
    classifier, frames = Classifier(order.home, **order.options), sample_frames(order.video)
    if order.purpose == "learning":
        send(time_learning(classifier, frames, order.count))
    else:
        send(time_inference(classifier, frames, order.count, order.launched))


def sample_frames(video: str | None) -> list[Array]:
    """A few BGR frames, which are reused so that they take little memory."""
    if video:
        pictures = [frame.pixels.array() for frame in islice(recording_frames(Path(video)), 0, 10 * _KEPT_FRAMES, 10)]
    else:
        pictures = [gate_picture(state, light, 0) for state in STATES for light in LIGHTS]
    return [np.ascontiguousarray(picture[..., ::-1]) for picture in pictures]


def percentiles(seconds: Sequence[float] | Array) -> dict[str, float]:
    return {f"p{rank}_ms": round(1000 * float(np.percentile(seconds, rank)), 2) for rank in (50, 90, 99)}


def peak_memory_mb() -> int:
    """Linux's own counter starts anew with the program, where getrusage inherits the parent's."""
    for line in hardware.system_file("proc/self/status").splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) >> 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20


class _TimedEncoder(Encoder):
    def __init__(self, encoder: Encoder) -> None:
        vars(self).update(vars(encoder))
        self.seconds = 0.0

    def read(self, inputs: Arrays, depth: int | None = None) -> Outputs:
        started = time.perf_counter()
        outputs = super().read(inputs, depth)
        self.seconds += time.perf_counter() - started
        return outputs


def stage_seconds(classifier: Classifier, frame: Array) -> list[float]:
    """For one BGR frame: preparing it, the engine, and the head."""
    started, version = time.perf_counter(), classifier.store.version()
    encoder = _TimedEncoder(classifier.store.encoder(version))
    pixels = prepare(frame, version.backbone.image_size, None, "bgr")
    prepared = time.perf_counter()
    answer(version, encoder, pixels[None])
    return [prepared - started, encoder.seconds, time.perf_counter() - prepared - encoder.seconds]


def time_inference(classifier: Classifier, frames: list[Array], count: int, launched: float) -> dict[str, Any]:
    classifier.predict(frames[0], "bgr")
    startup, version = time.time() - launched, classifier.store.version()
    with PowerMeter(classifier.store.encoder(version).device_config.power_rails) as meter:
        timed = [stage_seconds(classifier, frame) for frame in islice(cycle(frames), _WARMUP_FRAMES + count)]
    stages = np.array(timed[_WARMUP_FRAMES:])
    seconds, memory = stages.sum(axis=1), peak_memory_mb()

    classifier.store.rollback(version.number)  # moves the pointer, as a learn does
    started = time.perf_counter()
    classifier.predict(frames[0], "bgr")
    return percentiles(seconds) | {
        "fps": round(1 / seconds.mean(), 1),
        "stages": {
            name: percentiles(stage) for name, stage in zip(("prepare", "engine", "head"), stages.T, strict=True)
        },
        "startup_s": round(startup, 2),
        "swap_ms": round(1000 * (time.perf_counter() - started), 1),
        "peak_memory_mb": memory,
        "watts": meter.watts and round(meter.watts, 2),
        "joules_per_frame": meter.watts and round(meter.watts * seconds.mean(), 4),
    }


def time_learning(classifier: Classifier, frames: list[Array], steps: int) -> dict[str, Any]:
    """A later domain's epochs of one batch. The mean includes the teacher's share of passes."""
    marks, version = [], classifier.store.version()

    def mark(stage: str, done: int, total: int) -> None:
        if stage == "Learning" and done in (_WARMUP_STEPS, total):
            if (cuda := sys.modules["torch"].cuda).is_initialized():
                cuda.synchronize()  # the host runs ahead of the GPU
            marks.append(time.perf_counter())

    shots = {name: [frame] for name, frame in zip(version.class_names[:BATCH], cycle(frames))}
    settings: dict[str, Any] = {"epochs": _WARMUP_STEPS + steps, "views": _WARMUP_STEPS + steps // _STEPS_PER_VIEW}
    classifier.learn("timed", shots, color="bgr", method="pgo-ben", force=True, progress=mark, batch=BATCH, **settings)
    classifier.rollback(version.number)
    return {"step_ms": round(1000 * (marks[-1] - marks[0]) / steps, 1), "peak_memory_mb": peak_memory_mb()}
