"""Chooses a video's frames by when they are shown, with the sampler of the model's own processor."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vlmtap.errors import BadRequestError
from vlmtap.types.request import Video
from vlmtap.types.settings import FrameSettings

if TYPE_CHECKING:
    from transformers.video_utils import VideoMetadata

_LEAST_RESAMPLED_RATE = 30
_MOST_STEPS = 10_000_000
_ROUNDING = 1e-3  # of a step, so that 0.3 s at 10 frames a second is frame 3


@dataclass(frozen=True)
class Timeline:
    """The timing of a video file's frames."""

    times: np.ndarray
    """When each frame is first shown, in seconds after the first frame."""
    last_duration: float
    rate: float
    """The frame rate that the file declares."""

    @property
    def is_constant(self) -> bool:
        return bool(np.abs(self.times * self.rate - np.arange(len(self.times))).max() <= 0.5)


@dataclass(frozen=True)
class FrameChoice:
    frames: list[int]
    """The chosen frames' numbers in the file. A frame that is shown for long may appear several times."""
    metadata: "VideoMetadata"
    """The metadata for the processor, with times relative to the clip's start."""


def choose_frames(timeline: Timeline, video: Video, sampler: Any, default: FrameSettings) -> FrameChoice:
    """Choose the frames of a video with the processor's sampler.

    A sampler assumes a constant frame rate. For a variable rate, it chooses among equal time steps, and each
    step is mapped to the frame that is shown at that time.
    """
    rate, steps, constant = timeline.rate, len(timeline.times), timeline.is_constant
    if not constant:
        duration = timeline.times[-1] + timeline.last_duration
        rate = max(steps / duration, _LEAST_RESAMPLED_RATE)
        if (steps := round(duration * rate)) > _MOST_STEPS:
            raise BadRequestError(f"the video is damaged: its timestamps span {duration / 3600:,.0f} hours")
    first, count = _clip_steps(video, rate, steps)
    from transformers.video_utils import VideoMetadata

    metadata = VideoMetadata(count, rate, duration=count / rate)
    chosen = metadata.frames_indices = _sample(sampler, metadata, video, default)
    if constant:
        return FrameChoice([first + step for step in chosen], metadata)
    frames = np.searchsorted(timeline.times, (first + np.array(chosen) + 0.5) / rate, "right") - 1
    # A processor divides frame numbers by the rate, so milliseconds give it each frame's own time.
    shown = np.rint(1000 * (timeline.times[frames] - first / rate)).clip(0).astype(int).tolist()
    told = VideoMetadata(round(1000 * count / rate), 1000, duration=count / rate, frames_indices=shown)
    return FrameChoice(frames.tolist(), told)


def _clip_steps(video: Video, rate: float, steps: int) -> tuple[int, int]:
    """The first step of the clip, and how many it has."""
    duration = steps / rate
    start, end = video.start or 0, duration if video.end is None else video.end
    first = math.ceil(min(start, duration) * rate - _ROUNDING)
    last = min(math.floor(min(end, duration) * rate + _ROUNDING), steps - 1)
    if last < first:
        raise BadRequestError(
            f"the video, which is {duration:g} s long, has no frame from {start:g} s to {end:g} s; "
            "give start and end in seconds"
        )
    return first, last - first + 1


def _sample(sampler: Any, metadata: "VideoMetadata", video: Video, default: FrameSettings) -> list[int]:
    total, fps, frames = metadata.total_num_frames, video.fps, video.frames
    if total == 1 and not (fps or frames):
        return [0]
    if not (fps or frames or sampler.fps or sampler.num_frames):
        fps, frames = default.fps, default.frames and min(default.frames, total)
    elif not (fps or frames):
        fps = None if sampler.num_frames else sampler.fps  # InternVL's sampler does not look up its own.
    try:
        chosen = sampler.sample_frames(metadata=metadata, fps=fps, num_frames=frames)
    except (ValueError, TypeError, RuntimeError, ArithmeticError) as error:
        raise BadRequestError(
            f"the model's processor cannot sample this video; change fps or frames ({error})"
        ) from None
    # A sampler that adds up floats can step just past the end.
    if not (chosen := [int(step) for step in chosen if step < total]):
        raise BadRequestError("the model's processor cannot sample this video; change fps or frames")
    return chosen
