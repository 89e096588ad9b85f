"""Checks `serve` against a real Home Assistant core and a real Mosquitto, all on loopback. The Supervisor is a mock.

    python3.14 -m venv ha && ha/bin/pip install homeassistant==2026.12.2 paho-mqtt==2.1.0 aiohasupervisor==0.11.0 \\
        PyTurboJPEG==1.8.3 av==19.0.2 numpy==2.3.2 SQLAlchemy==2.1.9 fnv-hash-fast==2.0.3 psutil-home-assistant==0.0.1
    python tools/check_home_assistant.py ha/bin/python

The classifier is the tests' tiny one, which tells colours apart: what is checked is the entities, not the accuracy.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import tomlkit
from playwright.sync_api import sync_playwright

TOOLS = Path(__file__).absolute().parent
sys.path.insert(0, str(TOOLS.parent / "tests"))

import backbones  # noqa: E402
from camera import Lines, MjpegCamera, color_of, free_port, open_camera, trouble_of, wait_for  # noqa: E402
from edge_fsdil import Classifier  # noqa: E402
from edge_fsdil.cameras import address  # noqa: E402
from edge_fsdil.learning.edits import renamed  # noqa: E402
from edge_fsdil.pictures.frame import Frame  # noqa: E402
from edge_fsdil.versions.store import Home  # noqa: E402
from hubs import Supervisor, jpeg  # noqa: E402
from pictures import CLASSES, picture, shots  # noqa: E402
from services import Mosquitto, Subscriber  # noqa: E402

COMMAND = [sys.executable, "-m", "edge_fsdil"]
ODD_NAME = 'a "b" \\ }} {{ 1 + 1 }} 夜'


class HomeAssistant:
    def __init__(self, process: subprocess.Popen[str], port: int) -> None:
        self.news = Lines(process.stdout, json.loads).items
        started = wait_for(lambda: next((line for line in self.news if "release" in line), None), 180)
        if started["mqtt"] != "loaded":
            sys.exit(f"Home Assistant could not set up MQTT: {self.warnings()}")
        self.release, self.token, self.url = started["release"], started["token"], f"http://127.0.0.1:{port}"
        headers = {"authorization": f"Bearer {self.token}"}
        self.api = httpx.Client(base_url=f"{self.url}/api/", headers=headers, timeout=60, trust_env=False)

    def entities(self) -> dict[str, dict[str, Any]]:
        latest = {line["entity"]: line for line in list(self.news) if "entity" in line}
        return {name: line for name, line in latest.items() if line["state"] is not None}

    def shows(self, entity: str, state: str, **attributes: object) -> bool:
        found = self.entities().get(entity)
        return bool(found and found["state"] == state and found["attributes"].items() >= attributes.items())

    def call(self, action: str, entity: str, **fields: object) -> None:
        path = f"services/{entity.partition('.')[0]}/{action}"
        self.api.post(path, json={"entity_id": entity, **fields}).raise_for_status()

    def steps(self, entity: str, start: int) -> list[str]:
        states = [line["state"] for line in self.news[start:] if line.get("entity") == entity]
        return [state for index, state in enumerate(states) if not index or state != states[index - 1]]

    def devices(self) -> set[str]:
        actions = {line["device"]: line["action"] for line in list(self.news) if "device" in line}
        return {device for device, action in actions.items() if action != "remove"}

    def warnings(self) -> list[str]:
        return [line["warning"] for line in self.news if "warning" in line]


class SupervisorOfTheCore(Supervisor):
    assistant: HomeAssistant

    def core(self, path: str) -> tuple[int, bytes]:
        answer = self.assistant.api.get(path)
        return answer.status_code, answer.content


class MqttCamera:
    """The entity camera.yard, of Home Assistant's own MQTT integration."""

    def __init__(self, listener: Subscriber) -> None:
        self._publish = listener.client.publish
        details = {"name": "Yard", "topic": "yard/picture", "availability_topic": "yard/availability"}
        self._publish("homeassistant/camera/yard/config", json.dumps(details), retain=True)
        self.set_availability("online")

    def show(self, color: str) -> None:
        self._publish("yard/picture", jpeg(color), retain=True)

    def set_availability(self, availability: str) -> None:
        self._publish("yard/availability", availability, retain=True)

    def remove(self) -> None:
        self._publish("homeassistant/camera/yard/config", "", retain=True)


