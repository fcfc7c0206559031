"""Converts a decoded video frame to the RGB pixels that a player would show."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from av.sidedata.sidedata import SideDataContainer

from vlmtap.errors import BadRequestError
from vlmtap.io.hdr import HLG, PQ

# Colour primaries, as ITU-T H.273 numbers them.
_BT709, _UNSPECIFIED, _BT2020 = 1, 2, 9

_WHITE_NITS = 203  # HDR's reference white in ITU-R BT.2408
_HLG_PEAK_NITS = 1000
_KNEE = 0.75
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


@dataclass(frozen=True)
class Display:
    """The size at which all frames of a video are shown, before any rotation."""

    width: int
    height: int

    @classmethod
    def of(cls, stream: Any) -> Self:
        """Read a stream's size. Call this before decoding, which changes it to that of the latest frame."""
        if (codec := stream.codec_context) is None:
            raise BadRequestError("FFmpeg has no decoder for the video's codec; convert it to H.264")
        _check_dolby_vision(codec.coded_side_data.get("dovi_conf"))
        return cls(round(codec.width * (stream.sample_aspect_ratio or 1)), codec.height)

    def pixels(self, frame: Any) -> np.ndarray:
        """Return a frame's upright `[height, width, 3]` uint8 RGB pixels."""
        # With more threads PyAV would keep a pool of them, on which a later fork of this process hangs.
        options: dict[str, Any] = {"threads": 1}
        if (frame.width, frame.height) != (self.width, self.height):
            options |= {"width": self.width, "height": self.height, "interpolation": "BICUBIC"}
        if frame.color_trc in (PQ, HLG):
            codes = frame.to_ndarray(format="rgb48le", **options)
            return _upright(_tone_mapped(codes, frame.color_trc, frame.color_primaries), frame)
        return _upright(frame.to_ndarray(format="rgb24", **options), frame)


def _check_dolby_vision(configuration: bytes | None) -> None:
    """Refuse the Dolby Vision profiles whose colour space FFmpeg mistakes for YUV.

    The other profiles only add data to an ordinary video.
    """
    if configuration is None:
        return
    profile, compatible_with = configuration[2], configuration[7]
    if profile == 5 or (profile >= 10 and not compatible_with):
        raise BadRequestError(
            f"the video is Dolby Vision profile {profile}, whose colours cannot be decoded; "
            "convert it to HDR10 or SDR"
        )


def _upright(pixels: np.ndarray, frame: Any) -> np.ndarray:
    """Applies the display matrix, which may mirror a frame as well as turn it."""
    # `frame.side_data` makes a reference cycle, which would keep each frame until a garbage collection.
    side_data = SideDataContainer(frame)  # type: ignore[call-arg]
    if (matrix := side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    smaller, larger = sorted([abs(x_to_x), abs(x_to_y)])
    if smaller > larger / 100:
        raise BadRequestError(
            "the video is shown at an angle that is no multiple of 90 degrees; re-encode it"
        )
    across, down = x_to_x, y_to_y
    if abs(x_to_y) > abs(x_to_x):
        pixels, across, down = pixels.swapaxes(0, 1), y_to_x, x_to_y
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


def _tone_mapped(codes: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """From 16-bit HDR to 8-bit sRGB. Light up to the knee is kept, and highlights are compressed."""
    if primaries not in (_BT709, _UNSPECIFIED, _BT2020):
        raise BadRequestError(
            "the video is HDR with primaries other than BT.2020 or BT.709; convert it to SDR"
        )
    light = _light_of_codes(transfer)[codes]
    if transfer == HLG:  # HLG records the scene's light, to which a display applies a gamma of 1.2.
        light *= (light @ _BT2020_LUMINANCE)[..., None] ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS)
    if primaries != _BT709:
        light = (light @ _BT2020_TO_BT709.T).clip(0)
    # All three channels are scaled alike, which keeps the hue.
    peak = light.max(-1, keepdims=True).clip(_KNEE)
    light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(255 * srgb).astype(np.uint8)


@cache
def _light_of_codes(transfer: int) -> np.ndarray:
    """Return a table from 16-bit codes to linear light, by the curves of ITU-R BT.2100.

    For PQ, 1 is reference white. For HLG, it is the scene's peak.
    """
    signal = np.linspace(0, 1, 2**16)
    if transfer == HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, upper).astype(np.float32)
    root = signal ** (1 / 78.84375)
    nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    return (nits / _WHITE_NITS).astype(np.float32)
