"""Images with more than 8 bits a sample, as microscopes and X-ray machines write them."""

import io
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image

from vlmtap.errors import BadRequestError
from vlmtap.io import images
from vlmtap.io.images import decode_image

GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)


def ramp(bits):
    return np.rint(GREY / 255 * (2**bits - 1)).astype(np.uint16)


def saved(values, format="PNG", **options):
    Image.fromarray(values).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png_declaring(values, bits):
    file, chunk = saved(values), b"sBIT" + bytes([bits])
    return file[:33] + struct.pack(">I", 1) + chunk + struct.pack(">I", zlib.crc32(chunk)) + file[33:]


def packed_tiff(values):
    bits = np.unpackbits(values.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]
    strip = np.packbits(bits).tobytes()
    tags = {256: 32, 257: 8, 258: 12, 259: 1, 262: 1, 273: 8, 278: 8, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + struct.pack("<H", 8) + entries + bytes(4)


def encoded(values, codec, layout):
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = values.shape[:2]
    encoder.pix_fmt = layout
    return bytes(encoder.encode(av.VideoFrame.from_ndarray(values, layout))[0])


TIFFS = {
    "12 bits a sample": packed_tiff(ramp(12)),
    "MaxSampleValue": saved(ramp(12), "TIFF", tiffinfo={281: 4095}),
    "OME": saved(ramp(14), "TIFF", description='<OME><Pixels SignificantBits="14"/></OME>'),
    "zero is white": saved(65535 - ramp(16), "TIFF", tiffinfo={262: 0}),
    "zero is white in 12 bits": saved(4095 - ramp(12), "TIFF", tiffinfo={262: 0, 281: 4095}),
    "zero is white in floats": saved(1 - GREY / np.float32(255), "TIFF", tiffinfo={262: 0}),
}
DECLARED = TIFFS | {"sBIT": png_declaring(ramp(12), 12)}
FULL_RANGE = {
    "16 bits": saved(ramp(16)),
    "sBIT, scaled up": png_declaring(ramp(16), 12),
    "PGM": b"P5 32 8 4095\n" + ramp(12).astype(">u2").tobytes(),
}


@pytest.mark.parametrize("kind", DECLARED | FULL_RANGE)
def test_the_declared_depth_gives_black_to_white(kind):
    assert np.array_equal(decode_image((DECLARED | FULL_RANGE)[kind])[..., 0], GREY)


@pytest.mark.parametrize("kind", TIFFS)
def test_an_open_image_keeps_its_depth(kind):
    with Image.open(io.BytesIO(TIFFS[kind])) as image:
        assert np.array_equal(decode_image(images.picture_to_image(image))[..., 0], GREY)


@pytest.mark.parametrize(
    "file",
    [
        png_declaring(np.full((2, 2), 160 << 4, np.uint16), 12),
        b"P5 1 1 4095\n" + (160).to_bytes(2),
        encoded(np.full((8, 8), 160, np.uint16), "jpeg2000", "gray12le"),
    ],
    ids=["PNG", "PGM", "JPEG 2000"],
)
def test_a_dark_picture_with_a_declared_depth_stays_dark(file):
    assert decode_image(file).max() == decode_image(file, 1023).max() == 10


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM", "array"])
def test_without_a_declared_depth_the_white_level_is_needed(bits, format):
    file = images.array_to_image(ramp(bits)) if format == "array" else saved(ramp(bits), format)
    with pytest.raises(BadRequestError, match="--white-level"):
        decode_image(file)
    assert np.array_equal(decode_image(file, 2**bits - 1)[..., 0], GREY)
    with pytest.raises(BadRequestError, match="outside 0 to 255"):
        decode_image(file, 255)


@pytest.mark.parametrize("codec", ["png", "tiff"])
def test_12_bit_colour_in_a_16_bit_file_is_refused(codec):
    layout = "rgb48be" if codec == "png" else "rgb48le"
    dark, sound = (encoded(np.dstack([ramp(bits)] * 3), codec, layout) for bits in (12, 16))
    with pytest.raises(BadRequestError, match="nearly black"):
        decode_image(dark)
    assert (decode_image(dark, 65535).max(), decode_image(sound).max()) == (15, 255)


def test_which_files_a_plain_scaling_from_16_bits_gets_wrong():
    wrong = [*DECLARED.values(), saved(ramp(12))]
    right = [*FULL_RANGE.values(), saved(GREY), b"no image"]
    assert [images.depth_changes_pixels(file) for file in wrong] == [True] * len(wrong)
    assert [images.depth_changes_pixels(file) for file in right] == [False] * len(right)
