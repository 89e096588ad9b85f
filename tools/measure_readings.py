"""Simulated meters, whose wheels show pictures of real digits from DIR/DOMAIN/{train,test}/DIGIT.

month   One classifier learns four `train` pictures of each digit from every domain, or with --alone from one. The
        owner sets the first value of a six-digit meter and never helps again. It is looked at once a minute, and each
        wheel shows a `test` picture until it turns or the light changes. One that is about to roll is early half of
        the time. The reading has no `most_per_hour`.
typing  `serve` watches a five-digit meter with a classifier that has learned nothing. Each step shows a new `test`
        picture on the wheels that turn, and the owner types the number whenever the value is held.
"""

import argparse
import io
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import tomlkit
from PIL import Image

from edge_fsdil import Classifier, Prediction
from edge_fsdil.meters.odometer import Odometer, Record
from edge_fsdil.pictures.folders import class_folders
from edge_fsdil.site.rules import Meter

DIGITS, SHOTS = list("0123456789"), 4
WHEELS, MINUTES = 6, 30 * 24 * 60
STEPS_A_DAY, MOST_PER_HOUR, USES_A_DAY = 100, 150, 20  # as 10 kWh a day, and 15 kW at most, with one decimal
TYPED_WHEELS, STEPS, STEP_SECONDS = 5, 200, 0.8


def month(answers: Mapping[str, Sequence[Prediction]], light_minutes: float, seed: int) -> Counter[str]:
    """Looks by outcome. `answers` are those to the pictures of each digit."""
    random = np.random.default_rng(seed)
    flow = np.full(MINUTES, 0.3 * STEPS_A_DAY / 1_440)
    for start in random.integers(MINUTES, size=30 * USES_A_DAY):  # seven minutes at half a step, on average
        flow[start : start + random.integers(1, 14)] += random.exponential(0.1 * STEPS_A_DAY / USES_A_DAY)
    positions = random.integers(10**WHEELS) + flow.clip(max=MOST_PER_HOUR / 60).cumsum()
    odometer = Odometer(Record(Meter(tuple(map(str, range(WHEELS))))))
    odometer.set(int(positions[0]), (), 60)
    shown, outcomes = dict[int, tuple[str, Prediction]](), Counter[str]()
    for minute, position in enumerate(positions, 1):
        number = int(position) % 10**WHEELS
        if random.random() < 1 / light_minutes:
            shown.clear()
        for wheel in range(WHEELS):  # from the last
            is_early = wheel > 0 and position % 10**wheel > 10**wheel - 0.5
            digit = str((number // 10**wheel + is_early) % 10)
            if wheel not in shown or shown[wheel][0] != digit:
                shown[wheel] = digit, answers[digit][int(random.integers(len(answers[digit])))]
        odometer.look([shown[wheel][1] for wheel in reversed(range(WHEELS))], 60 * minute, 60 * minute)
        error = 0 if odometer.reason else abs((odometer.record.number or 0) - number)
        outcomes["held" if odometer.reason else ("right", "off by one", "off by more")[min(error, 2)]] += 1
        outcomes["largest error"] = max(outcomes["largest error"], error)
    return outcomes


def months(folder: Path, domains: list[str], seed: int) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as home:
        classifier = Classifier.create(home, DIGITS)
        for domain in domains:
            pictures = class_folders(folder / domain / "train").items()
            shots = {digit: [own[at] for at in random.permutation(len(own))[:SHOTS]] for digit, own in pictures}
            classifier.learn(domain, shots, method="lda")
        for domain in domains:
            answers = {digit: classifier.predict(own) for digit, own in class_folders(folder / domain / "test").items()}
            right = round(100 * np.mean([one.best == digit for digit, own in answers.items() for one in own]), 1)
            for minutes in (1, 30):
                about = {"domain": domain, "digits right": right, "light minutes": minutes}
                yield about | dict(sorted(month(answers, minutes, seed).items()))


def typing(folder: Path, domain: str, seed: int) -> dict[str, Any]:
    random, pictures = np.random.default_rng(seed), class_folders(folder / domain / "test")
    start, shown = int(random.integers(10_000, 99_000)), dict[int, tuple[str, Any]]()

    def show(number: int) -> None:
        turned = {wheel: digit for wheel, digit in enumerate(str(number)) if shown.get(wheel, " ")[0] != digit}
        files = {wheel: pictures[digit][int(random.integers(len(pictures[digit])))] for wheel, digit in turned.items()}
        shown.update({at: (turned[at], Image.open(own).convert("RGB").resize((48, 72))) for at, own in files.items()})

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            pixels = np.hstack([picture for _, picture in shown.copy().values()])
            noisy = (pixels + np.random.default_rng().normal(0, 1, pixels.shape)).clip(0, 255).astype(np.uint8)
            self.send_response(200)
            self.end_headers()
            Image.fromarray(noisy).save(jpeg := io.BytesIO(), "JPEG", quality=95)
            self.wfile.write(jpeg.getvalue())

        def log_message(self, *_: Any) -> None:
            pass

    show(start)
    with ExitStack() as parts:
        site = Path(parts.enter_context(tempfile.TemporaryDirectory()))
        camera = parts.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Camera))
        threading.Thread(target=camera.serve_forever, daemon=True).start()
        parts.callback(camera.shutdown)
        regions = {f"d{at}": [at / TYPED_WHEELS, 0, 0.999 / TYPED_WHEELS, 1] for at in range(TYPED_WHEELS)}
        tables = {
            "cameras": {"meter": {"source": f"http://127.0.0.1:{camera.server_port}/now.jpg", "fps": 5}},
            "views": {
                name: {"camera": "meter", "classifier": "digits", "region": own} for name, own in regions.items()
            },
            "readings": {"meter": {"views": list(regions)}},
        }
        (site / "site.toml").write_text(tomlkit.dumps(tables))
        Classifier.create(site, DIGITS)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "edge_fsdil", "serve", "--site", str(site), "--port", str(port)]
        server = parts.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        parts.callback(server.terminate)
        api = httpx.Client(
            base_url=f"http://127.0.0.1:{port}/api", timeout=90, transport=httpx.HTTPTransport(retries=9)
        )
        while not api.get("/readings").json()[0]["seen"]:
            time.sleep(STEP_SECONDS)
        typed, seconds, errors, questions = [], [], Counter[int](), 0
        for number in range(start, start + STEPS):
            show(number)
            time.sleep(STEP_SECONDS)
            if not (state := api.get("/readings").json()[0])["reason"]:
                errors[abs(int(state["value"]) - number)] += 1
                continue
            began = time.monotonic()
            while api.post("/readings/teach", json={"number": str(number)}).raise_for_status().json()["objections"]:
                questions += 1
            typed.append(number - start)
            seconds.append(time.monotonic() - began)
        memory = int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) * 4096 >> 20
        has_torch = "libtorch" in Path(f"/proc/{server.pid}/maps").read_text()
    costs = {"seconds to type": round(float(np.median(seconds)), 1), "MB": memory, "PyTorch": has_torch}
    return {"domain": domain, "typed at": typed, "questions": questions, "values by error": errors} | costs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["month", "typing"])
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--domains", required=True, type=lambda text: text.split(","))
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for some in [[name] for name in given.domains] if given.alone or given.what == "typing" else [given.domains]:
        is_month = given.what == "month"
        for row in months(given.folder, some, given.seed) if is_month else [typing(given.folder, some[0], given.seed)]:
            print(json.dumps(row), flush=True)
