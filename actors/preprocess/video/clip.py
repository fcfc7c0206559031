"""Reads the frames that the model sees from a video, scaling each down as soon as it is decoded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vlmtap.actors.preprocess.files import to_picture
from vlmtap.actors.preprocess.video.decoding import ASSUMED_FPS, VideoFile
from vlmtap.actors.preprocess.video.timeline import choose_frames
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.types.request import Video
from vlmtap.types.settings import ClipBounds, FrameSettings, validate

if TYPE_CHECKING:
    from transformers.video_utils import VideoMetadata

_MOST_PIXELS = (2 << 30) // 3


@dataclass(frozen=True)
class VideoModelInfo:
    """What reading a video needs to know of the model."""

    sampler: Any
    """The model's video processor."""
    default_framing: FrameSettings
    scale: Callable[[np.ndarray, int], np.ndarray]
    """Resizes one frame as the processor would, given the number of frames in the video."""
    most_frames: Callable[[np.ndarray], int]
    """Given a scaled frame, returns how many like it fit in the model's context."""
    white_level: int | None = None


@dataclass(frozen=True)
class Clip:
    """The sampled frames of a video, ready for the processor."""

    frames: np.ndarray
    """`[frames, height, width, 3]` uint8, scaled for the model."""
    times: list[float]
    """In seconds after the file's first frame."""
    metadata: "VideoMetadata"


def read_clip(video: Video, model: VideoModelInfo) -> Clip:
    """Sample, decode and scale the frames of a video whose files have been fetched."""
    validate(ClipBounds, {"start": video.start, "end": video.end})
    if isinstance(video.source, tuple):
        return _read_list(video, model)
    file = VideoFile(video.source, video.max_pixels)
    choice = choose_frames(file.timeline, video, model.sampler, model.default_framing)
    frames = _scaled(file.frames(choice.frames), choice.frames, model, video.max_pixels)
    return Clip(frames, file.timeline.times[choice.frames].tolist(), choice.metadata)


def listed_clip(frames: np.ndarray, fps: float | None) -> Clip:
    count, rate = len(frames), fps or ASSUMED_FPS
    from transformers.video_utils import VideoMetadata

    metadata = VideoMetadata(count, rate, duration=count / rate, frames_indices=list(range(count)))
    return Clip(frames, metadata.timestamps, metadata)


def _read_list(video: Video, model: VideoModelInfo) -> Clip:
    if video.frames is not None:
        raise BadRequestError("a list of frames is used as it is; drop frames, and give its rate as fps")
    if video.start is not None or video.end is not None:
        raise BadRequestError("a list of frames is used as it is; drop start and end, and list fewer frames")
    pictures = (np.asarray(to_picture(frame, model.white_level)) for frame in video.source)
    numbers = list(range(len(video.source)))
    return listed_clip(_scaled(enumerate(pictures), numbers, model, video.max_pixels), video.fps)


def _scaled(
    decoded: Iterable[tuple[int, np.ndarray]],
    chosen: list[int],
    model: VideoModelInfo,
    max_pixels: int | None,
) -> np.ndarray:
    """The chosen frames in one array. Only one frame is held at its full size."""
    numbers, frames, shape = np.array(chosen), None, None
    for number, pixels in decoded:
        if shape not in (None, pixels.shape):
            raise BadRequestError("all frames of a video must have one size and one orientation")
        shape, frame = pixels.shape, model.scale(pixels, len(chosen))
        if frames is None:
            _check_size(len(chosen), frame, model, max_pixels)
            frames = np.empty((len(chosen), *frame.shape), np.uint8)
        frames[numbers == number] = frame
    if frames is None:
        raise BadRequestError("a video needs at least one frame")
    return frames


def _check_size(count: int, frame: np.ndarray, model: VideoModelInfo, max_pixels: int | None) -> None:
    height, width, _ = frame.shape
    limits = {"max_model_len": model.most_frames(frame), "2 GiB": _MOST_PIXELS // (height * width)}
    if max_pixels is not None:
        limits["max_pixels"] = max_pixels // (height * width)
    if count > limits[limit := min(limits, key=limits.__getitem__)]:
        raise TooLargeError(
            f"the video gives {count:,} frames, scaled to {width}x{height}, and at most {limits[limit]:,} "
            f"fit in {limit}; sample fewer with --fps or --frames"
        )
