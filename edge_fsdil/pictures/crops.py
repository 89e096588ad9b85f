"""Everything that counts as a picture, read as a person sees it, and the one path from there to an engine's input."""

import io
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pi_heif
from PIL import ExifTags, Image

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.limits import MAX_PICTURE_PIXELS, MAX_PICTURE_SIDE
from edge_fsdil.pictures.pixels import ArrayPixels, Color, ImagePixels, Pixels, opencv, to_8_bits
from edge_fsdil.pictures.region import Area, Region

pi_heif.register_heif_opener()

# Pillow opens more than these, some of it by starting other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "HEIF", "PPM", "AVIF")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_MENDABLE = re.compile(rb"\xff\xd8|\x89PNG|BM|GIF8")
_MOST_MENDED_BYTES = 1 << 28
# A JPEG's restart markers and its end marker, after two kinds of filler. To other formats they are only more bytes.
_MARKERS = [bytes([0xFF, marker]) for marker in (*range(0xD0, 0xD8), 0xD9)]
_ENDINGS = [b"".join(filler * 64 + marker for marker in _MARKERS) for filler in (b"\x00", b"\xa5")]
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class TooLargeError(EdgeFsdilError):
    """A picture has more pixels than its reader may hold."""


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


@dataclass(frozen=True)
class Enclosed:
    """A picture inside an archive, a video or another picture. It takes no memory until it is read."""

    where: str
    read: Callable[[], Pixels]

    def __str__(self) -> str:
        return self.where


class CutOut(Enclosed):
    """A picture that is known to show only the region already."""


@dataclass(frozen=True)
class Member(Enclosed):
    """A file in an archive, with as much of a path's interface as reading it takes. It is never unpacked to disk."""

    name: str
    suffix: str
    open: Callable[[str], IO[bytes]]


File = Path | Member
Picture = Array | Image.Image | str | os.PathLike[str] | bytes | Enclosed


def prepare(picture: Picture | Crop, size: int, region: Area | None = None, color: Color = "rgb") -> Array:
    """uint8 RGB [size, size, 3]: the region, or all of the picture, stretched to a square."""
    return picture.pixels if isinstance(picture, Crop) else to_pixels(picture, color).crop(region, size)


def fine_jpeg(pixels: Array) -> bytes:
    """For holding a picture in a fifth of the memory."""
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()


def to_pixels(picture: Picture, color: Color = "rgb") -> Pixels:
    """`color` gives the channel order of an array. Bytes are the contents of a picture file."""
    if color not in ("rgb", "bgr"):
        raise EdgeFsdilError(f"Unknown color order {color!r}.", "Use 'rgb', or 'bgr' for OpenCV's frames.")
    if isinstance(picture, np.ndarray):
        return _from_array(picture, color)
    if isinstance(picture, Enclosed):
        return picture.read()
    if isinstance(picture, Image.Image):
        return ImagePixels(_as_seen(picture))
    if isinstance(picture, bytes | bytearray | memoryview):
        return ImagePixels(decode(io.BytesIO(picture), f"of {len(picture)} bytes"))
    if isinstance(picture, str | os.PathLike):
        try:
            with Path(picture).open("rb") as file:
                return ImagePixels(decode(file, os.fspath(picture)))
        except (OSError, ValueError) as error:
            raise _unreadable(os.fspath(picture), error) from error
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
    array = array if array.dtype == np.uint8 else to_8_bits(array)
    pixels = ArrayPixels(array, color)
    if array.shape[2:] == (4,):
        alpha = np.ascontiguousarray(array[..., 3])
        if alpha.any() and alpha.min() < 255:  # a fourth byte that is zero everywhere is padding
            return ImagePixels(_as_seen(Image.fromarray(np.dstack([pixels.array(), alpha]))))
    return pixels


def decode(file: IO[bytes], name: str, most_pixels: int = MAX_PICTURE_PIXELS) -> Image.Image:
    """An 8-bit RGB image. A JPEG with too many pixels is decoded at a half, a quarter or an eighth, if that fits."""
    try:
        file = file if file.seekable() else io.BytesIO(file.read())
        try:
            return _decode(file, most_pixels)
        except (OSError, SyntaxError, ValueError):
            if (mended := _decode_mended(file, most_pixels)) is None:
                raise
            return mended
    except Image.DecompressionBombError as error:
        raise TooLargeError(
            f"The picture {name} has more than {most_pixels / 10**6:.3g} megapixels.", "Scale it down first."
        ) from error
    except Exception as error:  # decoders raise many kinds on broken files
        raise _unreadable(name, error) from error


