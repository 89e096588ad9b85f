"""Posting each change of state to an address, in order, until it is taken. The history holds it until then."""

import asyncio
import hashlib
import json
import logging
import threading
from collections import deque
from contextlib import closing
from typing import Any

import httpx

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.release import release
from edge_fsdil.outputs.recorder import Recorder

MOST_WAITING = 20_000
_FIRST_WAIT, _LONGEST_WAIT, _ANSWER_SECONDS, _CLOSE_SECONDS = 1.0, 30.0, 10.0, 2.0
_DISK_SECONDS = 1.0  # for which a change waits to be in the history before it is sent
_RECEIVER_IS_DOWN = (408, 429, 502, 503, 504)
_TRIES_AFTER_A_CRASH = 5  # another 5xx may be this very change's doing, and must not hold up the later ones for ever

log = logging.getLogger(__name__)


class Webhook:
    """One address with a thread and a queue of its own, so that a slow one holds up neither the loop nor another."""

    def __init__(self, address: httpx.URL, recorder: Recorder) -> None:
        self.name = f"{address.scheme}://{address.netloc.decode()}"  # the path is the secret of most webhooks
        self.dropped = 0
        self.key = hashlib.sha256(str(address).encode()).hexdigest()[:16]
        self._address, self._recorder = address, recorder
        headers = {"user-agent": f"edge-fsdil/{release()}", "content-type": "application/json"}
        try:
            self._client = httpx.AsyncClient(timeout=None, headers=headers)  # only a task can be given one deadline
        except (OSError, ImportError, ValueError, httpx.InvalidURL) as error:
            raise EdgeFsdilError(
                f"Webhooks cannot be sent with these variables ({type(error).__name__}).",
                "Correct SSL_CERT_FILE, HTTP_PROXY, HTTPS_PROXY and ALL_PROXY, or unset them.",
            ) from None
        self._waiting: deque[tuple[str, bytes, threading.Event | None]] = deque(maxlen=MOST_WAITING)
        try:
            self._waiting += [(*owed, None) for owed in recorder.history.owed(self.key)]
        except EdgeFsdilError as error:
            log.warning("%s Changes that waited for %s at the last stop are not sent now.", error.cause, self.name)
        self._news, self._closing = threading.Event(), threading.Event()
        self._trouble: str | None = None
        self._is_overflowing = self._is_sending = False
        self._thread = threading.Thread(target=self._run, name="webhook", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting) + self._is_sending

    def send(self, change: dict[str, Any]) -> None:
        if len(self._waiting) == MOST_WAITING:
            self.dropped += 1
            self._recorder.settle(self.key, self._waiting[0][0])
            if not self._is_overflowing:
                log.warning(
                    "The webhook at %s is %d changes behind, so the oldest are dropped.", self.name, MOST_WAITING
                )
            self._is_overflowing = True
        self._recorder.owe(self.key, change["id"], body := json.dumps(change).encode())
        self._waiting.append((change["id"], body, self._recorder.written))
        self._news.set()

    def close(self, wait: bool = True) -> None:
        """Sends what it can within a moment. The next start sends the rest."""
        self._closing.set()
        self._news.set()
        self._thread.join(_CLOSE_SECONDS if wait else 0)
        self._waiting.clear()

    def _run(self) -> None:
        with closing(asyncio.new_event_loop()) as self._loop:
            while self._waiting or not self._closing.is_set():
                self._news.clear()
                try:
                    change, body, written = self._waiting.popleft()
                except IndexError:
                    self._is_overflowing = False
                    if not self._closing.is_set():
                        self._news.wait()
                    continue
                self._is_sending = True
                if written and not written.wait(_DISK_SECONDS):
                    written.set()  # a stuck disk holds up a batch once
                if self._deliver(body):
                    self._recorder.settle(self.key, change)
                self._is_sending = False
            self._loop.run_until_complete(self._client.aclose())

    def _deliver(self, body: bytes) -> bool:
        """False if it is left for the next start."""
        crashes, pause = 0, _FIRST_WAIT
        while True:
            if status := self._post(body):
                crashes += status not in _RECEIVER_IS_DOWN
                if status not in _RECEIVER_IS_DOWN and (status < 500 or crashes == _TRIES_AFTER_A_CRASH):
                    break
                self._report(f"it answers {status}. Trying again")
            if self._closing.is_set():
                self._waiting.clear()  # to keep their order
                return False
            self._closing.wait(pause)
            pause = min(2 * pause, _LONGEST_WAIT)
        is_taken = httpx.codes.is_success(status)
        self.dropped += not is_taken
        self._report(None if is_taken else f"it answers {status}. Such changes are dropped; check the address")
        return True

    async def _status(self, body: bytes) -> int:
        async with self._client.stream("POST", self._address, content=body) as answer:  # its body is never read
            return answer.status_code

    def _post(self, body: bytes) -> int | None:
        try:
            return self._loop.run_until_complete(asyncio.wait_for(self._status(body), _ANSWER_SECONDS))
        except (httpx.HTTPError, OSError, UnicodeError, asyncio.TimeoutError) as error:
            cause = f"no connection ({summarize(error)})" if isinstance(error, httpx.ConnectError) else "no answer"
            self._report(f"{cause}. Trying again for as long as it takes")
            return None

    def _report(self, trouble: str | None) -> None:
        if trouble and trouble != self._trouble:
            log.warning("The webhook at %s did not take a change: %s.", self.name, trouble)
        elif self._trouble and not trouble:
            log.info("The webhook at %s takes changes again.", self.name)
        self._trouble = trouble
