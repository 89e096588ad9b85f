"""`bench`: a scratch classifier, taught as users teach theirs, on every engine or beside the peers."""

import json
import logging
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tomlkit

from edge_fsdil.api import Classifier
from edge_fsdil.core.arrays import Array
from edge_fsdil.core.child import Child
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines import hardware
from edge_fsdil.engines.hardware import DeviceConfig
from edge_fsdil.engines.interface import Choice, Purpose, Recipe
from edge_fsdil.engines.selection import passing_verdict, select
from edge_fsdil.engines.table import EngineSettings, candidates, require_library
from edge_fsdil.measure import telemetry
from edge_fsdil.measure.bench.timing import AT_ONCE, Timing
from edge_fsdil.model.backbone import DEFAULT_BACKBONE, DEFAULT_SIZE, PAPERS_BACKBONE
from edge_fsdil.model.readout import HALF, blocks_of
from edge_fsdil.pictures.crops import Picture, to_pixels
from edge_fsdil.pictures.drawn import STATES, gate_picture
from edge_fsdil.pictures.folders import read_examples
from edge_fsdil.pictures.video import recording_frames
from edge_fsdil.versions.store import Home
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Version
from edge_fsdil.workbench.shots import choose_shots

_SHOTS, _KEPT_FRAMES, _ROUNDS, _STEPS, _COMPARED_STEPS = 4, 8, 3, 20, 5
_COMPARED = {"frame_ms": "p50_ms", "at_once_ms": "at_once_ms", "startup_s": "startup_s"}
_ROWS = (
    ("default settings", DEFAULT_SIZE, DEFAULT_METHOD),
    ("every layer", DEFAULT_SIZE, DEFAULT_METHOD),
    ("equal work", 224, "pgo-ben"),
)

NameAndSize = tuple[str, int | None]  # of a backbone

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    shots: dict[str, list[Picture]]
    frames: list[Array]  # BGR; a few, which are reused so that they take little memory

    @classmethod
    def of(cls, folder: Path | None, video: Path | None) -> "Sample":
        """By default of the demo's drawn gate."""
        drawn = ((state, [gate_picture(state, "day", seed) for seed in range(2 * _SHOTS)]) for state in STATES)
        shots, rest = choose_shots(read_examples(folder).learn if folder else dict(drawn), _SHOTS, 0)
        if len(shots := {name: own for name, own in shots.items() if own}) < 2:
            raise EdgeFsdilError(f"{folder} has pictures of only one class.", "Give a folder with two or more.")
        if video:
            pixels = (frame.pixels for frame in islice(recording_frames(video), 0, None, 10))
        else:
            pixels = (to_pixels(each) for each in chain(*rest.values(), *shots.values()))
        return cls(shots, [np.ascontiguousarray(each.array()[..., ::-1]) for each in islice(pixels, _KEPT_FRAMES)])

    def taught(
        self, home: Path, backbone: NameAndSize, settings: EngineSettings, learning: bool, every_layer: bool = False
    ) -> Version:
        with Classifier.create(home, self.shots, *backbone, **asdict(settings)) as classifier:
            classifier.learn("bench", self.shots, method=None if learning else SUMS_ONLY, force=True)
            if every_layer:  # which any correction needs
                name, (shot, *_) = next(iter(self.shots.items()))
                classifier.correct(shot, name)
            return classifier.store.version()


def home_backbone(home: Path | None, name: str | None, image_size: int | None) -> NameAndSize:
    if name is None and Home(home).exists():
        backbone = Home(home).active().backbone
        return backbone.name, image_size or backbone.image_size
    return name or DEFAULT_BACKBONE, image_size


def run_benchmark(
    backbone: NameAndSize, settings: EngineSettings, sample: Sample, frames: int, learning: bool
) -> dict[str, Any]:
    device, skipped = settings.device, list[str]()

    def each_engine(home: Path, version: Version, purpose: Purpose, count: int) -> Iterator[dict[str, Any]]:
        method = DEFAULT_METHOD if purpose == "learning" else None
        wanted = ("text",) if method and version.backbone.has_text else ()
        for choice in candidates(purpose, settings):
            if purpose == "inference" and settings.precision not in ("auto", choice.precision):
                continue
            try:
                require_library(choice)
                passing_verdict(Recipe(version.backbone, choice, purpose, device, wanted))
                log.info("Timing %s with %s.", purpose, choice)
                yield msgspec.structs.asdict(choice) | _time_ours(home, choice, device, sample, count, method)
            except EdgeFsdilError as error:
                skipped.append(f"{purpose} with {choice}: {error.cause}")

    with TemporaryDirectory() as scratch:
        home = Path(scratch, "home")
        version = sample.taught(home, backbone, settings, learning)
        engines = list(each_engine(home, version, "inference", frames))
        steps = list(each_engine(home, version, "learning", _STEPS)) if learning else []
    if not engines:
        raise EdgeFsdilError(f"No engine could be timed: {' '.join(skipped)}", "Run `edge-fsdil doctor`.")
    meter = telemetry.PowerMeter(device.power_rails)
    return {
        "engines": engines,
        "learning": steps,
        "skipped": skipped,
        "backbone": version.backbone.name,
        "image_size": version.backbone.image_size,
        "layers": _layers(version),
        "hardware": hardware.board() or hardware.describe(),
        "threads": device.thread_count,
        "frames": frames,
        "power": {"available": meter.reason is None, "reason": meter.reason, "rails": list(meter.rails)},
        "power_mode": telemetry.power_mode(),
        "temperature_c": telemetry.hottest_celsius(),
    }


