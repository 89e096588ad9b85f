"""What a picture costs through each interface that users call, for one classifier and for pictures of three sizes.

    python tools/measure_interfaces.py HOME VIDEO

The pictures are the video's frames, scaled. `serve` reads them from a camera on loopback, and judges every view anew
on each. A command's time is that of many pictures less that of one, which is its start.
"""

import argparse
import json
import runpy
import shutil
import subprocess
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import av
import httpx
import numpy as np
import tomlkit
from PIL import Image

from edge_fsdil import Classifier
from edge_fsdil.engines import hardware
from measure_site import EDGE_FSDIL, MjpegCamera, serving

SIZES, COUNT, VIEWS, SERVED_SECONDS = [(96, 96), (1920, 1080), (4032, 3024)], 120, (1, 40, 400), 15


def each_ms(call: Callable[[Any], object], items: Sequence[Any], pictures: int = 1) -> float:
    call(items[0])
    return round(1000 * median(timeit.timeit(partial(call, item), number=1) for item in items) / pictures, 1)


def command_ms(one: Path, many: Path, *command: object) -> float:
    run = partial(subprocess.run, check=True, capture_output=True)
    few, all_of_them = (
        timeit.timeit(partial(run, [*EDGE_FSDIL, *map(str, command), each]), number=1) for each in (one, many)
    )
    return round(1000 * (all_of_them - few) / (COUNT - 1), 1)


def posted(client: httpx.Client, body: bytes) -> None:
    client.post("api/classify", content=body).raise_for_status()


def by_size(home: Path, frames: list[Image.Image], scratch: Path) -> Iterator[dict[str, Any]]:
    classifier = Classifier(home)
    Classifier(home, precision="int8").export(scratch / "export")
    exported = runpy.run_path(str(scratch / "export/classify.py"))["Model"](scratch / "export")
    for size in SIZES:
        one, many = (scratch / f"{size[0]}-{name}" / classifier.status().classes[0] for name in ("one", "many"))
        for folder, own in ((one, frames[:1]), (many, frames)):
            folder.mkdir(parents=True)
            for number, frame in enumerate(own):
                frame.resize(size).save(folder / f"{number}.jpg", quality=90)
        files = sorted(many.iterdir())[:40]
        arrays = [np.asarray(Image.open(file)) for file in files]
        row = {
            "predict, an array": each_ms(classifier.predict, arrays),
            "predict, 40 arrays": each_ms(classifier.predict, [arrays] * 3, 40),
            "predict, a file": each_ms(classifier.predict, files),
            "predict, 40 files": each_ms(classifier.predict, [files] * 3, 40),
            "infer": command_ms(one, many, "infer", "--home", home, "--json"),
            "score": command_ms(one.parent, many.parent, "score", "--home", home, "--from"),
            "export": each_ms(lambda file: exported.classify(Image.open(file)), files),
        }
        with (
            MjpegCamera() as camera,
            serving("--home", home, "--camera", camera.url, "--fps", 1) as served,
            httpx.Client(base_url=served.url, trust_env=False, timeout=60) as client,
        ):
            row["/classify"] = each_ms(partial(posted, client), [file.read_bytes() for file in files])
        yield {"size": size, "ms": row}


def by_views(home: Path, frames: list[Image.Image], scratch: Path) -> Iterator[dict[str, Any]]:
    pictures = [np.asarray(frame.resize((1280, 720))) for frame in frames[:8]]
    for count in VIEWS:
        shutil.copytree(
            home, (site := scratch / f"site-{count}") / "own", ignore=shutil.ignore_patterns("*.toml", "*.sock")
        )
        with MjpegCamera(lambda *given: pictures[given[-1] % 8], fps=10) as camera:
            regions = ([number % 20 / 22, number // 20 / 22, 0.1, 0.1] for number in range(count))
            views = {str(at): {"camera": "one", "classifier": "own", "region": own} for at, own in enumerate(regions)}
            settings = {"skip_unchanged": 0, "cameras": {"one": {"source": camera.url, "fps": 10}}, "views": views}
            (site / "site.toml").write_text(tomlkit.dumps(settings))
            with serving("--site", site) as served:
                cost = served.cost(count, SERVED_SECONDS)
        yield {"views": count, "cpu_ms": round(1000 * cost["cores"] / cost["looks_per_second"] / count, 1), **cost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("home", type=Path)
    parser.add_argument("video", type=Path)
    given = parser.parse_args()
    with av.open(str(given.video)) as video:
        frames = [frame.to_image() for frame in islice(video.decode(video=0), 0, 5 * COUNT, 5)]
    print(json.dumps({"hardware": hardware.describe(), "runtime": str(Classifier(given.home).runtime)}), flush=True)
    with TemporaryDirectory() as scratch:
        for case in (by_size, by_views):
            for row in case(given.home, frames, Path(scratch)):
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
