"""What a site gets right and what it costs. Each row is printed as it comes.

lot       a car park's accuracy on dates that it was not taught on, also after a shift, and what skipping misses
bays      40 views on a real RTSP camera on loopback (it needs mediamtx and ffmpeg); scale: up to 400
single    one view of a 1080p camera
priority  how a lesson and `infer` share the cores, on a quiet machine and with every core kept busy

--lot holds frames/ (named from their date, as in PKLot), bays.json (corners by bay) and labels.csv (frame, bay, label).
The case `lot` leaves its site in --site, for bays and scale.
"""

import argparse
import csv
import json
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import httpx
import numpy as np
import psutil
import tomlkit
from PIL import Image

from edge_fsdil import Classifier, Site
from edge_fsdil.core.arrays import Array
from edge_fsdil.engines import hardware
from edge_fsdil.model.backbone import SMALL_BACKBONE
from edge_fsdil.pictures.drawn import LIGHTS, STATES, gate_picture
from edge_fsdil.pictures.region import Quad

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from camera import Lines, MjpegCamera, wait_for
from pictures import CLASSES, shots, write_folder
from rtsp import RtspServer, write_clip

RATE, SENSOR_NOISE, HALF_LOOP_FRAMES = 25, 2.0, 137  # changes fall between keyframes
TAUGHT_DATES, FADE_FRAMES = 2, 120
EDGE_FSDIL = [sys.executable, "-m", "edge_fsdil"]
OTHER_PROGRAM = [sys.executable, "-c", "import time\nend = time.time() + 600\nwhile time.time() < end: pass"]
_ALONE_SECONDS = 6
_CAMERA_LIKE = {"b": "4M", "maxrate": "4M", "bufsize": "4M"}


def read_truth(lot: Path) -> dict[tuple[str, str], str]:
    with (lot / "labels.csv").open(newline="") as file:
        return {(row["frame"], f"bay-{row['bay']}"): row["label"] for row in csv.DictReader(file)}


def read_frame(lot: Path, name: str) -> Array:
    return np.asarray(Image.open(lot / "frames" / name).convert("RGB"))


def teach(lot: Path, site: Path, frames: list[str], flags: list[str]) -> dict[str, Any]:
    corners = json.loads((lot / "bays.json").read_text())
    views = {f"bay-{bay}": {"camera": "roof", "classifier": "bays", "region": own} for bay, own in corners.items()}
    site.mkdir(parents=True)
    (site / "site.toml").write_text(tomlkit.dumps({"cameras": {"roof": {"source": 0}}, "views": views}))
    rows = [f"{frame},{view},{label}" for (frame, view), label in read_truth(lot).items() if frame in frames]
    (site / "labels.csv").write_text("\n".join(["frame,view,label", *rows]))
    learn = ["learn", "--site", site, "--labels", site / "labels.csv", "--from", lot / "frames", "--domain", "day"]
    command = [*EDGE_FSDIL, *map(str, learn), "--json", *flags]
    result = json.loads(subprocess.check_output(command))
    return {key: value for key, value in result.items() if key not in ("answers", "report")}  # a row for each shot


def accuracy(lot: Path, site: Path, files: Iterable[Path]) -> dict[str, Any]:
    """An unknown bay counts as wrong."""
    truth, readings = read_truth(lot), Site(site).play(files)
    pairs = [(truth[key], each) for each in readings if (key := (Path(each.source).name, each.view)) in truth]
    return {
        "bays": len(pairs),
        "right": round(100 * float(np.mean([label == each.label for label, each in pairs])), 2),
        "unknown": sum(each.label is None for _, each in pairs),
        "runtime": str(pairs[0][1].runtime),
    }


def shifted(lot: Path, frames: list[str], share: float, folder: Path) -> Iterator[Path]:
    """Simulated: each frame is moved to the next of four sides, and mirrored where the camera would see more."""
    for name, (down, right) in zip(frames, cycle([(0, 1), (1, 0), (0, -1), (-1, 0)])):
        pixels = read_frame(lot, name)
        height, width = pixels.shape[:2]
        rows, columns = round(share * height), round(share * width)
        padded = np.pad(pixels, [(rows, rows), (columns, columns), (0, 0)], "reflect")
        moved = padded[rows * (1 - down) :, columns * (1 - right) :][:height, :width]
        Image.fromarray(moved).save(folder / name, quality=95)
        yield folder / name