def _unreadable(name: str, error: Exception) -> EdgeFsdilError:
    reason = "not a known image format" if isinstance(error, Image.UnidentifiedImageError) else summarize(error)
    return EdgeFsdilError(f"Cannot read the picture {name}: {reason}.", "Repair, replace or remove it, then try again.")


def picture_format(path: File) -> str | None:
    """By its content; None if it is no picture."""
    try:
        with path.open("rb") as file:
            return _open_image(file).format
    except Image.DecompressionBombError:
        return "a large one"
    except Exception:  # Pillow raises many kinds on what it half recognises
        return None


def _open_image(file: IO[bytes]) -> Image.Image:
    """Reads only the header."""
    Image.init()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about metadata, and about a size limit that is lower than ours
        return Image.open(file, formats=[known for known in _FORMATS if known in Image.OPEN])


def _decode(file: IO[bytes], most_pixels: int) -> Image.Image:
    image = _open_image(file)
    if most_pixels < image.width * image.height <= MAX_PICTURE_PIXELS and not image.info.get("progressive"):
        shrink = next((shrink for shrink in (2, 4) if image.width * image.height <= most_pixels * shrink**2), 8)
        image.draft(None, (max(image.width // shrink, 1), max(image.height // shrink, 1)))
    if image.width * image.height > most_pixels:
        raise Image.DecompressionBombError
    return _as_seen(_in_full_depth(file, image) or image)


def _as_seen(image: Image.Image) -> Image.Image:
    """Upright, 8-bit RGB, and on white where it is transparent."""
    if max(image.size) > MAX_PICTURE_SIDE:
        raise TooLargeError(f"A side is longer than {MAX_PICTURE_SIDE:,} pixels.", "Scale the picture down first.")
    image.load()
    try:
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata leaves the pixels whole
        turn = None
    image = image if turn is None else image.transpose(turn)
    if image.mode in _DEEP_MODES:
        image = Image.fromarray(to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        is_padding = image.getbbox() is None and image.getbbox(alpha_only=False) is not None
        if not is_padding:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_full_depth(file: IO[bytes], image: Image.Image) -> Image.Image | None:
    """Of 16-bit colour Pillow keeps only the high byte, which is flat where a camera fills a sliver of the range."""
    layout = str(getattr(image, "tile", None))
    if image.mode not in ("RGB", "RGBA") or not (";16" in layout or "65535" in layout) or image.format == "BMP":
        return None
    cv2 = opencv()
    file.seek(0)
    values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype != np.uint16 or values.ndim != 3:
        return None
    deep = Image.fromarray(to_8_bits(np.dstack([values[..., 2::-1], values[..., 3:]])))
    if image.format != "TIFF":  # OpenCV has turned a TIFF upright already
        deep.info = image.info
    return deep


def _decode_mended(file: IO[bytes], most_pixels: int) -> Image.Image | None:
    """A file that is damaged only around its pixels. They are all there if it reads the same with any ending."""
    file.seek(0)
    if not _MENDABLE.match(file.read(12)):
        return None
    file.seek(0)
    data = file.read(_MOST_MENDED_BYTES)
    if data.startswith(b"\x89PNG"):
        data = _without_png_notes(data)
    elif data.startswith(b"\xff\xd8"):
        data = data.removesuffix(b"\xff")  # half of an end marker
    with suppress(OSError, SyntaxError, ValueError):
        first, second = (_decode(io.BytesIO(data + ending), most_pixels) for ending in _ENDINGS)
        return first if first == second else None
    return None


def _without_png_notes(data: bytes) -> bytes:
    """Pillow refuses a whole picture for a comment or a colour profile that is broken or very long."""
    kept, start = [data[:8]], 8
    while start + 8 <= len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4], "big")
        if data[start + 4 : start + 8] in (b"IHDR", b"PLTE", b"tRNS", b"IDAT"):
            kept.append(data[start:end])
        start = end
    return b"".join(kept)
