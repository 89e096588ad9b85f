"""`serve`, a receiver of webhooks and a real Mosquitto, on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from camera import Lines, free_port, serving, wait_for
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.web.server import open_service


class Api:
    def __init__(self, port, token=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        headers = {"authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)

    def get(self, path):
        return self.http.get(f"/api/{path}").raise_for_status().json()

    def post(self, path, **body):
        answer = self.http.post(f"/api/{path}", json=body)
        assert answer.is_success, answer.text
        return answer.json()

    def wait_until(self, **expected):
        """Of every view."""
        wait_for(lambda: all(state.items() >= expected.items() for state in self.get("states")))

    def wait_for_scene(self, camera, scene, domain="day"):
        camera.show(scene, domain)
        self.wait_for_frames()

    def wait_for_frames(self):
        """Until every view has had a frame that was drawn after this call."""
        shown = time.time() + 0.3
        wait_for(lambda: all(state["available"] and state["time"] > shown for state in self.get("states")))

    def capture(self, camera, name, domain="night", label=None, count=2):
        self.wait_for_scene(camera, name, domain)
        return self.post("shots", label=label or name, count=count)

    def finished_job(self):
        """Its classifier's result is under "result"."""
        job = wait_for(lambda: (job := self.get("learn"))["status"] != "running" and job, 180)
        return job | {"result": job["results"].get(job["classifier"])}


def port_in(lines):
    return int(re.search(r":(\d+)/$", lines.wait(lambda line: "The page is at" in line))[1])


class Served(Api):
    """`serve` on a home, as a process."""

    def __init__(self, spawn, home, camera, *flags, token=None, **options):
        self.process = spawn("serve", "--home", home, "--camera", camera, "--port", 0, "--hold", 0, *flags, **options)
        self.out, self.err = Lines(self.process.stdout), Lines(self.process.stderr)
        super().__init__(port_in(self.err), token)
        self.wait_until(available=True)


class Running(Api):
    """The same service in this process, which spares the start: on a home with its `camera`, or on a site."""

    def __init__(self, folder, camera=None, **settings):
        settings = {"port": 0, "hold": 0} | settings
        self._parts = ExitStack()
        site = SiteFolder(folder, settings | {"camera": camera})
        self.service, listening = self._parts.enter_context(open_service(site))
        loop = threading.Thread(target=self.service.run, daemon=True)
        loop.start()
        self._parts.callback(loop.join)
        self._parts.callback(self.service.loop.stop)
        super().__init__(listening.port, settings.get("token"))

    def close(self):
        self._parts.close()


class Receiver:
    """Answers with each of `statuses` in turn, and then with 200."""

    def __init__(self, *statuses):
        self.port, self.statuses, self.posts, self.taken = free_port(), list(statuses), [], []
        self.url = f"http://me:hunter2@127.0.0.1:{self.port}/api/webhook/s3cret?key=s3cret"

    def __enter__(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                change = json.loads(self.rfile.read(int(self.headers["content-length"])))
                status = receiver.statuses.pop(0) if receiver.statuses else 200
                receiver.posts.append((self.path, self.headers["authorization"], change))
                receiver.taken += [change] if status == 200 else []
                with suppress(OSError):
                    while status == "trickle":
                        self.wfile.write(b"H")
                        time.sleep(0.02)
                    self.send_response(status)
                    self.end_headers()

            def log_message(self, *arguments):
                pass

        self._parts = ExitStack()
        server = self._parts.enter_context(ThreadingHTTPServer(("127.0.0.1", self.port), Handler))
        self._parts.enter_context(serving(server))
        return self

    def __exit__(self, *exception):
        self._parts.close()


class Mosquitto:
    def __init__(self, folder, settings="allow_anonymous true"):
        self.port, self._config = free_port(), folder / "mosquitto.conf"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._config.write_text(f"user root\nmax_packet_size 2000000\nlistener {self.port} 127.0.0.1\n{settings}\n")

    def start(self):
        program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "Mosquitto is missing: tools/test.sh installs it"
        self._process = subprocess.Popen([program, "-c", self._config], stderr=subprocess.DEVNULL)
        wait_for(self._answers)
        return self

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    __enter__ = start

    def __exit__(self, *exception):
        self.stop()


class Subscriber:
    """The latest payload of every topic."""

    def __init__(self, broker, prepare=lambda client: None):
        self.latest, self.client = {}, Client(CallbackAPIVersion.VERSION2)
        self.client.on_connect = lambda client, *_: client.subscribe("#")
        self.client.on_message = lambda client, _, message: self.latest.update({message.topic: message.payload})
        prepare(self.client)
        self.client.connect("127.0.0.1", broker.port)
        self.client.loop_start()

    def wait_until(self, topic, payload=None, **fields):
        def matches(found):
            return found == payload if payload else found and json.loads(found).items() >= fields.items()

        wait_for(lambda: matches(self.latest.get(topic)))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.disconnect()
        self.client.loop_stop()
