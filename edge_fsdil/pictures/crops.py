"""Everything that counts as a picture, in a zip archive too, and the one path from there to an engine's input."""

import io
import os
import zipfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.pictures.decoding import as_seen, decode, unreadable
from edge_fsdil.pictures.pixels import ArrayPixels, Color, ImagePixels, Pixels, to_8_bits
from edge_fsdil.pictures.region import Area, Region

_HAS_UTF8_NAME = 0x800
_MOST_PICTURE_BYTES = 1 << 29


class Cut(NamedTuple):
    """What a version reads of a view's picture."""

    size: int
    part: Region | None = None


class Crop(NamedTuple):
    """The result of `prepare`, held in place of a whole frame, and where it came from."""

    pixels: Array
    view: str | None = None
    region: Area | None = None
    time: float | None = None  # Unix seconds
    part: Region | None = None  # of the region
    detail: bytes | None = None  # of a shot: a larger JPEG of the whole region, from which to cut another part
    doubt: str | None = None  # why it cannot be judged

    def fits(self, region: Area | None, cut: Cut) -> bool:
        """Whether it is, or can be, cut out like that."""
        return (self.region, len(self.pixels)) == (region, cut.size) and (self.part == cut.part or bool(self.detail))


class Enclosed(ABC):
    """A picture inside an archive or a video. It takes no memory until it is read."""

    @abstractmethod
    def read(self) -> Pixels: ...


Picture = Array | Image.Image | str | os.PathLike[str] | bytes | Enclosed


@dataclass(frozen=True)
class CutOut(Enclosed):
    """A picture that is known to show only the region already."""

    picture: Picture

    def read(self) -> Pixels:
        return to_pixels(self.picture)

    def __str__(self) -> str:
        return str(self.picture)


@dataclass(frozen=True)
class Mirrored(Enclosed):
    """A picture that was stored the wrong way round."""

    picture: Picture

    def read(self) -> Pixels:
        return ImagePixels(to_image(self.picture).transpose(Image.Transpose.FLIP_LEFT_RIGHT))

    def __str__(self) -> str:
        return str(self.picture)


def prepare(picture: Picture | Crop, size: int, region: Area | None = None, color: Color = "rgb") -> Array:
    """uint8 RGB [size, size, 3]: the region, or all of the picture, stretched to a square."""
    return picture.pixels if isinstance(picture, Crop) else to_pixels(picture, color).crop(region, size)


def fine_jpeg(pixels: Array) -> bytes:
    """For holding a picture in a fifth of the memory."""
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()


def to_image(picture: Picture, color: Color = "rgb") -> Image.Image:
    """An 8-bit RGB image."""
    return to_pixels(picture, color).image()


def to_pixels(picture: Picture, color: Color = "rgb") -> Pixels:
    """`color` gives the channel order of an array. Bytes are the contents of a picture file."""
    if color not in ("rgb", "bgr"):
        raise EdgeFsdilError(f"Unknown color order {color!r}.", "Use 'rgb', or 'bgr' for OpenCV's frames.")
    if isinstance(picture, np.ndarray):
        return _from_array(picture, color)
    if isinstance(picture, Enclosed):
        return picture.read()
    if isinstance(picture, Image.Image):
        return ImagePixels(as_seen(picture))
    if isinstance(picture, bytes | bytearray | memoryview):
        return ImagePixels(decode(io.BytesIO(picture), f"of {len(picture)} bytes"))
    if isinstance(picture, str | os.PathLike):
        try:
            with Path(picture).open("rb") as file:
                return ImagePixels(decode(file, os.fspath(picture)))
        except (OSError, ValueError) as error:
            raise unreadable(os.fspath(picture), error) from error
    raise EdgeFsdilError(
        f"A {type(picture).__name__} is not a picture.", "Pass an array, a PIL image, a path or a file's bytes."
    )


def _from_array(array: Array, color: Color) -> Pixels:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_grey = array.ndim == 2 and array.dtype.kind in "uif"
    is_color = array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype.kind == "u" and array.itemsize <= 2
    if array.size == 0 or not (is_grey or is_color):
        raise EdgeFsdilError(
            f"An array of shape {array.shape} and type {array.dtype} is not a picture.",
            "Pass uint8 or uint16 values as [height, width, channels], or any numbers as [height, width].",
        )
    if array.dtype == np.uint8 and array.shape[2:] != (4,):
        return ArrayPixels(array, color)
    alpha = array[..., 3:] if is_color else array[:0]
    if array.dtype != np.uint8:
        array = to_8_bits(array[..., :3] if is_color else array)
        alpha = (alpha >> 8).astype(np.uint8) if is_color else alpha
    pixels = ArrayPixels(array, color)
    alpha = np.ascontiguousarray(alpha)
    if not alpha.any() or alpha.min() == 255:  # a fourth byte that is zero everywhere is padding
        return pixels
    return ImagePixels(as_seen(Image.fromarray(np.dstack([pixels.array(), alpha]))))


@dataclass(frozen=True, eq=False)
class Member(Enclosed):
    """A file in an archive, with as much of a path's interface as reading it takes. It is never unpacked to disk."""

    archive: zipfile.ZipFile
    entry: zipfile.ZipInfo
    path: PurePosixPath

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def suffix(self) -> str:
        return self.path.suffix

    def open(self, mode: str = "rb") -> IO[bytes]:
        try:
            return self.archive.open(self.entry)
        except (zipfile.BadZipFile, RuntimeError, OSError) as error:
            reason = "it needs a password" if self.entry.flag_bits & 1 else summarize(error)
            raise _unreadable_member(self, reason) from error

    def read(self) -> Pixels:
        if self.entry.file_size > _MOST_PICTURE_BYTES:
            raise _unreadable_member(self, f"it unpacks to more than {_MOST_PICTURE_BYTES >> 20} MB")
        with self.open() as file:
            try:
                data = file.read()  # to the end, where its checksum is checked
            except Exception as error:  # each kind of compression raises its own
                raise _unreadable_member(self, summarize(error)) from error
        return ImagePixels(decode(io.BytesIO(data), str(self)))

    def __str__(self) -> str:
        return f"{self.path} in {self.archive.filename}"


def members(path: Path) -> list[Member]:
    """Folders too, where the archive lists them."""
    try:
        archive = zipfile.ZipFile(path)  # it stays open for as long as a member lives
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise EdgeFsdilError(
            f"{path} is neither a folder nor a whole zip archive: {summarize(error)}.",
            "Give the folder that holds the class folders. Unpack any other kind of archive first.",
        ) from error
    return [Member(archive, entry, _path_of(entry, path)) for entry in archive.infolist()]


def _path_of(entry: zipfile.ZipInfo, archive: Path) -> PurePosixPath:
    name = entry.filename.replace("\\", "/").lstrip("/")
    if not entry.flag_bits & _HAS_UTF8_NAME:  # macOS writes UTF-8 without saying so
        try:
            name = name.encode("cp437").decode()
        except UnicodeDecodeError:
            if not name.rpartition("/")[0].isascii():  # only folders name classes
                raise EdgeFsdilError(
                    f"The folders in {archive} are named in a Windows code page, and it does not say in which.",
                    "Unpack it on the computer that made it, or with `unzip -O` and the code page, such as GBK. "
                    "Then give its folder.",
                ) from None
        except UnicodeEncodeError:  # Python has found its Unicode name in an extra field
            pass
    return PurePosixPath(name)


def _unreadable_member(member: Member, reason: str) -> EdgeFsdilError:
    return EdgeFsdilError(f"Cannot read {member}: {reason}.", "Unpack the archive, and give its folder instead.")
