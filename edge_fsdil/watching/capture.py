"""Taking a lesson's shots from a camera."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from edge_fsdil.cameras.address import CameraAddress
from edge_fsdil.cameras.camera import Camera
from edge_fsdil.cameras.lending import BorrowedCamera, FrameSource
from edge_fsdil.cameras.scene import Position
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.pictures.frame import Frame
from edge_fsdil.pictures.likeness import THUMBNAIL_SIZE, most_varied_indices
from edge_fsdil.site.config import DEFAULT_NAME
from edge_fsdil.site.folder import SiteFolder
from edge_fsdil.site.toml_text import read_toml
from edge_fsdil.versions.store import Home

_CANDIDATES_PER_SHOT = 4
_LEAST_SECONDS, _PATIENCE_SECONDS = 1.0, 3.0  # the second counts from the last new picture

log = logging.getLogger(__name__)


@contextmanager
def open_camera(site: SiteFolder, name: str) -> Iterator[FrameSource]:
    """The running process's camera, since a camera has one owner, unless a flag names another; else our own."""
    settings, borrowed = site.setup().cameras[name], BorrowedCamera.find(site.path, name)
    if borrowed and (site.flags.get("camera") is None or borrowed.is_at(settings.address)):
        log.info("Borrowing the camera %s from the running process.", borrowed.address)
        yield borrowed
        return
    with closing(Camera(settings, steady=Position(site.setup().scene(name), name).steady)) as own:
        own.wait_until_open()
        yield own


def remember_camera(site: SiteFolder, is_chosen: bool) -> None:
    """A lone home keeps the first camera that it watches, or the one that was chosen to start or teach it.

    A recording never displaces a camera, and nothing moves a running process to another.
    """
    setup = site.setup()
    if not (setup.is_flat and DEFAULT_NAME in setup.cameras and Home(site.path).exists()):
        return
    address = setup.cameras[DEFAULT_NAME].address
    is_live = address.kind != "file"
    with suppress(EdgeFsdilError):  # a read-only home still classifies
        if "camera" in read_toml(setup.file):
            is_kept = is_chosen and is_live and not BorrowedCamera.find(site.path)
        else:
            is_kept = is_chosen or is_live
        if is_kept:
            site.set_setting("camera", address.target)


def take_shots(camera: FrameSource, count: int, cut: Callable[[Frame], Crop]) -> list[Crop]:
    """The most varied of a burst. Every frame arrives after this call, and no picture is taken twice."""
    wanted = count * _CANDIDATES_PER_SHOT
    distinct: dict[bytes, Crop] = {}
    started = last_new = time.monotonic()
    while len(distinct) < wanted:
        frame = camera.fresh_frame()
        require_real_picture(frame, camera.address)
        crop, now = cut(frame), time.monotonic()
        if crop.pixels.tobytes() not in distinct:
            distinct[crop.pixels.tobytes()], last_new = crop, now
        has_enough = len(distinct) >= count and now - started > _LEAST_SECONDS
        if has_enough or now - last_new > (_LEAST_SECONDS if len(distinct) > 1 else _PATIENCE_SECONDS):
            break
        time.sleep(max(0.0, started + _LEAST_SECONDS * len(distinct) / wanted - now))  # spreads them over time
    crops = list(distinct.values())
    if len(crops) < count:
        log.warning("The camera gave only %d different pictures of the %d asked for.", len(crops), count)
    return [crops[index] for index in most_varied_indices([crop.pixels for crop in crops], count)]


def require_real_picture(frame: Frame, address: CameraAddress) -> None:
    """A raw CSI sensor opened as /dev/videoN gives flat green."""
    sample = frame.pixels.crop(None, THUMBNAIL_SIZE).reshape(-1, 3)
    red, green, blue = sample.mean(axis=0)
    if sample.std(axis=0).max() < 2 and green > 60 and max(blue, red) < 20:
        raise EdgeFsdilError(
            f"The camera {address} gives flat green frames, as a CSI sensor does when it is opened by number.",
            "Use --camera csi://0.",
        )
