import importlib.util
import io
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from tests.corpus.corpora import encode
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.io.images import array_to_image, decode_image, depth_changes_pixels, picture_to_image, to_file

UPRIGHT = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
AS_STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def oriented(orientation, format="PNG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(Image.fromarray(AS_STORED[orientation]), format, exif=exif, lossless=True)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", AS_STORED)
def test_every_orientation_comes_out_upright(orientation, format):
    assert np.array_equal(decode_image(oriented(orientation, format)), UPRIGHT)


def test_a_phone_jpeg_is_turned():
    assert decode_image(oriented(6, "JPEG")).shape == UPRIGHT.shape


def test_broken_exif_does_not_cost_the_image():
    assert np.array_equal(decode_image(encode(Image.fromarray(UPRIGHT), exif=b"Exif\0\0rubbish")), UPRIGHT)


@pytest.mark.parametrize(
    ("mode", "color", "format", "options", "expected"),
    [
        ("RGBA", (255, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (0, 0, 0, 128), "PNG", {}, (127, 127, 127)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "PNG", {"transparency": 0}, (255, 255, 255)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {"quality": 100}, (255, 0, 0)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16", 100 * 257, "TIFF", {}, (100, 100, 100)),
        ("I;16B", 100 * 257 + 1, "TIFF", {}, (100, 100, 100)),
        ("F", 0.2, "TIFF", {}, (51, 51, 51)),
        ("RGB", (255, 255, 255), "AVIF", {}, (255, 255, 255)),
    ],
)
def test_modes_become_rgb_on_white(mode, color, format, options, expected):
    pixels = decode_image(encode(Image.new(mode, (8, 8), color), format, **options))
    assert pixels.dtype == np.uint8
    assert np.array_equal(pixels, np.broadcast_to(expected, (8, 8, 3)))


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_its_first_frame(format):
    first, second = (Image.new("RGB", (8, 8), color) for color in ("red", "blue"))
    data = encode(first, format, save_all=True, append_images=[second], lossless=True)
    assert decode_image(data)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("size", [(1, 1), (1000, 1), (500, 3), (26, 28)])
def test_odd_sizes_keep_their_axes(size):
    assert decode_image(encode(Image.new("L", size))).shape == (size[1], size[0], 3)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (oriented(1, "JPEG")[:-200], "truncated"),
        (b"", "empty"),
        (b"\n<!DOCTYPE html><p>Not found", "HTML"),
        (b"version https://git-lfs", "Git LFS"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (encode(Image.new("F", (2, 2), 300.0), "TIFF"), "outside 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_cause(data, cause):
    with pytest.raises(BadRequestError, match=cause):
        decode_image(data)


def test_heic_is_read_or_names_the_extra():
    if importlib.util.find_spec("pillow_heif"):
        import pillow_heif

        file = io.BytesIO()
        pillow_heif.from_pillow(Image.fromarray(UPRIGHT)).save(file)
        assert decode_image(file.getvalue()).shape == UPRIGHT.shape
    else:
        with pytest.raises(BadRequestError, match=r"vlmtap\[heic\]"):
            decode_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64))


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(TooLargeError, match="80,000,000 pixels"):
        decode_image(f"P6 {side} {side} 255\n".encode())


@given(st.sampled_from(["JPEG", "PNG", "WEBP"]), st.integers(0, 600), st.binary(min_size=1, max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_pixels_or_a_bad_request(format, place, noise):
    data = oriented(6, format)
    try:
        pixels = decode_image(data[:place] + noise + data[place + len(noise) :])
    except BadRequestError as error:
        assert "\n" not in str(error)
    else:
        assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)


def test_arrays_follow_the_same_policy():
    assert array_to_image(np.zeros((2, 2, 4), np.uint8)).min() == 255
    assert decode_image(array_to_image(np.full((2, 5), 257 * 99, np.uint16))).tolist() == [[[99] * 3] * 5] * 2
    with pytest.raises(BadRequestError, match="uint8"):
        array_to_image(np.zeros((2, 2, 3), np.float32))


@pytest.mark.parametrize("shape", [(1, 2001), (10_000, 1)])
def test_a_very_thin_image_is_refused(shape):
    pixels = np.zeros(shape, np.uint8)
    for read, image in ((array_to_image, pixels), (decode_image, encode(Image.fromarray(pixels), "PNG"))):
        with pytest.raises(TooLargeError, match="2,000 times as long"):
            read(image)
    assert array_to_image(pixels[:2000, :2000]).size == 6000


def test_a_png_with_a_large_profile_or_note_is_sound():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "x" * (2 << 20), zip=True)
    data = encode(Image.new("RGB", (4, 3), "red"), icc_profile=bytes(2 << 20), pnginfo=notes)
    assert decode_image(data)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("padding", [0, 2 << 20])
def test_a_png_s_notes_may_hold_its_orientation_and_be_of_any_size(padding):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>', zip=True)
    notes.add_text("Raw profile type exif" if padding else "history", "x" * padding, zip=True)
    assert np.array_equal(decode_image(encode(Image.fromarray(AS_STORED[6]), pnginfo=notes)), UPRIGHT)


def test_pillow_s_limits_stay_as_the_program_has_them():
    program = (
        "from PIL import PngImagePlugin as png; limit = png.MAX_TEXT_CHUNK; import vlmtap.io.images; "
        "assert png.MAX_TEXT_CHUNK == limit"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def with_transfer(format, transfer):
    """A grey picture whose file declares this transfer function, by its number in ITU-T H.273."""
    picture, file = Image.new("RGB", (32, 32), "grey"), io.BytesIO()
    if format == "HEIF":
        heif = pytest.importorskip("pillow_heif").from_pillow(picture)
        heif.save(file, transfer_characteristics=transfer, color_primaries=9, matrix_coefficients=9)
    elif format == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([9, transfer, 0, 1]))
        picture.save(file, "PNG", pnginfo=chunks)
    else:
        picture.save(file, "AVIF")
        return file.getvalue().replace(b"nclx\0\x01\0\x0d", b"nclx\0\x09\0" + bytes([transfer]))
    return file.getvalue()


@pytest.mark.parametrize("format", ["AVIF", "HEIF", "PNG"])
def test_an_hdr_still_is_refused(format):
    assert np.abs(decode_image(with_transfer(format, 13)).astype(int) - 128).max() <= 2
    for transfer in (16, 18):
        with pytest.raises(BadRequestError, match=r"HDR.*SDR"):
            decode_image(with_transfer(format, transfer))
        assert depth_changes_pixels(with_transfer(format, transfer))


@pytest.mark.parametrize("format", ["AVIF", "PNG"])
def test_an_open_hdr_still_is_refused_too(format):
    assert picture_to_image(Image.open(io.BytesIO(with_transfer(format, 13)))).shape == (32, 32, 3)
    for convert in (picture_to_image, to_file):
        with pytest.raises(BadRequestError, match="HDR"):
            convert(Image.open(io.BytesIO(with_transfer(format, 16))))


def test_only_the_primary_picture_s_transfer_counts():
    """A photo with a gain map is SDR, and its file also describes the HDR picture that the map would give."""
    file = with_transfer("AVIF", 16)
    properties = b"\0\x01\x04\x01\x02\x83\x04"  # Item 1 has four properties, of which the last is its colour.
    assert file.count(properties) == 1
    assert decode_image(file.replace(properties, properties[:-1] + b"\0")).shape == (32, 32, 3)


def test_reading_heic_registers_nothing_in_pillow():
    decode_image(with_transfer("HEIF", 13))
    assert "HEIF" not in Image.OPEN
