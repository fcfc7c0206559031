"""Decodes images to RGB pixels, by the same rules whether they come from files, URLs or requests."""

import io
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.io.bit_depth import BitDepth, check_deep_colour, declared_depth, is_deep_grey, to_8_bits
from vlmtap.io.hdr import is_hdr
from vlmtap.io.png import without_large_text_chunks
from vlmtap.io.tiff import is_tiff, page_frames

MAX_PIXELS = 80_000_000
MAX_ASPECT = 2_000
"""A processor scales the short side up before it crops, so its memory grows with the ratio of the sides."""
PDF_START = r"^[^\x00\x89\xff]{0,1000}%PDF-"
"""Readers allow some text before a PDF's header. The excluded bytes tell an image's header from such text."""
_ORDINARY_ASPECT = 10
_MAX_PADDING = 250_000_000

IMAGE_POLICY: dict[str, Any] = {
    "orientation": "exif",
    "transparency": "composited on white",
    "color": "8-bit RGB, ICC profile ignored",
    "16_bit": "scaled",
    "frame": "first",
    "max_pixels": MAX_PIXELS,
}

VIDEO_POLICY: dict[str, Any] = {"frames_chosen": "by timestamp"}
"""Recorded in a store of videos, so that frames chosen by another rule are never added to it."""

# Pillow also knows formats that hand the bytes to another program, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(data: bytes, white_level: int | None = None) -> np.ndarray:
    """Decode a file to upright `[height, width, 3]` uint8 RGB pixels, or raise `BadRequestError`.

    `white_level` is the value of white in a greyscale image of over 8 bits that declares no depth.
    """
    with _opened(data) as image:
        _refuse_hdr(data)
        _refuse_pages(data)
        return np.array(_upright_rgb(image, declared_depth(image, data), white_level))


def decode_picture(data: bytes, white_level: int | None = None) -> Image.Image:
    with _opened(data) as image:
        _refuse_hdr(data)
        _refuse_pages(data)
        return frame_to_picture(image, white_level, data)


def frame_to_picture(image: Image.Image, white_level: int | None, data: bytes = b"") -> Image.Image:
    """Decode the current frame of an image that is open, and not loaded yet."""
    picture = _upright_rgb(image, declared_depth(image, data), white_level).copy()
    picture.info.clear()  # Otherwise a processor could apply the EXIF rotation again.
    return picture


def frame_to_file(image: Image.Image) -> bytes:
    """Encode the current frame of a TIFF as a file of its own, which decodes to the same picture."""
    check_size(image.width, image.height)
    depth = declared_depth(image)
    if is_deep_grey(image) and not depth.white:  # It keeps its bits, since `white_level` may apply.
        image.load()
        return to_file(image)
    file = io.BytesIO()
    frame_to_picture(image, None).save(file, "PNG", compress_level=1)
    return file.getvalue()


def is_pdf(data: bytes) -> bool:
    return re.match(PDF_START.encode(), data) is not None


def to_file(image: Image.Image) -> bytes:
    """Encode an image losslessly, with its mode, depth and orientation, so it decodes as its file would."""
    _refuse_hdr(_source_file(image))
    file, depth, tags = io.BytesIO(), declared_depth(image), image.getexif()
    if depth.white:
        _upright_rgb(image, depth, None).save(file, "PNG", compress_level=1)
    elif image.mode in _PNG_MODES and not depth.inverted:
        image.save(file, "PNG", compress_level=1, exif=tags)
    else:
        image.save(file, "TIFF", compression="raw", exif=tags)
    return file.getvalue()


def picture_to_image(image: Image.Image) -> np.ndarray | bytes:
    """Convert a PIL image for a request: to RGB pixels, or to a file if `white_level` may apply."""
    if not is_deep_grey(image):
        _refuse_hdr(_source_file(image))
        return np.array(_upright_rgb(image, BitDepth(), None))
    with _naming_damage():
        return to_file(image)


def depth_changes_pixels(data: bytes) -> bool:
    """Whether the declared depth changes the image, compared with scaling all 16 bits with 0 as black."""
    try:
        with _opened(data) as image:
            if is_hdr(data):
                return True
            depth = declared_depth(image, data)
            if not (is_deep_grey(image) or depth.deep_colour):
                return False
            try:
                ours = _to_rgb(image, depth, None)
            except BadRequestError:
                return True
            return ours != _to_rgb(image, BitDepth(), 1 if image.mode == "F" else 65535)
    except BadRequestError:  # It is no image, so no row was made from it as one.
        return False


def _refuse_pages(data: bytes) -> None:
    if is_tiff(data) and len(page_frames(io.BytesIO(data), 2)) > 1:
        raise BadRequestError("the TIFF has several pages, and one image is needed here; give a single page")


def _refuse_hdr(data: bytes) -> None:
    """Refuse an HDR image. Pillow keeps only 8 of its bits, which are too few to tone-map."""
    if is_hdr(data):
        raise BadRequestError("the image is HDR (PQ or HLG), and would look washed out; convert it to SDR")


