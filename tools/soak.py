"""`serve` for ten minutes on loopback, through two lost cameras, two lost brokers, a stalled client and two learns.

It needs Mosquitto and the test extra, and uses the tests' camera with drawn pictures.
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

from edge_fsdil import Classifier
from edge_fsdil.core.backbone import SMALL_BACKBONE
from edge_fsdil.engines import hardware
from edge_fsdil.sources.scene import LIGHTS, STATES, gate_picture

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from camera import MjpegCamera
from services import Mosquitto, Served, Subscriber

TOPIC = "edge-fsdil/soak/state"


def spawn(*arguments: object) -> "subprocess.Popen[str]":
    command = [sys.executable, "-m", "edge_fsdil", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


class Soak:
    def __init__(self, served: Any, camera: Any, broker: Any) -> None:
        self.served, self.camera, self.broker = served, camera, broker
        self.latencies: dict[str, dict[int, float]] = {"idle": {}, "learning": {}}
        self.recoveries: list[tuple[str, float]] = []
        self.learns: list[dict[str, Any]] = []

    def sample(self, phase: str) -> None:
        reading = self.served.get("reading")
        if reading["available"]:
            self.latencies[phase][reading["frame"]] = reading["latency_ms"]
        time.sleep(0.1)

    def idle_until(self, moment: float) -> None:
        while time.monotonic() < moment:
            self.sample("idle")

    def memory_mb(self) -> float:
        sizes = []
        for _ in range(20):
            self.sample("idle")
            sizes.append(psutil.Process(self.served.process.pid).memory_info().rss / 2**20)
        return round(median(sizes), 1)

    def lose_camera(self) -> None:
        self.camera.stop()
        self.served.wait_until(available=False)
        time.sleep(5)
        self._recover("camera", self.camera)

    def lose_broker(self) -> None:
        self.broker.stop()
        time.sleep(8)
        self._recover("broker", self.broker)

    def learn(self) -> None:
        for state in STATES:
            self.served.capture(self.camera, state, "night", count=4)
        self.served.post("learn", domain=f"night {len(self.learns) + 1}")
        while (job := self.served.get("learn"))["status"] == "running":
            for _ in range(5):
                self.sample("learning")
        self.learns.append(job["result"])
        self.served.wait_until(version=job["result"]["version"])

    def _recover(self, name: str, part: Any) -> None:
        part.start()
        started = time.monotonic()
        with Subscriber(self.broker) as heard:
            heard.wait_until(TOPIC, available=True)
        self.recoveries.append((name, round(time.monotonic() - started, 1)))


def soak(scratch: Path, minutes: float) -> dict[str, Any]:
    pictures = {
        light: {state: [gate_picture(state, light, seed) for seed in range(16)] for state in STATES} for light in LIGHTS
    }
    with Classifier.create(scratch / "home", STATES, SMALL_BACKBONE) as classifier:
        classifier.learn("day", {state: own[:4] for state, own in pictures["day"].items()}, epochs=2)
        runtime = str(classifier.runtime)
    camera = MjpegCamera(lambda state, light, seed: pictures[light][state][seed % 16], ("open", "day"), fps=15)
    with camera, Mosquitto(scratch) as broker:
        served = Served(spawn, scratch / "home", camera.url, "--mqtt", broker.url, "--name", "soak")
        try:
            run, started, stalled = (
                Soak(served, camera, broker),
                time.monotonic(),
                socket.create_connection(("127.0.0.1", served.port)),
            )
            stalled.sendall(b"GET /api/frame HTTP/1.1\r\nHost: localhost\r\n\r\n" * 500)  # and never reads
            events = [run.lose_camera, run.lose_broker, run.learn] * 2
            run.idle_until(started + 4 * minutes)
            warm = run.memory_mb()
            for event, share in zip(events, (0.1, 0.15, 0.2, 0.5, 0.55, 0.6), strict=True):
                run.idle_until(started + 60 * minutes * share)
                event()
            run.idle_until(started + 60 * minutes)
            p99 = {
                phase: round(float(np.percentile(list(found.values()), 99)), 1)
                for phase, found in run.latencies.items()
            }
            return {
                "hardware": hardware.describe(),
                "runtime": runtime,
                "minutes": round((time.monotonic() - started) / 60, 1),
                "recovered_after_s": run.recoveries,
                "learns": [{key: result[key] for key in ("seconds", "activated")} for result in run.learns],
                "memory_mb": {"warm": warm, "end": run.memory_mb()},
                "p50_ms": {phase: median(found.values()) for phase, found in run.latencies.items()},
                "p99_ms": p99 | {"ratio": round(p99["learning"] / p99["idle"], 2)},
            }
        finally:
            served.process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    with TemporaryDirectory() as place:
        print(json.dumps(soak(Path(place), parser.parse_args().minutes), indent=1))
