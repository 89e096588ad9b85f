"""What Home Assistant's cameras and Frigate's share. No message quotes an answer, which may repeat a token."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

import httpx
import msgspec

from edge_fsdil.cameras.web_cameras import WebCamera
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.limits import MAX_UPLOAD_BYTES
from edge_fsdil.core.names import name_order, quoted
from edge_fsdil.pictures.frame import Pace, Reader

_LIST_SECONDS = 30.0  # a missing camera is tried every second, and the list can be megabytes

Answer = TypeVar("Answer")


class AnswerError(EdgeFsdilError):
    """The server answered, but not with what was asked for."""


@dataclass(frozen=True)
class ListedCamera:
    name: str
    source: str  # without the login
    available: bool


class ServedCamera(WebCamera, ABC):
    server: str  # as messages call it
    _names: list[str] | None = None
    _names_due = -math.inf

    def cameras(self) -> list[ListedCamera]:
        """All that its server has."""
        with self.connect() as client:
            return sorted(self._list(client), key=lambda camera: name_order(camera.name))

    def unreachable(self, what: str, next_step: str | None = None) -> EdgeFsdilError:
        usual = "Check that it runs, and that its address and port can be reached from this device."
        return EdgeFsdilError(f"{self.server} {what}.", next_step or usual)

    def read_endless(self, start: bytes, rest: Iterator[bytes], headers: httpx.Headers, pace: Pace) -> Reader:
        raise self._not_the_server("no picture")

    @abstractmethod
    def _ask(self, client: httpx.Client, path: str) -> httpx.Response:
        """Below /api/. Raises if the login is refused."""

    @abstractmethod
    def _list(self, client: httpx.Client) -> list[ListedCamera]: ...

    def _camera_names(self, client: httpx.Client) -> list[str] | None:
        """None if the server does not tell them."""
        if time.monotonic() >= self._names_due:
            try:
                self._names = [camera.source.rpartition("/")[2] for camera in self._list(client)]
            except AnswerError:
                self._names = None
            self._names_due = time.monotonic() + _LIST_SECONDS
        return self._names

    def _missing(self, client: httpx.Client, name: str) -> EdgeFsdilError:
        names = self._camera_names(client)
        cure = f"Its cameras are {quoted(names)}." if names else "Check that name, and the server's address."
        return self.unreachable(f"has no camera {name!r}", cure)

    def _json(self, client: httpx.Client, path: str, kind: type[Answer]) -> Answer:
        if not (response := self._ask(client, path)).is_success:
            raise self._failed(response.status_code)
        try:
            return msgspec.json.decode(self._body(response), type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._not_the_server("something other than its API") from None

    def _body(self, response: httpx.Response) -> bytes:
        data = bytearray()
        with closing(response):
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > MAX_UPLOAD_BYTES:
                    raise self._not_the_server(f"more than {MAX_UPLOAD_BYTES >> 20} MiB")
        return bytes(data)

    def _failed(self, status: int) -> EdgeFsdilError:
        if status < 500:
            return self._not_the_server(f"status {status}")
        return AnswerError(
            f"{self.server} reports an error (status {status}).", "Wait if it is starting, or read its log."
        )

    def _not_the_server(self, answer: str) -> EdgeFsdilError:
        return AnswerError(f"{self.server} answers with {answer}.", "Check the address: another program may be there.")
