"""What lessons, corrections and merges do. DIR is laid out as for `evaluate`, and accuracies are of the best class.

growth DIR       40 lessons of 4 shots and 200 corrections: the bytes that each writes, and the home's.
suspects DIR     A tenth of each domain's training labels are flipped: how many are named, and how many honest ones.
corrections DIR  After the base domain's folder and 4 shots of each other, test pictures are corrected as an owner
                 would: one that is wrong by then or, if none is left, the least sure. The others keep the score.
merge DIR        The same lessons on one device, against one device for each later domain and a merge of their files.
passes DIR       Simulated from the set `road`: nine cars cross a view in a second each. Two are taught from the video.
alone DIR        Only the class --normal is learned, from every domain's whole folder. The rest should read unknown.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import av
import numpy as np
from PIL import Image

from edge_fsdil import Classifier
from edge_fsdil.classifier.transfer import merge_versions
from edge_fsdil.core.arrays import Array, chunks
from edge_fsdil.measure.evaluate.protocol import Stage, domain_protocol
from edge_fsdil.model.backbone import DEFAULT_BACKBONE
from edge_fsdil.pictures.crops import prepare
from edge_fsdil.pictures.drawn import gate_picture
from edge_fsdil.workbench.shots import choose_shots

SHOTS, FLIPPED = 4, 0.1


class Exam:
    """All test pictures. Corrections leave the prompts alone, so the tower reads them once."""

    def __init__(self, classifier: Classifier, stages: list[Stage]) -> None:
        self._classifier, version = classifier, classifier.store.version()
        tower = classifier.store.encoder(version)
        pictures = [(file, name) for stage in stages for name, own in stage.test.items() for file in own]
        self.files, self.names = zip(*pictures, strict=True)
        self._labels, parts = np.array([version.class_index(name) for name in self.names]), []
        for some in chunks(len(pictures), 32):
            images = np.stack([prepare(file, version.backbone.image_size) for file in self.files[some]])
            parts.append(version.see(tower.see, images))
        self._features, self._patches = (np.concatenate(each) for each in zip(*parts, strict=True))

    def marks(self) -> tuple[Array, Array]:
        """For each picture: whether its best class is right, and the right class's share."""
        probabilities = self._classifier.store.version().head.judge(self._features, self._patches).probabilities
        return probabilities.argmax(axis=1) == self._labels, probabilities[np.arange(len(self.files)), self._labels]


def stages_of(given: argparse.Namespace) -> list[Stage]:
    return domain_protocol(given.folder, given.domains and given.domains.split(",")).stages


def teach(classifier: Classifier, stages: list[Stage], shots: int | None, given: argparse.Namespace) -> Classifier:
    for stage in stages:
        classifier.learn(stage.name, choose_shots(stage.train, shots, given.seed)[0], method=given.method, force=True)
    return classifier


def with_base(scratch: Path, stages: list[Stage], given: argparse.Namespace) -> Classifier:
    return teach(
        Classifier.create(scratch / "home", stages[0].train, given.backbone, given.image_size), stages[:1], None, given
    )


def suspects(scratch: Path, given: argparse.Namespace) -> dict[str, Any]:
    """The base domain is a first lesson, and each other one follows an honest base."""
    classifier, random = with_base(scratch, stages := stages_of(given), given), np.random.default_rng(given.seed)
    flipped, accused, count = set[str](), set[str](), 0
    for index, stage in enumerate(stages):
        labels = {str(file): name for name, own in stage.train.items() for file in own}
        for file in random.choice(list(labels), round(FLIPPED * len(labels)), replace=False).tolist():
            labels[file] = str(random.choice([name for name in stage.train if name != labels[file]]))
            flipped.add(file)
        classifier.rollback(min(index, 1))
        pictures = {name: [file for file, label in labels.items() if label == name] for name in stage.train}
        accused |= {shot.name for shot in classifier.learn(stage.name, pictures, method="lda").suspects}
        count += len(labels)
    honest = count - len(flipped)
    return {
        "flipped": len(flipped),
        "found": len(accused & flipped),
        "honest": honest,
        "accused": len(accused - flipped),
    }


def corrections(scratch: Path, given: argparse.Namespace) -> dict[str, Any]:
    classifier = teach(with_base(scratch, stages := stages_of(given), given), stages[1:], SHOTS, given)
    exam, outcomes, seconds = Exam(classifier, stages), [], []
    order, is_left = np.random.default_rng(given.seed).permutation(len(exam.files)), np.ones(len(exam.files), bool)
    marks = [exam.marks()]
    for _ in range(min(given.count, len(order) - 1)):
        is_right, shares = marks[-1]
        index = next((at for at in order if is_left[at] and not is_right[at]), np.where(is_left, shares, 2).argmin())
        started, is_left[index] = time.process_time(), False
        outcomes.append(classifier.correct(exam.files[index], exam.names[index]))
        seconds.append(time.process_time() - started)
        marks.append(exam.marks())
    others = np.array([100 * is_right[is_left].mean() for is_right, _ in marks])
    return {
        "corrections": len(outcomes),
        "refused": sum(not done.activated for done in outcomes),
        "fixed_at_once": sum(done.fixed for done in outcomes),
        "right_at_the_end": int(marks[-1][0][~is_left].sum()),
        "other_pictures": int(is_left.sum()),
        "before": round(others[0], 1),
        "after": round(others[-1], 1),
        "deepest_fall": round((np.maximum.accumulate(others) - others).max(), 1),
        "median_cpu_seconds": round(median(seconds), 2),
    }


