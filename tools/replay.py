"""The owner's protocol on every set in DIR, through the product's learner, from features that are read only once.

DIR holds <set>/<domain>/{train,test}/<class>/, and a set's largest domain is taught first.
Each figure is a percentage, and the mean of the draws:

right, unknown, wrong  of the test pictures
sure                   wrong at a confidence of 0.9 or more
foreign                unknown, of the other sets' pictures
hidden                 unknown, when a third of a test picture is hidden by one of those; simulated
refused                of the lessons, by the guard; the protocol goes on regardless

Choose with --held-out, which answers the training pictures that a draw leaves over and opens no test folder.
"""

import argparse
import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from edge_fsdil.answering import Demands, prediction_of
from edge_fsdil.cameras.scene import Scene
from edge_fsdil.core.arrays import Array, evenly
from edge_fsdil.engines.encoder import Encoder, shared_encoder
from edge_fsdil.engines.table import EngineSettings
from edge_fsdil.head.tuning import Tuning
from edge_fsdil.learning.first_version import first_version
from edge_fsdil.learning.next_version import Learning
from edge_fsdil.learning.regions import with_found_region
from edge_fsdil.measure.evaluate.protocol import Mark, Stage, domain_protocol, outcomes, owners_part
from edge_fsdil.model.backbone import DEFAULT_BACKBONE
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.pictures.folders import subfolders
from edge_fsdil.prompts.methods import Settings
from edge_fsdil.teaching.held import UNSURE_BELOW
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Version
from edge_fsdil.workbench.framing import Framing
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Workbench

SHOTS, FOREIGN, HIDDEN = 4, 24, 60  # for each class; of each other set; in all
SURE, ASKED = 0.9, 8


class CachedBench(Workbench):
    """Only for methods whose prompts leave the pictures' features alone."""

    def __init__(self, encoder: Encoder, folder: Path) -> None:
        super().__init__(encoder)
        self._path = folder / f"{hashlib.sha256(str(encoder.runtime).encode()).hexdigest()[:16]}.safetensors"
        self._seen = load_file(self._path) if self._path.exists() else {}
        self._saved = len(self._seen)

    def see(self, version: Version, images: Array) -> tuple[Array, Array]:
        keys = [hashlib.sha1(image.tobytes()).hexdigest() for image in images]
        for key, image in zip(keys, images, strict=True):
            if key not in self._seen:
                seen = (each[0].astype(np.float16) for each in super().see(version, image[None]))
                self._seen[key], self._seen[f"{key} patches"] = seen
        features, patches = (np.stack([self._seen[key + kind] for key in keys]) for kind in ("", " patches"))
        return features.astype(np.float32), patches

    def save(self) -> None:
        if len(self._seen) > self._saved:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            save_file(self._seen, self._path)


def split(stage: Stage, draw: int, held_out: list[int] | None) -> Stage:
    """With the draw's shots to train on. Held out, they are neighbours, so that few of the rest are near-twins."""
    if held_out is None:
        return replace(stage, train=stage.owners_shots(SHOTS, draw))
    train, test, starts = {}, {}, np.random.default_rng(draw).random(len(stage.train))
    counts = islice(cycle(held_out or [SHOTS]), draw, None)
    for (name, own), start in zip(stage.train.items(), starts, strict=True):
        turned, count = own[int(start * len(own)) :] + own[: int(start * len(own))], min(next(counts), len(own) - 1)
        train[name], test[name] = turned[:count], turned[count:]
    return Stage(stage.name, train, test)


def partly_hidden(pixels: Array, thing: Array, random: np.random.Generator) -> Array:
    """By a square or a band."""
    size, pixels = len(pixels), pixels.copy()
    height, width = (round(size * share) for share in [(3**-0.5, 3**-0.5), (1, 1 / 3), (1 / 3, 1)][random.integers(3)])
    top, left = random.integers(size + 1 - height), random.integers(size + 1 - width)
    pixels[top : top + height, left : left + width] = Image.fromarray(thing).resize((width, height))
    return pixels


def asked(
    version: Version, stage: Stage, drawn: Stage, framing: Framing, bench: Workbench, how: str, draw: int
) -> dict[str, list[Path]]:
    """Of the training pictures that were not drawn: unsure ones as on the page, the closest calls, or any."""
    pool = [(file, name) for name, own in stage.train.items() for file in own if file not in drawn.train[name]]
    order, pictures = np.random.default_rng(draw).permutation(len(pool)).tolist(), dict[str, list[Path]]()
    if pool and how != "random":
        images = np.stack([framing.crop(file, version.cut).pixels for file, _ in pool])
        shares = np.sort(version.head.judge(*bench.see(version, images)).probabilities)
        closest = np.argsort(shares[:, -1] - shares[:, -2]).tolist()
        order = closest if how == "closest" else [at for at in order if shares[at, -1] < UNSURE_BELOW]
    for file, name in (pool[at] for at in order[:ASKED]):
        pictures.setdefault(name, []).append(file)
    return pictures


