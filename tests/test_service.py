import io
import socket
from contextlib import closing

import httpx
import psutil
import pytest
from PIL import Image, ImageStat
from prometheus_client.parser import text_string_to_metric_families

from camera import free_port, wait_for
from edge_fsdil import Classifier, EdgeFsdilError
from edge_fsdil.core.limits import MAX_UPLOAD_BYTES
from pictures import CLASSES, picture
from services import Running, Served


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def served(home, camera):
    with closing(Running(home, camera.url, unsure_frames=1)) as running:
        yield running


def test_teaching_through_the_api_survives_a_crash_in_learning(served, camera):
    assert (
        served.http.post("/api/learn", json={"domain": "night"}).json()["error"] == "There are no shots to learn from."
    )
    taken = [served.capture(camera, name) for name in CLASSES]
    assert Image.open(io.BytesIO(served.http.get(f"/api/shots/{taken[0][0]['id']}").content)).size == (32, 32)
    assert served.http.delete(f"/api/shots/{taken[0][0]['id']}").status_code == 204
    assert served.http.get(f"/api/shots/{taken[0][0]['id']}").status_code == 404

    def is_blue(frame):
        held = served.http.get(f"/api/shots/{frame['id']}")  # a newer one may have taken its place
        _, green, blue = ImageStat.Stat(Image.open(io.BytesIO(held.content))).mean if held.is_success else (0, 0, 0)
        return blue > green  # the night tints every class red

    (unsure,) = wait_for(lambda: list(filter(is_blue, served.get("unsure"))))
    served.http.put(f"/api/shots/{unsure['id']}", json={"label": "blue"}).raise_for_status()
    assert [shot["label"] for shot in served.get("shots")] == ["red", "green", "green", "blue", "blue", "blue"]

    served.post("learn", domain="night", epochs=10_000)
    assert served.http.post("/api/learn", json={"domain": "night"}).status_code == 409
    wait_for(lambda: served.get("learn")["phase"] == "refining")
    child = psutil.Process(served.service.job._child.pid)
    wait_for(lambda: child.nice() > 0)
    child.kill()
    assert served.finished_job()["status"] == "failed" and len(served.get("shots")) == 6

    news = []
    served.service.table.on_row.append(lambda row: row.is_news and news.append(row.reading.version))
    served.post("learn", domain="night", method="lda")
    result = served.finished_job()["result"]
    assert result.items() >= {"activated": True, "images": 6}.items()
    served.wait_until(version=result["version"], label="blue")
    assert served.get("shots") == [] and result["version"] in [row["version"] for row in served.get("history")]
    assert served.http.post("/api/rollback").json()["version"] == 1
    served.wait_until(version=1)
    wait_for(lambda: news[-2:] == [result["version"], 1])

    served.capture(camera, "red")
    served.http.patch("/api/views", json={"region": [0, 0, 0.5, 1]}).raise_for_status()
    assert served.get("status")["roi"] == [0, 0, 0.5, 1]
    wait_for(lambda: served.get("shots") == [])


def test_who_gets_in_and_what_they_may_send(home, spawn, camera):
    name = 'a/b "#\\ 夜'
    Classifier(home).rename_class("red", name)
    secret_url = camera.url.replace("//", "//admin:hunter2@")
    served = Served(spawn, home, secret_url, "--token", "sesame", token="sesame")
    http = served.http
    assert [
        connection.laddr.ip
        for connection in psutil.Process(served.process.pid).net_connections()
        if connection.status == "LISTEN"
    ] == ["127.0.0.1"]

    paths = [path.replace("{id}", "1") for path in http.get("/openapi.json").json()["paths"]]
    assert set(http.get("/openapi.json").json()["components"]["schemas"]["ViewState"]["properties"]) == set(
        served.get("state")
    )
    assert {"/api/classify", "/api/learn", "/api/views", "/metrics", "/health"} < set(paths)
    with httpx.Client(base_url=served.url, headers={"authorization": "Bearer sesam"}, trust_env=False) as stranger:
        assert {path for path in paths if stranger.get(path).status_code != 401} == {"/health"}
    for headers in (
        {"host": "evil.example"},
        {"host": "203.0.113.9"},
        {"origin": "http://evil.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
    ):
        assert (
            http.post("/api/rollback", headers=headers).status_code
            == http.get("/api/frame", headers=headers).status_code
            == 403
        )
    assert http.get("/api/frame", headers={"origin": served.url}).headers["cache-control"] == "no-store"

    with socket.create_connection(("127.0.0.1", served.port)) as stalled:
        stalled.sendall(
            b"POST /api/classify HTTP/1.1\r\nHost: localhost\r\nAuthorization: "
            b"Bearer sesame\r\nContent-Length: 999\r\n\r\nx"
        )
        assert http.post("/api/classify", content=png(picture("red"))).json()["label"] == name
    assert "Cannot read the picture" in http.post("/api/classify", content=b"no picture").json()["error"]
    assert http.post("/api/classify", files={"file": png(picture("red"))}).status_code == 415
    assert http.post("/api/classify", content=bytes(MAX_UPLOAD_BYTES + 1)).status_code == 413
    assert http.post("/api/classify", content=(bytes(1 << 20) for _ in range(33))).status_code == 413
    assert http.post("/api/shots", json={"label": "purple"}).status_code == 400
    not_finite = {"content": '{"region": [NaN, 0, 1, 1]}', "headers": {"content-type": "application/json"}}
    assert http.patch("/api/views", **not_finite).status_code == 422

    families = {family.name: family.samples for family in text_string_to_metric_families(http.get("/metrics").text)}
    assert {sample.labels["label"]: sample.value for sample in families["edge_fsdil_state"]} == {
        name: 1,
        "green": 0,
        "blue": 0,
    }
    assert families["edge_fsdil_frames"][0].value > 0

    camera.stop()
    served.wait_until(state="unavailable", label=None, confidence=None)
    assert http.get("/health").status_code == http.get("/api/frame").status_code == 503
    told = [http.get(path).text for path in paths if path != "/api/changes"] + served.out.items + served.err.items
    assert "hunter2" not in "".join(told) and "sesame" not in "".join(told)
    camera.start()
    served.wait_until(label=name)
    assert len(served.out.items) <= 4, "only changes are printed"


def test_serve_refuses_to_start_unsafely_or_pointlessly(home):
    with socket.create_server(("127.0.0.1", port := free_port())):
        refusals = {
            ("host", "0.0.0.0"): "Set a token",
            ("port", port): "Cannot listen",
            ("adopt", True): "needs --fleet",
            ("mqtt", "http://me:hunter2@x"): "mqtt://",
        }
        for (key, value), cause in refusals.items():
            with pytest.raises(EdgeFsdilError, match=cause) as refusal:
                Running(home, **{key: value})
            assert "hunter2" not in str(refusal.value)
