"""The Home Assistant app, beside a mock of the Supervisor."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest
import yaml
from playwright.sync_api import expect

from camera import Lines, wait_for
from edge_fsdil.core.release import release
from edge_fsdil.outputs.history import History
from edge_fsdil.site.config import Config
from hubs import ROOT, Supervisor
from recorded import history
from services import Api, Mosquitto, Running, Subscriber

pytest_plugins = ["browsing"]


@pytest.fixture
def supervisor():
    with Supervisor() as mock:
        yield mock


@pytest.fixture
def inside(supervisor, tmp_path, monkeypatch):
    """This process has the app's variables."""
    for name, value in supervisor.app_environment(tmp_path).items():
        if name != "HOME":
            monkeypatch.setenv(name, value)


def write_site(home):
    (home.parent / "site.toml").write_text(
        f'[cameras.yard]\nsource="homeassistant://camera.yard"\nfps=5\n[views.gate]\ncamera="yard"\nclassifier="{home.name}"'
    )
    return home.parent


def test_the_apps_files_agree_with_the_package():
    app = yaml.safe_load((ROOT / "config.yaml").read_text())
    assert app["version"] == release()
    assert f"EDGE_FSDIL_PORT={app['ingress_port']}\n" in (ROOT / "Dockerfile").read_text()
    assert app["schema"].keys() - set(Config.__struct_fields__) == set()
    assert all(f"`{option}`" in (ROOT / "DOCS.md").read_text() for option in app["schema"])


@pytest.mark.parametrize("token", [None, "sesame"])
def test_only_the_supervisors_address_stands_for_a_login(inside, supervisor, home, token):
    def through_ingress(**headers):
        return httpx.post(f"{supervisor.url}{supervisor.PREFIX}/api/frozen", headers=headers, trust_env=False)

    with closing(Running(write_site(home), port=supervisor.app_port, token=token)) as served:
        own = {"host": "homeassistant.local:8123", "origin": "http://homeassistant.local:8123"}
        wait_for(lambda: through_ingress(**own).status_code == 201)
        assert "frame-ancestors 'self'" in through_ingress().headers["content-security-policy"]
        behind_a_proxy = {"host": "inner", "origin": "https://home.example", "sec-fetch-site": "same-origin"}
        assert through_ingress(**behind_a_proxy).status_code == 201
        assert through_ingress(**own | {"origin": "http://other.example"}).status_code == 403
        assert through_ingress(**behind_a_proxy | {"sec-fetch-site": "cross-site"}).status_code == 403

        claims = {"x-forwarded-for": supervisor.PEER, "x-ingress-path": supervisor.PREFIX, "x-remote-user-id": "1"}
        direct = httpx.get(f"{served.url}/api/site", headers=claims, trust_env=False)
        assert direct.status_code == (401 if token else 403)
        assert "frame-ancestors 'none'" in direct.headers["content-security-policy"]
        assert served.http.get("/api/site").is_success == bool(token) and served.http.get("/health").status_code != 403


def test_outside_the_app_that_address_is_like_any_other(inside, supervisor, home, monkeypatch):
    monkeypatch.delenv("SUPERVISOR_TOKEN")
    with closing(Running(write_site(home), port=supervisor.app_port, token="sesame")):
        assert httpx.get(f"{supervisor.url}{supervisor.PREFIX}/api/site", trust_env=False).status_code == 401


def test_the_page_works_in_home_assistants_frame(inside, supervisor, owner, start, quick_home):
    start(write_site(quick_home), port=supervisor.app_port, token="sesame")
    owner.url, page = supervisor.url, owner.page.frame_locator("iframe")
    owner.page.goto(f"{supervisor.url}/panel")
    expect(page.locator("main")).to_contain_text("red")
    supervisor.cameras["camera.yard"] = "blue"
    expect(page.locator("main")).to_contain_text("blue")
    assert all(re.match(rf"blob:|{supervisor.url}(/panel$|{supervisor.PREFIX}/)", url) for url in owner.requests)