def merge(scratch: Path, given: argparse.Namespace) -> dict[str, Any]:
    classifier, files = with_base(scratch, stages := stages_of(given), given), list[Path]()
    start = classifier.status().version
    for stage in stages[:0:-1]:
        classifier.rollback(start)
        files.append(scratch / f"{len(files)}.fsdil")
        teach(classifier, [stage], SHOTS, given).save(files[-1])
    alone = Exam(teach(classifier, stages[2:], SHOTS, given), stages).marks()[0]
    classifier.rollback(start)
    done = merge_versions(classifier.store.home, files)
    merged = Exam(classifier, stages).marks()[0]
    accuracies = {"one_device": round(100 * alone.mean(), 1), "merged": round(100 * merged.mean(), 1)}
    return accuracies | {"pictures": len(merged), "objections": done.objections}


def growth(scratch: Path, given: argparse.Namespace) -> dict[str, Any]:
    stages = stages_of(given)
    classifier = Classifier.create(scratch / "home", stages[0].train, given.backbone, given.image_size)
    tests = [each for stage in stages for each in stage.tests]
    written: dict[str, list[float]] = {"lesson": [], "correction": []}

    def sizes() -> dict[Path, float]:
        return {path: path.stat().st_size / 1e6 for path in classifier.home.rglob("*") if path.is_file()}

    for step, at in enumerate(np.random.default_rng(given.seed).permutation(len(tests))[:240]):
        before, stage = sizes(), stages[step // 6 % len(stages)]
        if step % 6:
            classifier.correct(*tests[at])
        else:
            classifier.learn(stage.name, choose_shots(stage.train, SHOTS, step)[0], method=given.method, force=True)
        new = sum(size for path, size in sizes().items() if path not in before)
        written["correction" if step % 6 else "lesson"].append(new)
    held = classifier.corrections()
    classifier.drop_correction(held[0].version)
    return {f"most_mb_for_a_{kind}": round(max(own), 3) for kind, own in written.items()} | {
        "home_mb": round(sum(sizes().values()), 1),
        "corrections_held": len(held),
        "after_dropping_the_first": len(classifier.corrections()),
    }


def passes(scratch: Path, given: argparse.Namespace) -> dict[str, Any]:
    cars, fps = sorted(given.folder.glob("day/test/car/*"))[::5][:9], 30
    street = Image.fromarray(gate_picture("open", "day", 0)).resize((320, 240))
    with av.open(str(clip := scratch / "passes.mp4"), "w") as file:
        stream = file.add_stream("libx264", fps, width=320, height=240)
        for now in np.arange(0, 5 * len(cars) + 2, 1 / fps).tolist():
            frame, (number, into) = street.copy(), divmod(now - 3, 5)
            if number >= 0 and into < 1:
                frame.paste(Image.open(cars[int(number)]).resize((200, 160)), (round(520 * into) - 200, 60))
            noisy = np.asarray(frame) + np.random.default_rng(round(now * fps)).normal(0, 3, (240, 320, 3))
            file.mux(stream.encode(av.VideoFrame.from_ndarray(noisy.clip(0, 255).astype(np.uint8))))
        file.mux(stream.encode())
    (table := scratch / "times.csv").write_text("start,end,label\n0,3,empty\n3,4,car\n4,8,empty\n8,9,car")

    def run(*words: object) -> tuple[list[str], float]:
        started, command = time.monotonic(), [sys.executable, "-m", "edge_fsdil", *words, "--home", scratch / "home"]
        lines = subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout.splitlines()
        return lines, round(time.monotonic() - started, 1)

    run("learn", "--domain", "day", "--from", clip, "--labels", table)
    (rows, seconds), states = run("infer", clip, "--csv"), ("empty", "car", "unknown")
    changes = {
        hold: len(run("infer", clip, "--changes", *hold.split())[0]) - 1 for hold in ("", "--hold 0", "--hold 2")
    }
    counts = {state: sum(f",{state}," in row for row in rows) for state in states}
    return {"rows": counts, "seconds": seconds, "of": 5 * len(cars) + 2, "changes": changes}


def alone(scratch: Path, given: argparse.Namespace) -> dict[str, Any]:
    stages = stages_of(given)
    classifier = Classifier.create(scratch / "home", [given.normal], given.backbone, given.image_size)
    for stage in stages:
        classifier.learn(stage.name, {given.normal: stage.train[given.normal]})
    score = classifier.score({name: [each for stage in stages for each in stage.test[name]] for name in stages[0].test})
    return {"auroc": score.auroc} | {
        f"{name}, unknown": f"{own.unknown} of {own.images}" for name, own in score.by_label.items()
    }


def main() -> None:
    measures = {measure.__name__: measure for measure in (growth, suspects, corrections, merge, passes, alone)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--domains", help="Their order, separated by commas.")
    parser.add_argument("--count", type=int, default=40, help="Of corrections.")
    parser.add_argument("--normal", help="The class for `alone`.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", default="lda")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--image-size", type=int)
    given = parser.parse_args()
    with TemporaryDirectory() as place:
        print(json.dumps(measures[given.measure](Path(place), given)))


if __name__ == "__main__":
    main()