@contextmanager
def running(*command: object, **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def expect(claim: str, holds: Callable[[], object], seconds: float = 120) -> None:
    try:
        wait_for(holds, seconds)
    except AssertionError:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def check_home_alone(assistant: HomeAssistant, home: Path, broker: str) -> None:
    state, pause = "sensor.gate_default", "switch.gate_default_pause"
    with MjpegCamera(fps=5) as camera:
        flags = ("--home", home, "--camera", camera.url, "--mqtt", broker, "--name", "gate", "--port", 0, "--hold", 0)
        with running(*COMMAND, "serve", *flags, stdout=subprocess.DEVNULL) as serve:
            expect("a home alone has an enum sensor", lambda: assistant.shows(state, "red", options=CLASSES))
            expect("and its drift sensor", lambda: assistant.shows("binary_sensor.gate_default_drift", "off"))
            expect("and its confidence", lambda: assistant.entities()[state]["attributes"].get("confidence"))
            assistant.call("turn_on", pause)
            expect(
                "it pauses",
                lambda: assistant.shows(state, "unavailable") and assistant.shows(pause, "on"),
            )
            assistant.call("turn_off", pause)
            expect("and goes on", lambda: assistant.shows(state, "red") and assistant.shows(pause, "off"))
            name = "red"
            for new in ("unknown", "None", "unavailable", "007", ODD_NAME):
                Home(home).update(partial(renamed, old=name, new=new))  # stored classes may have reserved names
                name = new
                shown = f"{new} (class)" if new in ("unknown", "None", "unavailable") else new
                options = [shown, *CLASSES[1:]]
                expect(f"the class {new!r} is {shown!r}", lambda: assistant.shows(state, shown, options=options))  # noqa: B023
            serve.kill()
            expect("a killed process is unavailable", lambda: assistant.shows(state, "unavailable"))


def check_site(assistant: HomeAssistant, home: Path, site: Path, broker: str, views: int) -> None:
    """One camera shows two halves, and the first view alone watches the left one."""

    def halves(left: str, right: str, seed: int) -> Any:
        return np.hstack([picture(left), picture(right)])

    def write_site(numbers: range) -> None:
        entries = {
            f"bay {number}": {"camera": "yard", "classifier": "bays", "region": [0.5 if number else 0, 0, 0.5, 1]}
            for number in numbers
        }
        settings = {"mqtt": broker, "name": "lot", "port": 0, "hold": 0}
        cameras = {"yard": {"source": camera.url, "fps": 1, "timeout": 10}}
        (site / "site.toml").write_text(tomlkit.dumps(settings | {"cameras": cameras, "views": entries}))

    def bays(state: str | None = None) -> int:
        found = [line for name, line in assistant.entities().items() if name.startswith("sensor.lot_bay_")]
        return sum(state in (None, line["state"]) for line in found)

    site.mkdir()
    home.rename(site / "bays")
    first, serving = "sensor.lot_bay_0", (*COMMAND, "serve", "--site", site)
    with MjpegCamera(halves, ("green", "blue"), fps=2) as camera:
        write_site(range(views))
        with running(*serving, stdout=subprocess.DEVNULL):
            expect(f"{views} views have an entity each", lambda: (bays("green"), bays("blue")) == (1, views - 1))
            expect("with attributes", lambda: assistant.shows(first, "green", camera="yard", device_class="enum"))
            expect("and counts", lambda: assistant.shows("sensor.lot_bays_blue", str(views - 1), total=views))
            odd_count = next(name for name in assistant.entities() if name.startswith("sensor.lot_bays_a_b"))
            start = len(assistant.news)
            camera.show("red", "blue")
            expect("a change arrives", lambda: assistant.shows(first, ODD_NAME) and assistant.shows(odd_count, "1"))
            camera.stop()
            expect("a lost camera's views are unavailable", lambda: bays("unavailable") == views)
            camera.start()
            expect("and come back", lambda: assistant.shows(first, ODD_NAME) and bays("blue") == views - 1)
            steps = [state for state in assistant.steps(first, start) if state != "green"]
            expect(f"with no false state between: {steps}", lambda: steps == [ODD_NAME, "unavailable", ODD_NAME], 0)
            write_site(range(views - 1))
            expect("a removed view's entity goes", lambda: bays() == views - 1)
        expect("a stopped site is unavailable", lambda: bays("unavailable") == views - 1)
        write_site(range(2))
        with running(*serving, stdout=subprocess.DEVNULL):
            expect("views removed while it was stopped go too", lambda: (bays(), bays("blue")) == (2, 1))


def check_source(assistant: HomeAssistant, entity: MqttCamera) -> None:
    def says(words: str, source: str = "homeassistant://camera.yard", token: str = assistant.token) -> None:
        trouble = trouble_of(source, home_assistant=address.HomeAssistant(assistant.url, token))
        expect(trouble, lambda: words in trouble and token not in trouble, 0)

    expect("Home Assistant has a camera", lambda: assistant.shows("camera.yard", "idle"))
    says("gives no picture")
    says("refuses the token", token=assistant.token[:-4])
    says("Its cameras are 'camera.yard'", "homeassistant://camera.garden")
    entity.show("red")
    wait_for(lambda: assistant.api.get("camera_proxy/camera.yard").is_success)
    table = address.HomeAssistant(assistant.url, assistant.token)
    with open_camera("homeassistant://camera.yard", home_assistant=table, timeout=3) as camera:
        expect("its picture arrives", lambda: color_of(camera.fresh_frame()) == "red")
        entity.set_availability("offline")
        expect("an unavailable entity is a lost camera", lambda: "is unavailable" in str(camera.trouble))
        expect(
            "though its last picture is still served", assistant.api.get("camera_proxy/camera.yard").raise_for_status
        )
        entity.show("green")
        entity.set_availability("online")
        expect("and it comes back", lambda: camera.latest and color_of(camera.latest) == "green")


def check_app(supervisor: SupervisorOfTheCore, entity: MqttCamera, home: Path, data: Path) -> None:
    """The browser goes through the real core's half of Ingress, and the mock's half."""
    assistant, ingress = supervisor.assistant, f"{supervisor.assistant.url}{supervisor.PREFIX}/"
    shutil.copytree(home, data / "site/gate")
    cameras = {"yard": {"source": "homeassistant://camera.yard", "fps": 2}}
    views = {"gate": {"camera": "yard", "classifier": "gate"}}
    (data / "site/site.toml").write_text(tomlkit.dumps({"cameras": cameras, "views": views}))
    (data / "options.json").write_text(json.dumps({"name": "app", "mqtt_teach": False}))
    launcher, variables = TOOLS.parent / "docker/home_assistant_app.py", os.environ | supervisor.app_environment(data)
    with running(sys.executable, launcher, env=variables, stdout=subprocess.DEVNULL), sync_playwright() as playwright:
        expect("the app finds the broker and the camera", lambda: assistant.shows("sensor.app_gate", "green"))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{assistant.url}/api/")  # any page of Home Assistant's origin can hold the frame
        page.set_content(f'<iframe src="{ingress}" width=900 height=700></iframe>')
        shown = page.frame_locator("iframe").locator("main")
        expect("its page shows in a frame, with no token", lambda: "green" in shown.inner_text())
        entity.show("blue")
        expect("and follows a change", lambda: "blue" in shown.inner_text())
        post = "([path, body, headers]) => fetch(path, {method: 'POST', body, headers}).then((answer) => answer.json())"
        request = ["api/cameras/listed", '{"source": "homeassistant://"}', {"content-type": "application/json"}]
        listed = [{"name": "Yard", "source": "homeassistant://camera.yard", "available": True}]
        expect("and can list the cameras", lambda: page.frames[1].evaluate(post, request) == listed, 0)
        upload = httpx.post(f"{ingress}api/classify", content=jpeg("red"), trust_env=False)
        expect("an upload passes", lambda: upload.json()["label"] == "red", 0)
    expect("a stopped app is unavailable", lambda: assistant.shows("sensor.app_gate", "unavailable"))


def check_controls(assistant: HomeAssistant, home: Path, site: Path, broker: str) -> None:
    """The gate looks only when asked. The wheel is the same picture, whose colours are called digits."""
    shutil.copytree(home, site / "gate")
    shutil.copytree(home, site / "digits")
    for digit, color in enumerate(CLASSES, 1):
        Home(site / "digits").update(partial(renamed, old=color, new=str(digit)))
    Home(site / "gate").update(partial(renamed, old="blue", new=ODD_NAME))
    gate, door, pause, water = (
        "sensor.hall_gate",
        "binary_sensor.hall_gate_garage_door",
        "switch.hall_gate_pause",
        "sensor.hall_water",
    )

    def energy_faults(entity: str) -> set[str]:
        """Its statistics begin only after five minutes."""
        return set(assistant.api.post(f"energy_faults/{entity}").json()[0]) - {"statistics_not_defined"}

    def look_at(color: str) -> None:
        camera.show(color)
        assistant.call("press", "button.hall_gate_look_now")

    with MjpegCamera(fps=5) as camera:
        rules = {"picture": True, "device_class": "garage_door", "on_class": "red", "look": "asked"}
        tables = {
            "cameras": {"yard": {"source": camera.url, "fps": 2, "timeout": 10}},
            "views": {
                "gate": {"camera": "yard", "classifier": "gate", **rules},
                "wheel": {"camera": "yard", "classifier": "digits"},
            },
            "readings": {"water": {"views": ["wheel"], "decimals": 1, "unit": "m3"}},
        }
        settings = {"mqtt": broker, "name": "hall", "port": 0, "hold": 0, "mqtt_teach": True}
        (site / "site.toml").write_text(tomlkit.dumps(settings | tables))
        with running(*COMMAND, "serve", "--site", site, stdout=subprocess.DEVNULL):
            expect(
                "a reading is a total",
                lambda: water in assistant.entities() and assistant.shows("sensor.hall_wheel", "1"),
            )
            assistant.call("set_value", "text.hall_water_set", value="0.1")
            total = {"state_class": "total_increasing", "device_class": "water", "unit_of_measurement": "m³"}
            expect("that can be set", lambda: assistant.shows(water, "0.1", **total))
            expect("and that Energy takes", lambda: not energy_faults(water) and energy_faults("sensor.hall_wheel"), 0)

            look_at("red")
            expect("a view is a garage door", lambda: assistant.shows(door, "on", device_class="garage_door"))
            camera.show("green")
            expect(
                "that waits to be asked",
                lambda: assistant.shows("sensor.hall_wheel", "2") and assistant.shows(gate, "red"),
            )
            look_at("green")
            expect("and looks when its button is pressed", lambda: assistant.shows(door, "off"))
            image = partial(assistant.api.get, "image_proxy/image.hall_gate_last_change")
            expect("an image comes once Home Assistant has subscribed", lambda: image().is_success)
            expect("and is of that change", lambda: color_of(Frame.of(image().content, 0, 0)) == "green")
            look_at("yellow")
            expect("a strange scene is neither on nor off", lambda: assistant.shows(door, "unknown"))
            assistant.call("select_option", "select.hall_gate_correct", option=ODD_NAME)
            expect("a choice corrects it", lambda: assistant.shows(gate, ODD_NAME) and assistant.shows(door, "off"))
            assistant.call("turn_on", pause)
            expect(
                "a paused view is unavailable",
                lambda: assistant.shows(gate, "unavailable") and assistant.shows(pause, "on"),
            )
            assistant.call("turn_off", pause)
            look_at("red")
            expect("until it goes on", lambda: assistant.shows(door, "on") and assistant.shows(pause, "off"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the Python that Home Assistant is installed in")
    parser.add_argument("--views", type=int, default=400)
    given, started = parser.parse_args(), time.monotonic()
    with ExitStack() as parts:
        folder = Path(parts.enter_context(tempfile.TemporaryDirectory()))
        for name in ("backbone", "assistant"):
            (folder / name).mkdir()
        os.environ.update(XDG_DATA_HOME=str(folder / "data"), XDG_CACHE_HOME=str(folder / "cache"))
        os.environ.update(EDGE_FSDIL_ENGINE="onnxruntime", EDGE_FSDIL_PRECISION="fp32")
        backbone = str(backbones.save_transformer(folder / "backbone", "dinov2"))
        Classifier.create(folder / "home", CLASSES, backbone).learn("day", shots("day", 12), method="lda")

        broker = parts.enter_context(Mosquitto(folder))
        supervisor, port = parts.enter_context(SupervisorOfTheCore()), free_port()
        supervisor.broker = {"host": "127.0.0.1", "port": broker.port}
        core = given.python, "-I", TOOLS / "home_assistant_core.py", folder / "assistant", broker.port, port
        process = parts.enter_context(running(*core, supervisor.url, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assistant = supervisor.assistant = HomeAssistant(process, port)
        try:
            check_source(assistant, entity := MqttCamera(parts.enter_context(Subscriber(broker))))
            check_app(supervisor, entity, folder / "home", folder / "app")
            entity.remove()
            check_controls(assistant, folder / "home", folder / "hall", broker.url)
            check_home_alone(assistant, folder / "home", broker.url)
            check_site(assistant, folder / "home", folder / "site", broker.url, given.views)
            expect("there are four devices", lambda: len(assistant.devices()) == 4)
            for name in ("app", "hall", "gate", "lot"):
                subprocess.run([*COMMAND, "retire", name, "--mqtt", broker.url], check=True)
            expect("retired devices leave nothing", lambda: not assistant.entities() and not assistant.devices())
            expect("Home Assistant logged no warning", lambda: not assistant.warnings(), 0)
        finally:
            print(*assistant.warnings()[:10], sep="\n")
    print(f"Passed against Home Assistant {assistant.release} in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