@contextmanager
def running_app(supervisor, spawn, data, **options):
    (data / "options.json").write_text(json.dumps({"name": "lot", "mqtt_teach": False, **options}))
    script = "import sys; sys.path[0] = sys.argv[1]; import home_assistant_app as a; a.ASKING_SECONDS = 0.1; a.main()"
    app = spawn(ROOT / "docker", python=("-c", script), env=os.environ | supervisor.app_environment(data))
    try:
        yield app, Lines(app.stderr)
    finally:
        app.terminate()  # a kill would leave its child running
        app.wait(60)


def test_the_app_finds_a_later_broker_and_a_new_password_and_drops_no_shot(supervisor, spawn, home, tmp_path):
    def broker_with(password):
        passwords = tmp_path / "passwords"
        subprocess.run(["mosquitto_passwd", "-c", "-b", passwords, "a@b", password], check=True)
        supervisor.broker = {"host": "127.0.0.1", "port": broker.port, "username": "a@b", "password": password}
        return lambda client: client.username_pw_set("a@b", password)

    (site := tmp_path / "site").mkdir()
    write_site(home.rename(site / "gate"))
    broker, page = Mosquitto(tmp_path, f"password_file {tmp_path / 'passwords'}"), Api(supervisor.app_port, "sesame")
    with running_app(supervisor, spawn, tmp_path, history_days=2.0, token="sesame") as (app, log):
        log.wait(lambda line: "names no MQTT broker" in line)
        log.wait(lambda line: "The page is at" in line)
        page.wait_until(label="red")
        page.post("shots", label="red", count=1)
        login = broker_with("s3cret")
        with broker, Subscriber(broker, login) as heard:
            log.wait(lambda line: "once no shot or lesson waits" in line)
            time.sleep(1)
            assert len(page.get("shots")) == 1
            page.http.delete("/api/shots").raise_for_status()
            heard.wait_until("edge-fsdil/lot/views/gate/state", label="red")
        login = broker_with("s3cret-2")
        with broker, Subscriber(broker, login) as heard:
            heard.wait_until("edge-fsdil/lot/views/gate/state", label="red")
            app.terminate()
            assert app.wait(60) == 0
            heard.wait_until("edge-fsdil/lot/availability", b"offline")
        assert "s3cret" not in f"{log.items}{heard.latest}"


def test_a_backup_holds_the_site_alone_and_a_history_that_was_torn_meanwhile_comes_back(supervisor, spawn, tmp_path):
    def hook(name):
        _, script, step = app[name].split()
        program = [sys.executable, ROOT / Path(script).relative_to("/opt/edge-fsdil"), step]
        subprocess.run(program, env=os.environ | {"HOME": str(data)}, check=True)

    def excluded(folder, names):  # as supervisor/addons/addon.py does
        return [name for name in names if any(map(Path(folder, name).match, app["backup_exclude"]))]

    app, data, now = yaml.safe_load((ROOT / "config.yaml").read_text()), tmp_path / "data", time.time()
    kept = {"site/site.toml", "site/backbones/active.json", ".local/share/edge-fsdil/cameras/nvr-8971"}
    for name in kept | {".cache/edge-fsdil/engines/a", ".local/share/edge-fsdil/backbones/a", "site/.partial-a"}:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_text("# a file\n")
    expected = history(data / "site", [("gate", "open", now - 60, now - 30)]).events()
    hook("backup_pre")
    restored = shutil.copytree(data, tmp_path / "restored", ignore=excluded)
    hook("backup_post")
    found = {str(path.relative_to(restored)) for path in restored.rglob("*") if path.is_file()}
    assert found == kept | {"site/events.sqlite", "site/events.backup"} and not (data / "site/events.backup").exists()
    (restored / "site/events.sqlite").write_bytes(b"torn" * 2_000)
    with running_app(supervisor, spawn, restored) as (_, log):
        log.wait(lambda line: "The page is at" in line)
    assert History(restored / "site").events() == expected and app.get("backup", "hot") == "hot"
