"""A phone's way in: HTTPS beyond loopback, and a code that is exchanged once for the token."""

import re
import socket
import ssl
import time
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import cv2
import httpx
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256

from camera import free_port, self_signed, wait_for
from edge_fsdil import EdgeFsdilError
from edge_fsdil.web import certificate, pairing, server
from edge_fsdil.web.service import Service

pytest_plugins = ["browsing"]


@pytest.fixture(autouse=True)
def only_on_loopback(monkeypatch):
    """Whatever the server takes its address to be, the tests open no port to the network."""
    monkeypatch.setattr(server, "_listen", lambda config: socket.create_server(("127.0.0.1", config.port)))


def code_in(text):
    return re.search(r"#pair=(\S+)", text)[1]


def test_the_log_holds_a_code_that_works_once_and_never_the_token(tmp_path, run, monkeypatch):
    monkeypatch.setattr("edge_fsdil.cli.watch.queued_output", lambda: nullcontext(print))
    port, certificate, seen, printed = free_port(), tmp_path / "https.crt", [], []

    def serve(while_running=lambda: None):
        monkeypatch.setattr(Service, "run", lambda _: while_running())
        return run("serve", "--site", tmp_path, "--phone", "--port", port).err

    def pair():
        printed.append(run("serve", "--site", tmp_path, "--pair").out)
        code = code_in(printed[0])
        tls = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=f"https://127.0.0.1:{port}/api", verify=tls, trust_env=False) as http:
            assert http.post("/pair", json={"code": "wrong"}).status_code == http.get("/site").status_code == 401
            with monkeypatch.context() as later:
                later.setattr(pairing, "CODE_MINUTES", 0)
                assert http.post("/pair", json={"code": code}).status_code == 401
            seen.append(http.post("/pair", json={"code": code}).json()["token"])
            assert http.get("/site", headers={"authorization": f"Bearer {seen[0]}"}).status_code == 200
            assert "has been used" in http.post("/pair", json={"code": code}).json()["error"]
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)

    first = serve()
    shown = x509.load_pem_x509_certificate(certificate.read_bytes()).fingerprint(SHA256()).hex().upper()
    assert "No server" in run("serve", "--site", tmp_path, "--pair", expect=1).err
    serve(pair)
    code = code_in(printed := printed[0])
    last = serve()
    assert code_in(first) != code and "#pair" not in last and "serve --pair" in last
    for told in (first, printed, last):
        assert seen[0] not in told and shown in told.replace(":", "")
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in ("https.crt", "https.key", ".pairing")} == {0o600}

    light = [[char in half for char in line] for line in re.findall("█.*", printed) for half in ("█▀", "█▄")]
    drawn = np.pad(np.kron(np.array(light[:-1], np.uint8) * 255, np.ones((8, 8), np.uint8)), 32, constant_values=255)
    assert re.fullmatch(rf"https://\S+:{port}/#pair={code}", cv2.QRCodeDetector().detectAndDecode(drawn)[0])


def shown_by(port, trusted):
    tls = ssl.create_default_context(cadata=trusted)
    tls.verify_flags |= ssl.VERIFY_X509_STRICT
    with tls.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="localhost") as secure:
        return x509.load_der_x509_certificate(secure.getpeercert(binary_form=True))


@pytest.mark.parametrize("days", [-790, 400])
def test_the_certificate_is_renewed_while_it_runs_and_a_programs_copy_holds(tmp_path, start, monkeypatch, days):
    clock = SimpleNamespace(time=lambda: time.time() + days * 86_400)
    monkeypatch.setattr(certificate, "time", clock)
    monkeypatch.setattr(certificate, "_EARLIEST", certificate._EARLIEST.replace(year=2021))
    monkeypatch.setattr(server, "_RENEWAL_SECONDS", 0.02)
    port = start(tmp_path, host="0.0.0.0", token="sesame").port
    copy = (tmp_path / "https.crt").read_text()
    clock.time = lambda: 0
    assert not certificate.renew_if_due(tmp_path), "a clock that is not set changes nothing"
    clock.time = time.time

    def renewed():
        with suppress(ssl.SSLCertVerificationError):
            shown = shown_by(port, copy)
            return shown != x509.load_pem_x509_certificate(copy.encode()) and shown

    shown = wait_for(renewed)
    assert (shown.not_valid_after_utc - shown.not_valid_before_utc).days <= 825
    assert not certificate.renew_if_due(tmp_path)


def test_the_owners_own_certificate_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "https.crt").write_bytes(Path(self_signed(tmp_path)[0]).read_bytes())
    monkeypatch.setattr(certificate, "time", SimpleNamespace(time=lambda: 4e9))
    assert not certificate.renew_if_due(tmp_path)


def test_plain_http_is_a_choice_and_a_broken_certificate_is_named(tmp_path, start):
    (tmp_path / "https.crt").write_text("half")
    with pytest.raises(EdgeFsdilError, match=r"Cannot use .*https\.crt"):
        start(tmp_path, host="0.0.0.0", token="sesame")
    assert start(tmp_path, host="0.0.0.0", token="sesame", plain_http=True).get("states") == []


def test_one_phone_pairs_by_a_link_and_the_next_needs_a_new_one(tmp_path, browser, start):
    link = f"https://127.0.0.1:{start(tmp_path, host='0.0.0.0', token='sesame').port}/#pair="
    code = pairing.new_code(tmp_path)
    with (
        closing(browser.new_page(ignore_https_errors=True)) as first,
        closing(browser.new_page(ignore_https_errors=True)) as second,
    ):
        for _ in range(2):  # a spent code takes nothing from a phone that is paired
            first.goto("about:blank")
            first.goto(link + code)
            first.get_by_text("Which camera should it watch?").wait_for()
        assert code not in first.url and first.evaluate("localStorage.token") == "sesame"
        second.goto(link + code)
        second.get_by_text("That code has been used, or is too old.").wait_for()
        second.goto(link + pairing.new_code(tmp_path))
        second.get_by_text("Which camera should it watch?").wait_for()
