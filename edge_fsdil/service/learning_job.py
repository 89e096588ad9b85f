"""Learning in a child process: its crash leaves inference running, and its memory goes back when it ends."""

import logging
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from edge_fsdil.api.results import LearnResult
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.service.learning_child import Order, Report

log = logging.getLogger(__name__)


class BusyError(EdgeFsdilError):
    pass


@dataclass(frozen=True)
class JobStatus:
    status: Literal["idle", "running", "done", "failed"] = "idle"
    stage: str | None = None
    done: int = 0
    total: int = 0
    result: LearnResult | None = None
    error: str | None = None
    warnings: tuple[str, ...] = ()


class LearningJob:
    def __init__(self) -> None:
        self.latest = JobStatus()
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def is_running(self) -> bool:
        return self.latest.status == "running"

    def start(self, order: Order, on_result: Callable[[LearnResult], None]) -> JobStatus:
        with self._lock:
            if self.is_running():
                raise BusyError("It is learning already.", "Wait for that to end.")
            command = [sys.executable, "-c", "from edge_fsdil.service.learning_child import main; main()"]
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            self.latest = JobStatus("running", "Starting")
            threading.Thread(
                target=self._follow, args=(self._child, order, on_result), name="learning", daemon=True
            ).start()
            return self.latest

    def stop(self) -> None:
        if self._child is not None:
            self._child.kill()

    def _follow(self, child: subprocess.Popen[bytes], order: Order, on_result: Callable[[LearnResult], None]) -> None:
        assert child.stdin is not None and child.stdout is not None
        report = Report()
        with suppress(OSError), child:
            child.stdin.write(msgspec.msgpack.encode(order))
            child.stdin.close()
            for line in child.stdout:
                with suppress(msgspec.MsgspecError):  # a library's own output
                    report = msgspec.json.decode(line, type=Report)
                    self.latest = JobStatus(
                        "running", report.stage, report.done, report.total, warnings=report.warnings
                    )
        if report.result is not None:
            log.info(
                "Learned %r as version %d, which is %s.",
                order.domain,
                report.result.version,
                "active" if report.result.activated else "not active",
            )
            on_result(report.result)
            self.latest = replace(self.latest, status="done", result=report.result)
            return
        error = (
            report.error
            or f"Learning stopped with code {child.wait()}, perhaps for lack of memory. The shots are kept: try again."
        )
        log.warning("%s", error)
        self.latest = replace(self.latest, status="failed", error=error)
