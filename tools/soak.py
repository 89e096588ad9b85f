"""`serve` on a site for ten minutes of seeded trouble, all on loopback. It fails if anything acknowledged is lost.

The process is killed and stopped, its clock is set, its disk refuses every write (by a limit on its files' size), and
its webhooks' receivers die. Meanwhile the scene changes, and the site is corrected and edited, by hand and by HTTP.
It needs what the tests need, and its camera shows drawn pictures.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import tomlkit

from edge_fsdil import Classifier, Site
from edge_fsdil.model.backbone import SMALL_BACKBONE
from edge_fsdil.outputs.history import Bounds, Change, History
from edge_fsdil.pictures.drawn import STATES, gate_picture

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from camera import MjpegCamera, free_port
from services import Api, Receiver

DAY = 86_400
WITH_A_SHIFTED_CLOCK = """
import mmap, sys, time
file = open(sys.argv.pop(1), "r+b")
shift, real = memoryview(mmap.mmap(file.fileno(), 8)).cast("q"), time.time
time.time = lambda: real() + shift[0]
from edge_fsdil.cli.main import main
main()
"""


def wait_for(condition: Callable[[], object], seconds: float = 120) -> None:
    """It asks seldom, to leave the processor to others."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)


class Soak:
    def __init__(self, scratch: Path, seed: int, parts: ExitStack) -> None:
        self.site, self.clock, self.random = scratch / "site", scratch / "clock", random.Random(seed)
        self.history, self.numbers, self.api = History(self.site), count(1), Api(free_port())
        # What has been acknowledged.
        self.gate, self.states, self.corrections = "gate", list[str](), 0
        self.views, self.removed, self.comments, self.rows = list[str](), set[str](), list[str](), set[Any]()
        self.done = Counter[str]()
        drawn = {state: [gate_picture(state, "day", seed) for seed in range(8)] for state in STATES}
        with Classifier.create(self.site / "gates", STATES, SMALL_BACKBONE, 56) as classifier:
            classifier.learn("day", drawn, method="lda")
        self.camera = parts.enter_context(
            MjpegCamera(lambda state, _, seed: drawn[state][seed % 8], (STATES[0], ""), 3)
        )
        self.receivers = [parts.enter_context(Receiver()) for _ in range(2)]
        settings = {"port": self.api.port, "fps": 2, "hold": 0, "webhook": [each.url for each in self.receivers]}
        tables = {"cameras": {"yard": {"source": self.camera.url}}}
        tables["views"] = {self.gate: {"camera": "yard", "classifier": "gates"}}
        (self.site / "site.toml").write_text(tomlkit.dumps(settings | tables))
        self.clock.write_bytes(bytes(8))
        self.log = parts.enter_context((scratch / "log").open("w+"))
        self.start()
        parts.callback(lambda: self.process.kill())

    def start(self) -> None:
        command = [sys.executable, "-c", WITH_A_SHIFTED_CLOCK, str(self.clock), "serve", "--site", str(self.site)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        threading.Thread(target=self.log.writelines, args=(self.process.stderr,), daemon=True).start()
        wait_for(lambda: (self.ask("GET", "state", self.gate) or {}).get("label"))

    def ask(self, method: str, path: str, view: str | None = None, **body: Any) -> Any:
        """None unless it was acknowledged. A programmer's error ends the soak."""
        with suppress(httpx.TransportError):
            answer = self.api.http.request(method, f"/api/{path}", params=view and {"view": view}, json=body or None)
            assert answer.status_code != 500, f"{method} {path}: {answer.text}"
            self.done["refused requests"] += not answer.is_success and method != "GET"
            return (answer.json() if answer.content else True) if answer.is_success else None
        return None

    def change_scene(self) -> None:
        self.camera.show(state := next(each for each in STATES if each != self.camera.scene[0]))
        wait_for(lambda: self.ask("GET", "state", self.gate)["label"] == state)
        self.states.append(state)

    def correct(self) -> None:
        self.corrections += bool(self.ask("POST", "correct", self.gate, label=self.camera.scene[0]))

    def add_view(self) -> None:
        view: dict[str, Any] = {"name": f"page {(number := next(self.numbers))}", "region": [0, 0, 1, 1 - number / 1e5]}
        if self.ask("POST", "views", classifier="gates", views=[view]):
            self.views.append(view["name"])
            self.done["acknowledged page edits"] += 1

    def rename(self) -> None:
        name = self.random.choice([f"gate {next(self.numbers)}", *sorted(self.removed)[:1]])
        if self.ask("PATCH", "views", self.gate, name=name):
            self.gate, self.removed = name, self.removed - {name}
            self.done["acknowledged page edits"] += 1

    def edit_by_hand(self) -> None:
        """At about the moment of an edit by HTTP."""
        name, comment = f"hand-{next(self.numbers)}", f"# note {next(self.numbers)}."
        pause = self.random.uniform(0, 0.03)
        (other := threading.Thread(target=self.add_view)).start()
        time.sleep(pause)
        with (self.site / "site.toml").open("a") as file:
            file.write(f'\n{comment}\n\n[views.{name}]\ncamera = "yard"\nclassifier = "gates"\n')
        other.join()
        self.views.append(name)
        self.comments.append(comment)

    def tidy(self) -> None:
        """Few views keep the soak light. Each is looked for before it goes."""
        present = self.ask("GET", "site")["views"]
        assert set(self.views) <= set(present), f"lost edits: {set(self.views) - set(present)}"
        for name in [name for name in present if name != self.gate][:-2]:
            if self.ask("DELETE", "views", name):
                self.views, self.removed = [view for view in self.views if view != name], self.removed | {name}
                self.done["acknowledged page edits"] += 1

    def work(self) -> None:
        for step in self.random.choices([self.correct, self.add_view, self.rename, self.edit_by_hand], k=2):
            step()
            self.change_scene()

    def kill(self) -> None:
        """In the middle of a correction or an edit. A change of state has a second to reach the disk."""
        self.await_history()
        threading.Timer(self.random.uniform(0, 0.6), self.process.kill).start()
        while self.process.poll() is None:
            self.random.choice([self.correct, self.correct, self.add_view])()
        self.start()

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()
        self.start()

    def clock_jump(self) -> None:
        for shift in (self.random.choice([40 * DAY, 4_000 * DAY, -3_600, DAY - int(time.time())]), 0):
            with self.clock.open("r+b") as file:
                file.write(shift.to_bytes(8, sys.byteorder, signed=True))
            time.sleep(1)
            self.work()
            if shift and self.random.random() < 0.3:
                self.kill()

    def full_disk(self) -> None:
        usual = resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        self.work()
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, usual)
        wait_for(self.has_every_state)

    def dead_receiver(self) -> None:
        (receiver := self.random.choice(self.receivers)).__exit__()
        self.work()
        self.random.choice([self.kill, self.stop, self.full_disk])()
        receiver.statuses = self.random.choice([[], [503, 429], ["trickle"]])
        receiver.__enter__()

    def await_history(self) -> None:
        time.sleep(1)
        self.rows |= {(event.time, event.state) for event in self.history.events()}

    def has_every_state(self) -> bool:
        recorded = iter(event.state for event in self.history.stream(Bounds(view=self.gate)))
        return all(state in recorded for state in self.states)  # in their order

    def undelivered(self) -> int:
        """A row that repeats its view's state only marks that the clock was set."""
        changes, last = list[Change](), dict[str, str]()
        for event in self.history.events():
            changes += [event] * (last.get(event.view) != event.state)
            last[event.view] = event.state
        wanted = Counter((event.time, event.state) for event in changes)
        taken = ({change["id"]: (change["time"], change["state"]) for change in one.taken} for one in self.receivers)
        return sum((wanted - Counter(each.values())).total() for each in taken)

    def run(self, minutes: float) -> dict[str, Any]:
        started, troubles = (
            time.monotonic(),
            [self.kill, self.stop, self.clock_jump, self.full_disk, self.dead_receiver],
        )
        while time.monotonic() < started + 60 * minutes:
            for trouble in self.random.sample(troubles, len(troubles)):
                self.work()
                trouble()
                self.done[trouble.__name__] += 1
                self.tidy()
                self.await_history()
        with suppress(AssertionError):
            wait_for(lambda: not self.undelivered())
        self.process.terminate()
        self.process.wait()
        views, events, text = (
            Site(self.site).status().views,
            self.history.events(),
            (self.site / "site.toml").read_text(),
        )
        (active,) = (info for info in Classifier(self.site).history() if info.active)
        self.log.seek(0)
        return {
            "minutes": round((time.monotonic() - started) / 60, 1),
            "done": self.done | Counter({"hand edits": len(self.comments), "changes of scene": len(self.states)}),
            "corrections": {"acknowledged": self.corrections, "stored": active.all_corrections},
            "rows": len(events),
            "webhooks": [
                {"taken": len(one.taken), "ids": len({each["id"] for each in one.taken})} for one in self.receivers
            ],
            "lost": {
                "edits": len({self.gate, *self.views} - views.keys()) + len(self.removed & views.keys()),
                "comments": sum(comment not in text for comment in self.comments),
                "corrections": max(self.corrections - active.all_corrections, 0),
                "changes of state": int(not self.has_every_state()),
                "rows": len(self.rows - {(event.time, event.state) for event in events}),
                "webhooks": self.undelivered(),
            },
            "tracebacks": self.log.read().count("Traceback"),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="An empty folder in which the site and the log stay.")
    given = parser.parse_args()
    with TemporaryDirectory() as place, ExitStack() as opened:
        found = Soak(given.keep or Path(place), given.seed, opened).run(given.minutes)
    print(json.dumps(found, indent=1))
    sys.exit(any(found["lost"].values()) or found["tracebacks"] > 0)