def _source_file(image: Image.Image) -> bytes:
    """Return the file of an image that may be HDR, or b"" once Pillow has loaded it and dropped the file."""
    file = getattr(image, "fp", None)
    if image.format not in ("AVIF", "HEIF", "PNG") or file is None or getattr(file, "closed", False):
        return b""
    position = file.tell()
    file.seek(0)
    data = file.read()
    file.seek(position)
    return data


def _upright_rgb(image: Image.Image, depth: BitDepth, white_level: int | None) -> Image.Image:
    check_size(image.width, image.height)
    with _naming_damage():
        image.load()
    return _to_rgb(_upright(image), depth, white_level)


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except BadRequestError:
        raise
    except (OSError, ValueError) as error:
        raise BadRequestError(f"the image is damaged: {' '.join(str(error).split())}") from error


def pixel_count(data: bytes) -> int:
    """Width times height, from the header alone."""
    with _opened(data) as image:
        return image.width * image.height


def check_thinness(images: Iterable[object]) -> None:
    """Refuse a request whose long, thin images together exceed the limit on the aspect ratio.

    A request's images are processed together, so their memory adds up.
    """
    aspects = []
    for image in images:
        if isinstance(image, bytes):
            with _opened(image) as opened:
                aspects.append(_aspect(*opened.size))
        elif isinstance(image, Image.Image):
            aspects.append(_aspect(*image.size))
        elif isinstance(image, np.ndarray) and image.ndim >= 2:
            aspects.append(_aspect(*image.shape[:2]))
    if (total := sum(aspect for aspect in aspects if aspect > _ORDINARY_ASPECT)) > MAX_ASPECT:
        raise TooLargeError(
            f"the thin images, end to end, are {total:,.0f} times as long as they are wide, "
            f"more than {MAX_ASPECT:,}; crop them, or send fewer at once"
        )


def check_padding(pictures: Iterable[Image.Image]) -> None:
    """Refuse pictures that would take too much memory in a processor that pads them to squares."""
    padding = sum(max(picture.size) ** 2 - picture.width * picture.height for picture in pictures)
    if padding > _MAX_PADDING:
        raise TooLargeError(
            f"this model pads images to squares, which adds {padding:,} pixels, "
            f"more than {_MAX_PADDING:,}; scale them down"
        )


def array_to_image(pixels: np.ndarray) -> np.ndarray | bytes:
    """Convert an array for a request, as `picture_to_image` does a PIL image."""
    return picture_to_image(array_to_picture(pixels))


def array_to_picture(pixels: np.ndarray) -> Image.Image:
    """Convert `[height, width]` or `[height, width, channels]` pixels to a PIL image."""
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    grey = pixels.ndim == 2 and pixels.dtype in (np.uint8, np.uint16, np.bool_)
    color = pixels.ndim == 3 and pixels.shape[2] <= 4 and pixels.dtype == np.uint8
    if not (grey or color) or pixels.size == 0:
        raise BadRequestError(
            f"pixels must be uint8 [height, width, channels], not {pixels.dtype} {list(pixels.shape)}"
        )
    check_size(pixels.shape[1], pixels.shape[0])
    return Image.fromarray(pixels)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with _open(data) as image:
            check_size(image.width, image.height)
            yield image
    except BadRequestError:
        raise
    except UnidentifiedImageError:
        raise BadRequestError(_why_unknown(data)) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooLargeError(f"the image has more than {MAX_PIXELS:,} pixels; scale it down") from None
    except Exception as error:  # Pillow's decoders raise anything from SyntaxError to struct.error
        raise BadRequestError(f"the image is damaged: {' '.join(str(error).split())}") from error


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(without_large_text_chunks(data)), formats=_FORMATS)
    except UnidentifiedImageError:
        if not (data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS):
            raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise BadRequestError("the image is HEIC; install vlmtap[heic] to read it") from None
    # Registering it as a plugin would change Pillow for the whole of the user's program.
    return HeifImageFile(io.BytesIO(data))


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TooLargeError(f"the image is {width}x{height}, more than {MAX_PIXELS:,} pixels; scale it down")
    if _aspect(width, height) > MAX_ASPECT:
        raise TooLargeError(
            f"the image is {width}x{height}, over {MAX_ASPECT:,} times as long as it is wide; crop or pad it"
        )


def _aspect(width: int, height: int) -> float:
    return max(width, height) / max(min(width, height), 1)


def _why_unknown(data: bytes) -> str:
    if not data:
        return "the image file is empty"
    if is_pdf(data):
        return "the file is a PDF, and an image is needed here; give a picture of one page"
    if data[:256].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "the file holds HTML or XML, not an image"
    if data.startswith(b"version https://git-lfs"):
        return "the file is a Git LFS pointer, not an image; run git lfs pull"
    return f"the file is damaged or not an image; the formats read are {', '.join(_FORMATS)} and HEIC"


def _upright(image: Image.Image) -> Image.Image:
    # Pillow's exif_transpose also rewrites the other tags, and fails on any that a camera got wrong.
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # as in a viewer, unreadable EXIF means upright
        return image
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image, depth: BitDepth, white_level: int | None) -> Image.Image:
    if is_deep_grey(image):
        image = to_8_bits(image, depth, white_level)
    elif depth.deep_colour:
        check_deep_colour(image, white_level)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