def fade(day: Array) -> Iterator[Array]:
    night = day.mean(axis=2, keepdims=True) * 0.15
    return ((day + (night - day) * share).astype(np.uint8) for share in np.linspace(0, 1, FADE_FRAMES))


def skipping(site: Path, frames: Iterable[Array]) -> dict[str, Any]:
    """The same recording with every view run on every frame, and with skipping that no time limit helps."""
    with TemporaryDirectory() as scratch:
        clip = write_clip(Path(scratch, "clip.mp4"), frames, rate=2, crf="18")
        every, gated = (
            [(each.view, each.label, each.reused) for each in Site(site, skip_unchanged=seconds).play(clip)]
            for seconds in (0, 86_400)
        )
    behind: dict[str, int] = {}
    longest = 0
    for (view, label, _), (_, gated_label, _) in zip(every, gated, strict=True):
        behind[view] = 0 if label == gated_label else behind.get(view, 0) + 1
        longest = max(longest, behind[view])
    return {
        "readings": len(gated),
        "reused": sum(reused for _, _, reused in gated),
        "labels_that_differ": sum(one[1] != other[1] for one, other in zip(every, gated, strict=True)),
        "most_frames_behind": longest,
        "differ_at_the_end": sum(map(bool, behind.values())),
    }


def lot(given: argparse.Namespace, scratch: Path) -> Iterator[dict[str, Any]]:
    frames = sorted({frame for frame, _ in read_truth(given.lot)})
    dates = sorted({frame[:10] for frame in frames})[:TAUGHT_DATES]
    if not given.site.exists():
        flags = ["--backbone", given.backbone, "--image-size", str(given.image_size), "--method", given.method]
        yield {"lesson": teach(given.lot, given.site, [frame for frame in frames if frame[:10] in dates], flags)}
    later = [frame for frame in frames if frame[:10] not in dates]
    yield {"later_dates": accuracy(given.lot, given.site, (given.lot / "frames" / name for name in later))}
    for percent in given.shifts:
        files = shifted(given.lot, later, percent / 100, scratch)
        yield {f"shifted_{percent}%": accuracy(given.lot, given.site, files)}
    if given.skipping:
        yield {"in_order": skipping(given.site, (read_frame(given.lot, name) for name in frames))}
        yield {"fade": skipping(given.site, fade(read_frame(given.lot, frames[-1])))}


def with_noise(frames: Iterator[Array], count: int) -> Iterator[Array]:
    random = np.random.default_rng(0)
    noises: list[Array] = []
    for frame in islice(frames, count):
        if len(noises) < 8:
            noises.append(random.normal(0, SENSOR_NOISE, (*frame.shape[:2], 1)).round().astype(np.int16))
        yield (frame + noises[random.integers(len(noises))]).clip(0, 255).astype(np.uint8)


class Served:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.changes, told = Lines(process.stdout, json.loads), Lines(process.stderr)
        self.url = re.findall(r"http://\S+/", told.wait(lambda line: "The page is at" in line, 300))[0]
        self._process = psutil.Process(process.pid)

    def cost(self, views: int, seconds: float) -> dict[str, Any]:
        """Once every view has had its first answer."""
        wait_for(lambda: len({line.get("view") for line in self.changes.items if line["available"]}) == views, 120)
        time.sleep(3)
        started, used, answers = time.monotonic(), sum(self._process.cpu_times()[:2]), self._answers()
        time.sleep(seconds)
        elapsed = time.monotonic() - started
        cores = (sum(self._process.cpu_times()[:2]) - used) / elapsed
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[0]
        looks = (self._answers() - answers) / elapsed / views
        return {"cores": round(cores, 3), "peak_mb": int(peak) >> 10, "looks_per_second": round(looks, 2)}

    def _answers(self) -> float:
        metrics = httpx.get(f"{self.url}metrics", trust_env=False).text
        return sum(map(float, re.findall(r"^edge_fsdil_frames_total\S* (\S+)", metrics, re.MULTILINE)))


@contextmanager
def running(*command: object) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(*flags: object) -> Iterator[Served]:
    with running(*EDGE_FSDIL, "serve", "--port", 0, "--hold", 0, "--json", *flags) as process:
        yield Served(process)


