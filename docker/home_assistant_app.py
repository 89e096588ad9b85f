"""Runs `serve` as the Home Assistant app: its options become settings, and the Supervisor names the broker."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

ASKING_SECONDS = 10  # between two requests for a broker, while none takes the login
CACHE, HISTORY = Path.home() / ".cache", Path.home() / "site/events.sqlite"
HISTORY_COPY = HISTORY.with_suffix(".backup")


def supervisors_broker() -> dict[str, str]:
    """As settings. Empty while no app provides one."""
    headers = {"Authorization": f"Bearer {os.environ['SUPERVISOR_TOKEN']}"}
    request = Request(f"{os.environ['EDGE_FSDIL_SUPERVISOR']}/services/mqtt", headers=headers)
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=5) as answer:
            broker = json.load(answer)["data"]
    except (OSError, HTTPException, ValueError):
        return {}
    user = f"{quote(broker['username'], safe='')}@" if broker.get("username") else ""
    address = f"{'mqtts' if broker.get('ssl') else 'mqtt'}://{user}{broker['host']}:{broker['port']}"
    return {"mqtt": address, "mqtt_password": broker.get("password", "")}


def serve(options: dict[str, object]) -> int | None:
    """Its exit code, or None if it has made way for a broker or a login that the Supervisor names by now."""
    broker = {} if options.get("mqtt") else supervisors_broker()
    if not (broker or options.get("mqtt")):
        print(
            "The Supervisor names no MQTT broker, so Home Assistant gets no entities yet. "
            "Start the Mosquitto broker app, which will be found, or set the option `mqtt`.",
            file=sys.stderr,
        )
    variables = {f"EDGE_FSDIL_{key.upper()}": str(value) for key, value in (options | broker).items()}
    command, is_connected, is_outdated = [sys.executable, "-m", "edge_fsdil", "serve"], threading.Event(), False
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE) as process:
        threading.Thread(target=pass_on, args=(process.stderr, is_connected), daemon=True).start()
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    code = process.wait(ASKING_SECONDS)
                    return None if is_outdated else code
                if not (options.get("mqtt") or is_connected.is_set() or is_outdated):
                    is_outdated = supervisors_broker() not in ({}, broker)
                    if is_outdated:
                        print("The app restarts for its broker, once no shot or lesson waits.", file=sys.stderr)
                        process.send_signal(signal.SIGUSR1)
        finally:
            process.terminate()
            process.wait()


def pass_on(log: IO[bytes], is_connected: threading.Event) -> None:
    """The Supervisor logs each question, so it is not asked while the broker takes the login."""
    for line in log:
        if line.startswith(b"Connected to the broker"):
            is_connected.set()
        elif line.startswith(b"Warning: No connection to the broker"):
            is_connected.clear()
        with suppress(OSError):
            os.write(2, line)


def copy_history() -> None:
    CACHE.mkdir(exist_ok=True)
    HISTORY_COPY.unlink(missing_ok=True)
    with suppress(sqlite3.Error, OSError):  # a backup is not to fail for its history
        (partial := CACHE / HISTORY_COPY.name).unlink(missing_ok=True)
        with closing(sqlite3.connect(f"{HISTORY.as_uri()}?mode=rw", uri=True, timeout=30)) as history:
            history.execute("VACUUM INTO ?", (str(partial),))
        partial.chmod(0o600)
        partial.replace(HISTORY_COPY)


def restore_history() -> None:
    """Only a restored backup has the copy and no cache. Otherwise the copy is from a backup that was cut short."""
    if HISTORY_COPY.exists() and not CACHE.exists():
        HISTORY_COPY.replace(HISTORY)
    HISTORY_COPY.unlink(missing_ok=True)


def run() -> int:
    restore_history()
    options, code = json.loads((Path.home() / "options.json").read_text()), None
    while code is None:
        code = serve(options)
    return code if code >= 0 else 128 - code


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.argv[1:] == ["before-backup"]:
        copy_history()
    elif sys.argv[1:] == ["after-backup"]:
        HISTORY_COPY.unlink(missing_ok=True)
    else:
        with suppress(KeyboardInterrupt):
            sys.exit(run())


if __name__ == "__main__":
    main()
