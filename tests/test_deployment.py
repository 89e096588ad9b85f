"""The containers' health check, and what the unit, the images and the manual must agree on."""

import json
import os
import re
import ssl
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from camera import self_signed, serving
from edge_fsdil.core.release import requirements

ROOT = Path(__file__).parent.parent


def is_healthy(port):
    environment = os.environ | {"EDGE_FSDIL_PORT": str(port)}
    return subprocess.run([sys.executable, ROOT / "docker/healthcheck.py"], env=environment).returncode == 0


@pytest.mark.parametrize(("status", "is_https"), [(200, True), (503, False), (500, True)])
def test_a_container_is_healthy_while_its_server_answers_even_with_a_camera_lost(tmp_path, status, is_https):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/health" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if is_https:
            (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*self_signed(tmp_path))
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        with serving(server):
            assert is_healthy(server.server_port) == (status != 500)
    assert not is_healthy(server.server_port)


def test_the_manual_creates_the_units_user_and_the_unit_may_use_the_gpu():
    unit = dict(re.findall(r"^(\w+)=(.*)", (ROOT / "tools/edge-fsdil.service").read_text(), re.MULTILINE))
    assert re.search(rf"useradd .* {unit['User']}\n", (ROOT / "docs/install.md").read_text())
    assert set(unit["SupplementaryGroups"].split()) == {"video", "render"}
    assert (unit["MemorySwapMax"], unit["LimitCORE"]) == ("0", "0")
    assert f"--site /var/lib/{unit['StateDirectory'].split()[-1]} " in unit["ExecStart"]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_images_constraints_pin_all_that_the_package_needs(machine):
    def holding(lines):
        facts = {"platform_machine": machine, "python_version": "3.11", "platform_release": "6.6"}
        return [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate(facts)]

    lines = re.findall(r"(?m)^\w.*", (ROOT / "docker/constraints.txt").read_text())
    pins = {each.name: str(each.specifier).removeprefix("==") for each in holding(lines)}
    assert [each.name for each in holding(requirements()) if pins.get(each.name, "0") not in each.specifier] == []


def test_the_unit_and_the_images_start_commands_that_exist(run):
    (service,) = re.findall(r"^ExecStart=\S+ (.*)", (ROOT / "tools/edge-fsdil.service").read_text(), re.MULTILINE)
    files = ROOT / "Dockerfile", ROOT / "docker/Dockerfile.jetson"
    images = [re.search(r"^CMD (.*)", file.read_text(), re.MULTILINE)[1] for file in files]
    for arguments in (service.split(), *map(json.loads, images)):
        assert "Usage: edge-fsdil serve" in run(*arguments, "--help").out
