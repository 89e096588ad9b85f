"""demo: a gate that is drawn, and a classifier that learns its day and its night."""

from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from edge_fsdil import Classifier, LearnResult
from edge_fsdil.cli.guided import preview
from edge_fsdil.cli.options import Engines, Epochs, Output
from edge_fsdil.cli.terminal import emit, progress_bar
from edge_fsdil.core.arrays import Array
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.pictures.drawn import LIGHTS, STATES, gate_picture

_SHOTS, _TEST_PICTURES = 4, 6


def demo(output: Output, engines: Engines, epochs: Epochs = None) -> None:
    """The whole story in a scratch home, with no camera."""
    tell = output.tell
    tell(f"A camera watches a gate, which is {', '.join(STATES[:-1])} or {STATES[-1]}.")
    tell("Simulated: the camera, the gate and the night, which this program draws.")
    tell("Real: the pretrained backbone, the engine, the learning, the swap and every figure below.")
    steps: list[dict[str, Any]] = []
    with TemporaryDirectory() as scratch:
        teacher = Classifier.create(Path(scratch, "home"), STATES, **engines.settings)
        watcher = Classifier(teacher.home, **engines.settings)  # stays open throughout, as `infer` does
        tell(f"Running {watcher.runtime}.")
        unseen = {light: _pictures(light, range(1000, 1000 + _TEST_PICTURES)) for light in LIGHTS}

        def tell_first(first: LearnResult) -> None:
            tell(f"   Version {first.version} answers after {first.seconds:.1f} s. Checking it further.")

        def measure(step: str) -> None:
            scores = {light: watcher.score(pictures) for light, pictures in unseen.items()}
            day, night = scores["day"], scores["night"]
            steps.append({"step": step, "version": day.version, "day": day.accuracy, "night": night.accuracy})
            tell(
                f"   The running classifier, now on version {day.version}: {day.accuracy:.0f}% by day, "
                f"{night.accuracy:.0f}% at night, on {day.images} new pictures each."
            )

        for number, (light, story) in enumerate([("day", "By day"), ("night", "Night falls, and")], 1):
            command = f"learn --domain {light} --shots {_SHOTS}"
            tell(f"{number}. {story} its owner shows it {_SHOTS} pictures of each state: {command}")
            lesson = _pictures(light, range(_SHOTS))
            preview([Crop(pictures[0]) for pictures in lesson.values()])
            with progress_bar() as progress:
                result = teacher.learn(light, lesson, progress=progress, on_first=tell_first, epochs=epochs)
            tell(f"   Done in {result.seconds:.0f} s. {' '.join(result.objections)}")
            measure(f"learn {light}")
        tell("3. A mistake can be undone: rollback")
        teacher.rollback()
        measure("rollback")
        size = sum(path.stat().st_size for path in teacher.home.rglob("*") if path.is_file())
        tell(f"No picture was stored. The home holds {len(teacher.history())} versions in {size >> 10} kB.")
        tell("With your own camera: edge-fsdil learn --classes open,closed --domain day --camera 0")
        if output.as_json:
            emit(asdict(watcher.runtime) | {"simulated": True, "steps": steps})


def _pictures(light: str, seeds: range) -> dict[str, list[Array]]:
    return {state: [gate_picture(state, light, seed) for seed in seeds] for state in STATES}
