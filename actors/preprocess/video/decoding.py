"""Reads a video file with PyAV. Only the frames that are asked for are decoded, where seeking is exact."""

import io
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import av
import numpy as np

from vlmtap.actors.preprocess.video.containers import is_cut_short
from vlmtap.actors.preprocess.video.timeline import Timeline
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.io.images import MAX_PIXELS, check_size
from vlmtap.io.video_frames import Display

ASSUMED_FPS = 24  # as in transformers
# Playlists and the like would have FFmpeg open other files and hosts.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif"}
_CUT_SHORT = "the video is cut short; copy or download it again"


class VideoFile:
    def __init__(self, file: bytes, max_pixels: int | None = None) -> None:
        """Read the packets to learn when each frame is shown. Nothing is decoded yet."""
        self._file, self._max_pixels = file, min(max_pixels or MAX_PIXELS, MAX_PIXELS)
        with self._opened() as (container, stream):
            if is_cut_short(file, container.format.name):
                raise BadRequestError(_CUT_SHORT)
            self._display = Display.of(stream)
            self._check_pixels(self._display.width, self._display.height)
            check_size(self._display.width, self._display.height)
            self._index(container, stream)

    def frames(self, numbers: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the number and the pixels of each given frame, once and in order."""
        chosen = set(numbers)
        with self._opened() as (container, stream):
            # These declare no length, so a cut between two packets shows only as a damaged last frame.
            last = {len(self.timeline.times) - 1} if container.format.name in ("mpeg", "mpegts") else set()
            wanted = sorted(chosen | last)
            if self._keys:
                frames = self._seek_each(container, stream, [self._stamps[number] for number in wanted])
            else:
                frames = _pick(self._decode(container, stream), set(wanted))
            for number, frame in zip(wanted, frames, strict=True):
                if number in chosen:
                    yield number, self._display.pixels(frame)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with av.open(io.BytesIO(self._file), "r", container_options=_CONTAINERS) as container:
                if not container.streams.video:
                    raise BadRequestError("the file has no video stream")
                yield container, container.streams.video[0]
        except av.FFmpegError as error:
            raise BadRequestError(f"the video is damaged, or is no video file: {error.strerror}") from None

    def _index(self, container: Any, stream: Any) -> None:
        stamps, keys, decoded_at, durations = [], [], [], {}
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise BadRequestError("the video is damaged or cut short")
            if packet.size:
                stamps += [packet.pts] * (not packet.is_discard)  # An edit list hides discarded ones.
                keys += [packet.pts] * packet.is_keyframe
                decoded_at += [packet.dts] * (packet.dts is not None)
                durations[packet.pts] = packet.duration
        if not stamps or _lacks_indexed_frames(container, stream, len(self._file)):
            raise BadRequestError(_CUT_SHORT)
        rate = float(stream.average_rate or stream.guessed_rate or ASSUMED_FPS)
        self._stamps: list[int] = []
        self._keys: list[int] = []
        # Timestamps start again where recordings were joined end to end.
        restarts = len(set(stamps)) < len(stamps) or any(b < a for a, b in pairwise(decoded_at))
        if None in stamps or restarts:
            self.timeline = Timeline(np.arange(len(stamps)) / rate, 1 / rate, rate)
            return
        self._stamps, tick = sorted(stamps), stream.time_base
        times = np.array(
            [(stamp - self._stamps[0]) * tick.numerator / tick.denominator for stamp in self._stamps]
        )
        last = durations[self._stamps[-1]] or 0
        if container.format.name.startswith("mov"):  # Its durations are listed in the order of decoding.
            last = (stream.duration or 0) - (self._stamps[-1] - self._stamps[0])
        self.timeline = Timeline(times, float(last * tick) if last > 0 else 1 / rate, rate)
        # AVI and ASF stamp frames in the order of decoding, so seeking to one would give another.
        if not (container.format.name in ("avi", "asf") and stream.codec_context.has_b_frames):
            self._keys = sorted(keys)

    def _seek_each(self, container: Any, stream: Any, wanted: list[int]) -> Iterator[Any]:
        """Yield the frames with these timestamps, seeking only if a key frame lies before the next one."""
        frames: Iterator[Any] = iter(())
        keys, reached = self._keys, None
        for stamp in wanted:
            place = max(bisect_right(keys, stamp) - 1, 0)
            # Some containers seek past the key frame that is asked for, so the one before is the second try.
            starts = [None] * (reached is not None and keys[place] <= reached)
            for start in (*starts, *keys[max(place - 1, 0) : place + 1][::-1], min(stamp, keys[0]) - 2**20):
                if start is not None:
                    container.seek(start, stream=stream)
                    frames = (one for one in self._decode(container, stream) if one.pts is not None)
                frame = next((frame for frame in frames if frame.pts >= stamp), None)
                if frame is not None and frame.pts == stamp:
                    break
            else:
                raise BadRequestError(f"the video is damaged at {float(stamp * stream.time_base):.1f} s")
            reached = stamp
            yield frame

    def _decode(self, container: Any, stream: Any) -> Iterator[Any]:
        for frame in container.decode(stream):
            if frame.is_corrupt:  # A decoder conceals damage, and later frames inherit the errors.
                raise BadRequestError(f"the video is damaged at {frame.time or 0:.1f} s")
            self._check_pixels(frame.width, frame.height)
            yield frame

    def _check_pixels(self, width: int, height: int) -> None:
        if not (width and height):
            raise BadRequestError("the video is damaged: its frames have no size")
        if width * height > self._max_pixels:
            raise TooLargeError(
                f"the video's frames are {width}x{height}, more than {self._max_pixels:,} pixels "
                "(max_pixels); scale it down"
            )


def _lacks_indexed_frames(container: Any, stream: Any, file_size: int) -> bool:
    """Return whether an MP4's index points past the end of the file.

    The index lists all frames, even if the box that holds them declares no size.
    """
    if not (container.format.name.startswith("mov") and len(entries := stream.index_entries)):
        return False
    last = entries[len(entries) - 1]
    return last.pos + last.size > file_size


def _pick(frames: Iterator[Any], wanted: set[int]) -> Iterator[Any]:
    for number in range(max(wanted) + 1):
        if (frame := next(frames, None)) is None:
            raise BadRequestError(f"the video is damaged after frame {number:,}")
        if number in wanted:
            yield frame
