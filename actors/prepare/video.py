"""From a video to the frames that the model's own processor would sample. Only those are decoded."""

import io
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from transformers.video_utils import VideoMetadata

from vlmtap.actors.prepare.files import to_picture
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.request import Video

FrameLimit = Callable[[int, int], int]
"""How many frames of a width and a height the model has room for."""

MOST_FRAME_BYTES = 2 << 30
_LIST_FPS = 24  # as transformers assumes
# Playlists and the like would have FFmpeg open other files and hosts.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif"}


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray
    """`[frames, height, width, 3]` uint8."""
    times: list[float]
    metadata: VideoMetadata


def read_clip(video: Video, sampler: Any, most_frames: FrameLimit) -> Clip:
    """`video` is fetched, and `sampler` is the model's video processor."""
    if isinstance(video.source, tuple):
        if video.frames is not None:
            raise BadRequestError("a list of frames is used as it is; drop frames, and give its rate as fps")
        for first in video.source[:1]:
            _check_size(len(video.source), *to_picture(first).size, most_frames)
        return listed_clip(_stacked([np.asarray(to_picture(frame)) for frame in video.source]), video.fps)
    with _opened(video.source) as (container, stream):
        stamps, keys = _index(container, stream)
        rate, count = float(stream.average_rate or stream.guessed_rate or _LIST_FPS), len(stamps)
        metadata = VideoMetadata(count, rate, stream.width, stream.height, count / rate)
        chosen = metadata.frames_indices = _sample(sampler, metadata, video)
        _check_size(len(chosen), stream.width, stream.height, most_frames)
        if keys:
            frames = dict(_decode(container, stream, sorted({stamps[index] for index in chosen}), keys))
            times = [float((stamps[index] - stamps[0]) * stream.time_base) for index in chosen]
            return Clip(_stacked([frames[stamps[index]] for index in chosen]), times, metadata)
    with _opened(video.source) as (container, stream):
        frames = dict(_decode_in_order(container.decode(stream), set(chosen)))
    return Clip(_stacked([frames[index] for index in chosen]), metadata.timestamps, metadata)


def listed_clip(frames: np.ndarray, fps: float | None) -> Clip:
    count, rate = len(frames), fps or _LIST_FPS
    metadata = VideoMetadata(count, rate, duration=count / rate, frames_indices=list(range(count)))
    return Clip(frames, metadata.timestamps, metadata)


@contextmanager
def _opened(file: bytes) -> Iterator[Any]:
    try:
        with av.open(io.BytesIO(file), "r", container_options=_CONTAINERS) as container:
            if not container.streams.video:
                raise BadRequestError("the file has no video stream")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise BadRequestError(f"the video is damaged, or is no video file: {error.strerror}") from None


def _index(container: Any, stream: Any) -> tuple[list[int], list[int]]:
    """When each frame is shown, and each key frame, from the packets alone. No keys if seeking would err."""
    stamps, keys, packets = [], [], 0
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise BadRequestError("the video is damaged or cut short")
        if packet.size:
            packets += 1
            stamps += [packet.pts] * (not packet.is_discard)
            keys += [packet.pts] * packet.is_keyframe
    if not stamps or (packets < stream.frames and container.format.name.startswith("mov")):
        raise BadRequestError(f"the video is cut short: it has {packets:,} of {stream.frames:,} frames")
    # AVI stamps frames in the order of decoding.
    if None in stamps or (container.format.name == "avi" and stream.codec_context.has_b_frames):
        return stamps, []
    return sorted(stamps), sorted(keys)


def _sample(sampler: Any, metadata: VideoMetadata, video: Video) -> list[int]:
    asked = {name: value for name, value in (("fps", video.fps), ("num_frames", video.frames)) if value}
    if not (asked or sampler.do_sample_frames or sampler.fps or sampler.num_frames):
        return list(range(metadata.total_num_frames))
    try:
        chosen = [int(index) for index in sampler.sample_frames(metadata=metadata, **asked)]
    except (ValueError, TypeError, RuntimeError, ArithmeticError) as error:
        raise BadRequestError(f"the model's processor cannot sample this video: {error}") from None
    if not chosen or max(chosen) >= metadata.total_num_frames:
        raise BadRequestError("the model's processor cannot sample this video; change fps or frames")
    return chosen


def _check_size(count: int, width: int, height: int, most_frames: FrameLimit) -> None:
    most = MOST_FRAME_BYTES // max(3 * width * height, 1)
    if count > (most := most and min(most, most_frames(width, height))):
        raise TooLargeError(
            f"the video gives {count:,} frames of {width}x{height}, and at most {most:,} fit; "
            "sample fewer with --fps or --frames"
        )


def _decode(
    container: Any, stream: Any, wanted: list[int], keys: list[int]
) -> Iterator[tuple[int, np.ndarray]]:
    """Goes on from one wanted frame to the next, unless a key frame lies between them."""
    frames: Iterator[Any] = iter(())
    reached = None
    for stamp in wanted:
        place = max(bisect_right(keys, stamp) - 1, 0)
        # Some containers seek past the key frame that is asked for, so the one before it is the second try.
        starts = [None] * (reached is not None and keys[place] <= reached)
        for start in (*starts, *keys[max(place - 1, 0) : place + 1][::-1], min(stamp, keys[0]) - 2**20):
            if start is not None:
                container.seek(start, stream=stream)
                frames = (_sound(one) for one in container.decode(stream) if one.pts is not None)
            frame = next((frame for frame in frames if frame.pts >= stamp), None)
            if frame is not None and frame.pts == stamp:
                break
        else:
            raise BadRequestError(f"the video is damaged at {float(stamp * stream.time_base):.1f} s")
        reached = stamp
        yield stamp, _pixels(frame)


def _decode_in_order(frames: Iterator[Any], wanted: set[int]) -> Iterator[tuple[int, np.ndarray]]:
    for index in range(max(wanted) + 1):
        if (frame := next(map(_sound, frames), None)) is None:
            raise BadRequestError(f"the video is damaged after frame {index:,}")
        if index in wanted:
            yield index, _pixels(frame)


def _sound(frame: Any) -> Any:
    """A decoder paints over damage, and later frames inherit that."""
    if frame.is_corrupt:
        raise BadRequestError(f"the video is damaged at {frame.time or 0:.1f} s")
    return frame


def _pixels(frame: Any) -> np.ndarray:
    # PyAV would keep a pool of threads, on which a later fork of this process hangs.
    return np.rot90(frame.to_ndarray(format="rgb24", threads=1), round(frame.rotation / 90))


def _stacked(frames: Sequence[np.ndarray]) -> np.ndarray:
    if len({frame.shape for frame in frames}) != 1:
        raise BadRequestError("a video needs at least one frame, and all its frames must have one size")
    return np.stack(frames)
