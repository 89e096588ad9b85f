"""What the routes share: the running site, and the forms of bodies and pictures."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from fastapi import Request, Response
from PIL import Image
from pydantic import BaseModel, ConfigDict

from edge_fsdil.api import Classifier
from edge_fsdil.cameras.camera import Camera
from edge_fsdil.classifier.classifier import ConflictError
from edge_fsdil.outputs.subscribers import Subscribers
from edge_fsdil.pictures.crops import decode
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.site.config import choose_name
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.teaching.commands import UnavailableError, ViewCommands, as_jpeg
from edge_fsdil.teaching.held import HeldPictures
from edge_fsdil.teaching.lesson_job import LessonJob
from edge_fsdil.teaching.starting import Starter
from edge_fsdil.versions.store import Home
from edge_fsdil.watching.frame_loop import FrameLoop
from edge_fsdil.watching.states import Row
from edge_fsdil.web.gatekeeper import Uploads

MOST_UPLOAD_PIXELS = 16_000_000  # a larger JPEG is decoded at a smaller scale
JPEG: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"image/jpeg": {}}}}}
IMAGE_BODY = {
    "requestBody": {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
}
_IDLE_FRAME_SECONDS = 10.0  # whoever opens a camera's picture asks for one, at most this often
_IDLE_POLL_SECONDS = 0.2

Result = TypeVar("Result")


class JsonBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def changes(self) -> dict[str, Any]:
        """The keys of a table that were given."""
        return self.model_dump(mode="json", exclude_unset=True, exclude={"name"})


class Service:
    """`infer`'s frame loop, with everything that subscribes to its table. `parts` takes it apart in order."""

    def __init__(self, site: SiteFolder, parts: ExitStack) -> None:
        self.site, self.loop = site, parts.enter_context(closing(FrameLoop(site)))
        self.table, self._uploads = self.loop.table, Uploads()
        self.held = HeldPictures(self.table)
        self.commands = ViewCommands(self.loop)
        self.job = parts.enter_context(closing(LessonJob(site.path, self.held)))
        self.starter = parts.enter_context(closing(Starter(self.table)))
        self.outputs = parts.enter_context(closing(Subscribers(self.table, self.commands)))

    def run(self) -> None:
        """Until the loop is stopped. If it fails, so does this, and a supervisor can start the process again."""
        try:
            deque(self.loop.watch(forever=True), maxlen=0)
        finally:
            self.loop.stop()
            self.outputs.is_stopping = True
            for view in self.table.setup.views.values():
                self.table.record(self.table.unavailable(view))

    def stop_when_idle(self) -> None:
        """Shots are only in memory, so a restart that can wait does."""
        while not self.loop.is_stopped and (self.held.shots or self.job.is_running() or self.starter.is_running()):
            time.sleep(_IDLE_POLL_SECONDS)
        self.loop.stop()

    def row(self, view: str) -> Row:
        return (rows := self.table.rows)[choose_name(view, rows, "view")]

    def classifier(self, name: str | None, view: str | None = None) -> Classifier:
        name, home = self.site.choose_classifier(name, view)
        if not Home(home).exists():
            raise ConflictError(f"The classifier {name!r} has no classes yet.", "Name them on the page, under Teach.")
        return Classifier(self.site, classifier=name, view=view)

    def camera(self, name: str) -> tuple[Camera, Frame]:
        """And its newest frame."""
        camera = feed.camera if (feed := self.loop.feeds.get(name)) else None
        if camera is None or (frame := camera.latest) is None:
            cause = camera and camera.trouble and camera.trouble.cause
            raise UnavailableError(cause or "The camera is unavailable.", "It is being reconnected.")
        is_old = camera.schedule.is_idle and time.time() - frame.time > _IDLE_FRAME_SECONDS
        return camera, camera.one_fresh_frame() if is_old else frame

    async def with_upload(self, request: Request, work: Callable[[Image.Image], Result]) -> Result:
        """The request's body is a picture. One is decoded at a time."""
        return await self._uploads.take(request, lambda file: work(decode(file, "that was posted", MOST_UPLOAD_PIXELS)))


def jpeg(image: Image.Image, size: int) -> Response:
    return Response(as_jpeg(image, size), media_type="image/jpeg")
