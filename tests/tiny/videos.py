"""Video files in which no two frames look alike."""

import io
from fractions import Fraction

import av

from tests.tiny import picture


def film(pictures, rate=10, container="mp4", codec="libx264", rotation=0, key_every=12, options=None):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, Fraction(rate), options)
        stream.height, stream.width, _ = pictures[0].shape
        stream.gop_size = key_every
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in pictures:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def pan(frames=30, width=96, height=64, seed=0, **options):
    scene = picture(width + 2 * frames, height, seed)
    return film([scene[:, 2 * number : 2 * number + width].copy() for number in range(frames)], **options)
