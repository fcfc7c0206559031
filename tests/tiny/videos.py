"""Video files in which no two frames look alike."""

import io
from fractions import Fraction

import av

from tests.tiny import picture


def film(
    pictures,
    rate=10,
    container="mp4",
    codec="libx264",
    rotation=0,
    key_every=12,
    options=None,
    *,
    mirrored=False,
    milliseconds=None,
    muxer=None,
    **codec_settings,
):
    """`milliseconds` gives each picture's time, for a variable rate."""
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=muxer) as output:
        stream = output.add_stream(codec, Fraction(rate), options)
        encoder = stream.codec_context
        encoder.height, encoder.width, _ = pictures[0].shape
        encoder.gop_size = key_every
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if milliseconds:
            codec_settings["time_base"] = Fraction(1, 1000)
        for name, value in codec_settings.items():
            setattr(encoder, name, value)
        for number, pixels in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[number], Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def pan(frames=30, width=96, height=64, seed=0, **options):
    scene = picture(width + 2 * frames, height, seed)
    return film([scene[:, 2 * number : 2 * number + width].copy() for number in range(frames)], **options)
