"""Converts images with more than 8 bits per sample to 8 bits, by finding which value is white."""

import re
from dataclasses import dataclass

import numpy as np
from PIL import Image, TiffImagePlugin

from vlmtap.errors import BadRequestError
from vlmtap.io.png import significant_bits

_FULL = 65535
_MOST_OF_14_BITS = 16383
_JPEG2000_SIZE_MARKER = b"\xff\x4f\xff\x51"


@dataclass(frozen=True)
class BitDepth:
    """What a file declares about its samples."""

    white: int | None = None
    """The largest possible value, among the values as Pillow decodes them."""
    significant_bits: int | None = None
    """A PNG's sBIT depth. Its values may or may not have been scaled up to 16 bits."""
    inverted: bool = False
    """Whether zero is white. Pillow corrects that only for images of up to 8 bits."""
    deep_colour: bool = False
    """Whether the image has 16-bit colour, of which Pillow keeps only the upper 8 bits."""


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def declared_depth(image: Image.Image, data: bytes = b"") -> BitDepth:
    """Read the depth from an image that is not loaded yet, and from its file's bytes if given."""
    decoder = str([tile.args for tile in getattr(image, "tile", ())[:1]])
    if not is_deep_grey(image):
        return BitDepth(deep_colour=bool(re.search(r";16[BLN]", decoder)))
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        inverted = image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
        return BitDepth(None if image.mode == "F" else _tiff_white(image.tag_v2), inverted=inverted)
    # Pillow scales these two formats up to 16 bits from the depth in their headers.
    if image.format == "PPM" and image.mode == "I" and re.search(r", (?!65535)\d+\)", decoder):
        return BitDepth(_FULL)
    if image.format == "JPEG2000" and (at := data.find(_JPEG2000_SIZE_MARKER)) >= 0:
        return BitDepth(_FULL if data[at + 42] + 1 < 16 else None)
    bits = significant_bits(data)
    return BitDepth(significant_bits=bits if bits and bits < 16 else None)


def to_8_bits(image: Image.Image, depth: BitDepth, white_level: int | None) -> Image.Image:
    """Scale a greyscale image of more than 8 bits to 8 bits. Pillow's `convert` would clip it."""
    values = np.asarray(image)
    known = _declared_white(values, depth) or white_level
    white = known or (1 if image.mode == "F" else _FULL)
    if not (values.min() >= 0 and values.max() <= white):
        raise BadRequestError(
            f"the image's values are outside 0 to {white}; "
            "give the value of white with --white-level, or save it with 8 bits"
        )
    if not known and image.mode != "F" and 0 < values.max() <= _MOST_OF_14_BITS:
        raise BadRequestError(
            f"the image's values reach only {values.max()} of {_FULL}, and its file declares no depth; "
            "give the value of white with --white-level, such as 4095 for 12 bits or 65535 for 16"
        )
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if depth.inverted:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def check_deep_colour(image: Image.Image, white_level: int | None) -> None:
    """Refuses 16-bit colour that may have fewer bits, most of which Pillow has dropped."""
    brightest = np.asarray(image)[..., :3].max()
    if 0 < brightest <= _MOST_OF_14_BITS >> 8 and white_level != _FULL:
        raise BadRequestError(
            "the image has 16-bit colour and would be nearly black; save it with 8 bits, "
            "or give --white-level 65535 if it really is that dark"
        )


def _declared_white(values: np.ndarray, depth: BitDepth) -> int | None:
    if depth.significant_bits is None:
        return depth.white
    # PNG asks for values that are scaled up to 16 bits, but many instruments leave them as they are.
    levels = 2**depth.significant_bits
    scaled = values.max() >= levels or (values % (2**16 // levels) <= 1).all()
    return _FULL if scaled else levels - 1


def _tiff_white(tags: TiffImagePlugin.ImageFileDirectory_v2) -> int | None:
    in_ome = re.findall(r'SignificantBits="(\d\d?)"', str(tags.get(TiffImagePlugin.IMAGEDESCRIPTION)))
    depths = [*tags.get(TiffImagePlugin.BITSPERSAMPLE, ())[:1], *map(int, in_ome[:1])]
    # MaxSampleValue is either the instrument's largest value, or merely this picture's.
    depths += [bits for bits in range(9, 16) if 2**bits - 1 in tags.get(281, ())]
    return next((2**bits - 1 for bits in depths if 0 < bits < 16), None)