def replayed(
    stages: list[Stage], foreign: Array, bench: Workbench, given: argparse.Namespace
) -> Iterator[dict[str, float]]:
    """The figures of each draw."""
    changes = dict(each.split("=") for each in given.set)
    tuning = msgspec.convert(changes, Tuning, strict=False)
    settings = Settings().changed({key: value for key, value in changes.items() if key not in Tuning.__struct_fields__})
    first = replace(first_version(stages[0].train, given.backbone, given.image_size), tuning=tuning)
    for draw in range(given.draws):
        version, drawn, refused = first, [split(stage, draw, given.held_out) for stage in stages], []
        framing = Framing(scene=None if given.unaligned else Scene())
        for stage in drawn:
            own = settings.changed({"seed": draw, "shrinkage": tuning.shrinkage, "blend": tuning.blend})
            (shots := Shots(version, stage.train, framing)).show_scene()
            if own.find_region and not version.lessons:
                version, shots = with_found_region(version, shots, bench)
            version = Learning(version, stage.name, shots, own, bench).by(given.method).draft
            refused.append(bool(version.origin.objections))
        for stage, taught in zip(stages, drawn, strict=True) if given.ask else ():
            if more := asked(version, stage, taught, framing, bench, given.ask, draw):
                shots = Shots(version, more, framing)
                version = Learning(version, stage.name, shots, settings, bench).by(given.method).draft
                refused.append(bool(version.origin.objections))
        marks, are_sure, known = [], [], []
        for tests in (owners_part(stage.tests) for stage in drawn):
            crops = [framing.crop(file, version.cut) for file, _ in tests]
            known.append(np.stack([crop.pixels for crop in crops]))
            judged = version.head.judge(*bench.see(version, known[-1]))
            found = [prediction_of(version, judged, at, crop.doubt, Demands()) for at, crop in enumerate(crops)]
            marks.append([Mark.of(prediction, name) for prediction, (_, name) in zip(found, tests, strict=True)])
            are_wrong = [not mark.is_right for mark in marks[-1]]
            are_sure.append((are_wrong & (judged.probabilities.max(axis=1) >= SURE)).mean())
        random, pictures = np.random.default_rng(0), np.concatenate(known)
        hidden = [partly_hidden(pictures[at], random.choice(foreign), random) for at in evenly(len(pictures), HIDDEN)]
        shares: dict[str, Any] = {"sure": are_sure}
        for name, images in (("foreign", foreign), ("hidden", np.stack(hidden))):
            shares[name] = [bool(reason) for reason in version.head.judge(*bench.see(version, images)).reasons]
        yield outcomes(marks) | {
            name: 100 * float(np.mean(own)) for name, own in (shares | {"refused": refused}).items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--cache", type=Path, default=Path("build/replay"), help="The folder for the features.")
    parser.add_argument("--held-out", nargs="*", type=int, metavar="SHOTS", help="The classes take these in turn.")
    parser.add_argument("--unaligned", action="store_true", help="Leave every picture where it is.")
    parser.add_argument("--ask", choices=["unsure", "closest", "random"], help="Then teach eight more in each domain.")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="Of head/tuning.py, or a setting."
    )
    parser.add_argument("--method", choices=[SUMS_ONLY, DEFAULT_METHOD], default=SUMS_ONLY)
    parser.add_argument("--only", help="These sets, separated by commas.")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()

    sets = {
        each.name: domain_protocol(each, None).stages for each in subfolders(given.folder) if any(each.glob("*/test"))
    }
    backbone = first_version(["any"], given.backbone, given.image_size).backbone
    bench, rows = CachedBench(encoder := shared_encoder(backbone, EngineSettings()), given.cache), {}
    samples = {}
    for name, stages in sets.items():
        splits = (stage.test if given.held_out is None else stage.train for stage in stages)
        files = [file for pictures in splits for own in pictures.values() for file in own]
        samples[name] = [prepare(files[at], backbone.image_size) for at in evenly(len(files), FOREIGN)]
    for name in given.only.split(",") if given.only else sets:
        foreign = np.stack([pixels for other, own in samples.items() if other != name for pixels in own])
        draws = list(replayed(sets[name], foreign, bench, given))
        rows[name] = {key: float(np.mean([draw[key] for draw in draws])) for key in draws[0]}
    bench.save()
    rows["mean"] = {key: float(np.mean([row[key] for row in rows.values()])) for key in next(iter(rows.values()))}
    if given.json:
        print(json.dumps(rows))
        return
    print(encoder.runtime, f"\n{'':10}", *(f"{key:>8}" for key in rows["mean"]))
    for name, row in rows.items():
        print(f"{name:10}", *(f"{value:8.1f}" for value in row.values()))


if __name__ == "__main__":
    main()
