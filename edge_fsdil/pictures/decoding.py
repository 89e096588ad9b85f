"""Picture files and PIL images, as a person sees them."""

import io
import re
import warnings
from typing import IO, Any

import numpy as np
import pi_heif
from PIL import Image

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.limits import MAX_PICTURE_PIXELS, MAX_PICTURE_SIDE
from edge_fsdil.pictures.pixels import opencv, to_8_bits

pi_heif.register_heif_opener()

# Pillow opens more than these, some of it by starting other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "HEIF", "PPM", "AVIF")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_MENDABLE = re.compile(rb"\xff\xd8|\x89PNG|BM|GIF8")
_MOST_MENDED_BYTES = 1 << 28
_EXIF_ORIENTATION = 0x0112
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
        raise unreadable(name, error) from error


def unreadable(name: str, error: Exception) -> EdgeFsdilError:
    reason = "not a known image format" if isinstance(error, Image.UnidentifiedImageError) else summarize(error)
    return EdgeFsdilError(f"Cannot read the picture {name}: {reason}.", "Repair, replace or remove it, then try again.")


def picture_format(path: Any) -> str | None:
    """Of a file on disk or in an archive, by its content; None if it is no picture."""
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


def as_seen(image: Image.Image) -> Image.Image:
    """Upright, 8-bit RGB, and on white where it is transparent."""
    if max(image.size) > MAX_PICTURE_SIDE:
        raise TooLargeError(f"A side is longer than {MAX_PICTURE_SIDE:,} pixels.", "Scale the picture down first.")
    image.load()
    if (turn := _upright_turn(image)) is not None:
        image = image.transpose(turn)
    if image.mode in _DEEP_MODES:
        image = Image.fromarray(to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        is_padding = image.getbbox() is None and image.getbbox(alpha_only=False) is not None
        if not is_padding:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode(file: IO[bytes], most_pixels: int) -> Image.Image:
    image = _open_image(file)
    if most_pixels < image.width * image.height <= MAX_PICTURE_PIXELS and not image.info.get("progressive"):
        shrink = next((shrink for shrink in (2, 4) if image.width * image.height <= most_pixels * shrink**2), 8)
        image.draft(None, (max(image.width // shrink, 1), max(image.height // shrink, 1)))
    if image.width * image.height > most_pixels:
        raise Image.DecompressionBombError
    return as_seen(_in_full_depth(file, image) or image)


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
    deep = Image.fromarray(np.dstack([to_8_bits(values[..., 2::-1]), (values[..., 3:] >> 8).astype(np.uint8)]))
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
    try:
        first, second = (_decode(io.BytesIO(data + _ending(filler)), most_pixels) for filler in (b"\x00", b"\xa5"))
    except (OSError, SyntaxError, ValueError):
        return None
    return first if first == second else None


def _ending(filler: bytes) -> bytes:
    """A JPEG's restart markers and its end marker. To other formats it is only more bytes."""
    return b"".join(filler * 64 + bytes([0xFF, marker]) for marker in (*range(0xD0, 0xD8), 0xD9))


def _without_png_notes(data: bytes) -> bytes:
    """Pillow refuses a whole picture for a comment or a colour profile that is broken or very long."""
    kept, start = [data[:8]], 8
    while start + 8 <= len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4], "big")
        if data[start + 4 : start + 8] in (b"IHDR", b"PLTE", b"tRNS", b"IDAT"):
            kept.append(data[start:end])
        start = end
    return b"".join(kept)


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    except Exception:  # damaged metadata leaves the pixels whole
        return None