def write_site(taught: Path, folder: Path, urls: list[str], views_each: int) -> Path:
    bays = list(tomlkit.parse((taught / "site.toml").read_text()).unwrap()["views"].items())
    cameras = {f"camera-{index}": {"source": url, "fps": 2} for index, url in enumerate(urls)}
    views = {
        f"{camera}/{index}/{name}": view | {"camera": camera}
        for camera in cameras
        for index, (name, view) in enumerate(islice(cycle(bays), views_each))
    }
    shutil.copytree(taught / "bays", folder / "bays")
    (folder / "site.toml").write_text(tomlkit.dumps({"cameras": cameras, "views": views}))
    return folder


def one_bay_changes(lot: Path, taught: Path) -> tuple[Array, Array, str, tuple[slice, slice]]:
    """A frame; the same with one bay's pixels from another of that morning, where it is taken; that bay and its box."""
    truth, views = read_truth(lot), Site(taught).status().views
    last = max(frame for frame, _ in truth)
    first = min(frame for frame, _ in truth if frame[:10] == last[:10])
    bay = next(bay for bay in views if (truth[first, bay], truth[last, bay]) == ("free", "taken"))
    before, region = read_frame(lot, first), views[bay].region
    assert isinstance(region, Quad)
    left, top, right, bottom = region.box(*before.shape[1::-1])
    after, box = before.copy(), (slice(top, bottom), slice(left, right))
    after[box] = read_frame(lot, last)[box]
    return before, after, bay, box


def note_changes(url: str, box: tuple[slice, slice], times: list[float]) -> None:
    """When the change leaves the server, as a reader that decodes every frame sees it."""
    previous = None
    with suppress(av.FFmpegError), av.open(url, options={"rtsp_transport": "tcp"}) as stream:
        for frame in stream.decode(video=0):
            bay = frame.to_ndarray()[box].astype(np.int16)
            if previous is not None and np.abs(bay - previous).mean() > 10:
                times.append(time.time())
            previous = bay


def bays(given: argparse.Namespace, scratch: Path) -> Iterator[dict[str, Any]]:
    before, after, bay, box = one_bay_changes(given.lot, given.site)
    loop = with_noise(iter([before] * HALF_LOOP_FRAMES + [after] * HALF_LOOP_FRAMES), 2 * HALF_LOOP_FRAMES)
    url = given.server.play(write_clip(scratch / "bays.mp4", loop, RATE, keyframe_every=2 * RATE, b="2M"))
    changed: list[float] = []
    threading.Thread(target=note_changes, args=(url, box, changed), daemon=True).start()
    with serving("--site", write_site(given.site, scratch / "bays", [url], 40)) as served:
        row, began = served.cost(40, given.seconds), time.time() - given.seconds
        lines = zip(served.changes.items, served.changes.times, strict=False)
        told = [at for line, at in lines if line["view"].endswith(bay)]
    shown = [at for at in changed if began < at < began + given.seconds - 2]
    delays = [min((at - change for at in told if at > change - 0.1), default=float("inf")) for change in shown]
    yield {
        "case": "40 views, 720p, one bay changes",
        **row,
        "seconds_to_a_new_label": [round(delay, 2) for delay in delays],
    }
    yield next(scale(given, scratch, 40))


def single(given: argparse.Namespace, scratch: Path) -> Iterator[dict[str, Any]]:
    """The video is scaled to 1080p."""
    with av.open(str(given.video)) as video:
        frames = [frame.to_image() for frame in islice(video.decode(video=0), 100, 100 + 4 * RATE)]
    with Classifier.create(scratch / "home", CLASSES, given.backbone, given.image_size) as classifier:
        classifier.learn("day", shots("day", 4), method="lda")
    for seconds in (1, 2):
        large = (np.asarray(frame.resize((1920, 1080), Image.Resampling.BILINEAR)) for frame in frames)
        clip = scratch / f"1080p-{seconds}.mp4"
        write_clip(clip, with_noise(large, len(frames)), RATE, keyframe_every=seconds * RATE, **_CAMERA_LIKE)
        with serving("--home", scratch / "home", "--camera", given.server.play(clip), "--fps", 1) as served:
            yield {"case": f"1 view, 1080p, a keyframe every {seconds} s", **served.cost(1, given.seconds)}