def run_comparison(settings: EngineSettings, sample: Sample, frames: int, learning: bool) -> dict[str, Any]:
    """What `auto` chooses, beside open_clip as it comes and beside the quickest bare tower at the default size."""
    from edge_fsdil.model.checkpoints import openai_clip_file

    device, engines = settings.device, dict[str, list[str]]()
    on_gpu = device.device == "cuda" and hardware.gpu() is not None
    bare = "CUDA graph" if on_gpu else "OpenVINO" if find_spec("openvino") else None
    with TemporaryDirectory() as scratch:
        order: dict[str, Any] = {
            "model": PAPERS_BACKBONE.partition("/")[0],
            "weights": openai_clip_file(PAPERS_BACKBONE, keep=True),  # where open_clip's users have it
        }
        order |= {"device": "cuda" if on_gpu else "cpu", "threads": device.thread_count, "at_once": AT_ONCE}
        order |= {"texts": [f"a photo of a {name}." for name in sample.shots], "size": DEFAULT_SIZE, "scratch": scratch}
        runs: dict[str, Callable[[], dict[str, Any]]] = {
            name: partial(_time_peer, order | {"work": name, "count": frames}, sample)
            for name in ("open_clip", bare)
            if name
        }
        steps = {"open_clip": partial(_time_peer, order | {"work": "step", "count": _COMPARED_STEPS}, sample)}
        purposes: list[Purpose] = ["inference", "learning"] if learning else ["inference"]
        layers, stops_early = dict[str, int](), False
        for name, size, method in _ROWS:
            if name == "every layer" and not stops_early:  # the default has shown that already
                continue
            home = Path(scratch, name)
            version = sample.taught(home, (PAPERS_BACKBONE, size), settings, learning, name != "default settings")
            stops_early = version.graph == HALF
            chosen = [select(version.backbone, each, settings).recipe.choice for each in purposes]
            runs[name] = partial(_time_ours, home, chosen[0], device, sample, frames)
            steps[name] = partial(_time_ours, home, chosen[-1], device, sample, _COMPARED_STEPS, method)
            engines[name], layers[name] = list(map(str, chosen)), _layers(version)
        rounds = [{name: run() for name, run in runs.items()} for _ in range(_ROUNDS)]  # a slow spell hits all
        times = {
            name: {key: median(each[name][own] for each in rounds) for key, own in _COMPARED.items() if own in row}
            for name, row in rounds[0].items()
        }
        for name, step in steps.items() if learning else ():
            times[name]["step_ms"] = step()["step_ms"]

    def ratios(peer: str, names: list[str]) -> dict[str, dict[str, float]]:
        return {name: {key: round(its / times[name][key], 2) for key, its in times[peer].items()} for name in names}

    return {
        "hardware": hardware.board() or hardware.describe(),
        "engines": engines,
        "layers": layers,
        "times": times,
        "ratios": ratios("open_clip", list(engines)),
        "bare_tower": bare,
        "ratios_to_bare_tower": ratios(bare, list(engines)[:-1]) if bare else {},
    }


def _layers(version: Version) -> int:
    return blocks_of(version.backbone.architecture, version.graph)[-1].depth


def _time_ours(
    home: Path, choice: Choice, device: DeviceConfig, sample: Sample, count: int, method: str | None = None
) -> dict[str, Any]:
    device_file = home.parent / "device.toml"
    device_file.write_text(tomlkit.dumps(msgspec.to_builtins(msgspec.structs.replace(device, device=choice.device))))
    settings = EngineSettings(choice.engine, choice.precision, str(device_file))
    order = Timing(home, settings, sample.frames, count, method)
    return Child("edge_fsdil.measure.bench.timing:time_order", order, "The timing").result(dict)


def _time_peer(order: dict[str, Any], sample: Sample) -> dict[str, Any]:
    given = pickle.dumps((order | {"launched": time.time()}, sample.frames))
    command = [sys.executable, str(Path(__file__).with_name("baseline.py"))]
    ended = subprocess.run(command, input=given, capture_output=True, check=False)
    if ended.returncode:
        last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise EdgeFsdilError(
            f"The peer's {order['work']} could not be timed: {last_words}.", "Run `edge-fsdil doctor`."
        )
    return dict(json.loads(ended.stdout.splitlines()[-1]))