def scale(given: argparse.Namespace, scratch: Path, views: int = 50) -> Iterator[dict[str, Any]]:
    still = with_noise(cycle([one_bay_changes(given.lot, given.site)[0]]), 4 * RATE)
    url = given.server.play(write_clip(scratch / "still.mp4", still, RATE, keyframe_every=2 * RATE, b="2M"))
    for cameras in (1, 4, 8):
        with serving("--site", write_site(given.site, scratch / str(cameras), [url] * cameras, views)) as served:
            yield {"case": f"{cameras} × {views} views, 720p, still", **served.cost(views * cameras, given.seconds)}


def percentiles(latencies: list[float]) -> dict[str, float]:
    p50, p99 = np.percentile(latencies, [50, 99]).round(1).tolist()
    return {"frames": len(latencies), "p50_ms": p50, "p99_ms": p99}


def timed_lesson(scratch: Path, epochs: int, latencies: list[float]) -> dict[str, Any]:
    """The whole command, from the same version each time."""
    Classifier(scratch / "home").rollback(1)
    lesson = ["learn", "--domain", "night", "--from", scratch / "night", "--epochs", epochs, "--home", scratch / "home"]
    started, first = time.monotonic(), len(latencies)
    subprocess.run([*EDGE_FSDIL, *map(str, lesson), "--force"], check=True, capture_output=True)
    return {"seconds": round(time.monotonic() - started, 1)} | percentiles(latencies[first:])


def priority(given: argparse.Namespace, scratch: Path) -> Iterator[dict[str, Any]]:
    """A lesson should take at most 4 times as long on the busy machine, and a frame at most twice as long in one."""
    pictures = {
        light: {state: [gate_picture(state, light, seed) for seed in range(16)] for state in STATES} for light in LIGHTS
    }
    write_folder(scratch / "night", {state: map(np.asarray, own[:4]) for state, own in pictures["night"].items()})
    with Classifier.create(scratch / "home", STATES, given.backbone, given.image_size) as classifier:
        classifier.learn("day", {state: own[:4] for state, own in pictures["day"].items()}, epochs=1, force=True)
        runtime = str(classifier.runtime)

    latencies: list[float] = []
    with ExitStack() as parts:
        camera = parts.enter_context(
            MjpegCamera(lambda state, light, seed: pictures[light][state][seed % 16], ("open", "day"), fps=15)
        )
        infer = ["infer", "--camera", camera.url, "--json", "--home", str(scratch / "home")]
        lines = parts.enter_context(running(*EDGE_FSDIL, *infer)).stdout or ()
        found = (json.loads(line)["latency_ms"] for line in lines)
        threading.Thread(target=latencies.extend, args=[filter(None, found)], daemon=True).start()
        wait_for(lambda: len(latencies) > 10)
        time.sleep(_ALONE_SECONDS)
        alone, quiet = percentiles(latencies[10:]), timed_lesson(scratch, given.epochs, latencies)
        for _ in range(hardware.cpu_count()):
            parts.enter_context(running(*OTHER_PROGRAM))
        busy = timed_lesson(scratch, given.epochs, latencies)
    yield {
        "runtime": runtime,
        "inference_alone": alone,
        "lesson_quiet": quiet,
        "lesson_busy": busy,
        "busy_to_quiet_lesson": round(busy["seconds"] / quiet["seconds"], 2),
        "p99_in_lesson_to_alone": round(quiet["p99_ms"] / alone["p99_ms"], 2),
    }


def main() -> None:
    cases = {case.__name__: case for case in (lot, bays, scale, single, priority)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--lot", type=Path)
    parser.add_argument("--site", type=Path)
    parser.add_argument("--backbone", default=SMALL_BACKBONE)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--method", default="pgo-lda", help="For lot.")
    parser.add_argument("--skipping", action="store_true", help="For lot: also play the frames, and a fade to night.")
    parser.add_argument("--shifts", type=int, nargs="*", default=[2, 5], help="For lot: in percent of the frame.")
    parser.add_argument("--video", type=Path, help="For single: any real footage.")
    parser.add_argument("--epochs", type=int, default=10, help="For priority.")
    parser.add_argument("--seconds", type=float, default=30)
    given = parser.parse_args()
    print(json.dumps({"hardware": hardware.describe()}), flush=True)
    with TemporaryDirectory() as scratch, ExitStack() as parts:
        if given.case in ("bays", "scale", "single"):
            given.server = parts.enter_context(RtspServer())
        for row in cases[given.case](given, Path(scratch)):
            print(json.dumps(row, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
