"""Prepares a video as a transformers user would: decodes all frames, and lets the processor sample them."""

import io
from bisect import bisect_right
from typing import Any

import av
import numpy as np
from transformers.video_utils import VideoMetadata

from vlmtap.io.video_frames import Display
from vlmtap.types.request import Video

# What the models' authors sample, for the processors that would otherwise take every frame.
_DEFAULT_FPS = {"Qwen2VLVideoProcessor": 2}
_DEFAULT_FRAMES = {"LlavaOnevisionVideoProcessor": 32, "InternVLVideoProcessor": 8}


def open_video(video: Video) -> dict[str, Any]:
    """Decode a video, and return its frames, frame rate and frame times for `with_sampling`."""
    if isinstance(video.source, tuple):
        return {"video": video, "frames": video.source, "rate": video.fps or 24, "times": None}
    with av.open(io.BytesIO(video.source), "r") as file:
        stream = file.streams.video[0]
        display, rate = Display.of(stream), float(stream.average_rate or stream.guessed_rate or 24)
        decoded = [(display.pixels(one), one.pts, one.duration) for one in file.decode(stream)]
        frames, stamps, durations = map(list, zip(*decoded, strict=True))
        if file.format.name in ("avi", "asf") and None not in stamps:  # They are in the order of decoding.
            stamps.sort()
        opened = {"video": video, "frames": frames, "rate": rate, "times": None}
        if None in stamps or stamps != sorted(set(stamps)):
            return opened
        times = [float((stamp - stamps[0]) * stream.time_base) for stamp in stamps]
        if all(abs(time * rate - number) <= 0.5 for number, time in enumerate(times)):
            return opened
        is_mp4 = file.format.name.startswith("mov")
        last = (stream.duration or 0) + stamps[0] - stamps[-1] if is_mp4 else durations[-1]
        duration = times[-1] + (float(last * stream.time_base) if last > 0 else 1 / rate)
    # Resample a variable frame rate to equal steps, each holding the frame that is shown at that time.
    rate = max(len(frames) / duration, 30)
    shown = [bisect_right(times, (step + 0.5) / rate) - 1 for step in range(round(duration * rate))]
    return opened | {"frames": [frames[n] for n in shown], "rate": rate, "times": [times[n] for n in shown]}


def with_sampling(opened: dict[str, Any], processor: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Sample the frames, and return the processor arguments to add to `options` for this video."""
    video, rate, times, own = opened["video"], opened["rate"], opened["times"], processor.video_processor
    start, end = (video.start or 0) * rate, np.inf if video.end is None else video.end * rate
    steps = [step for step in range(len(opened["frames"])) if start - 1e-3 <= step <= end + 1e-3]
    metadata = VideoMetadata(len(steps), rate, duration=len(steps) / rate)
    listed = isinstance(video.source, tuple)
    metadata.frames_indices = list(range(len(steps))) if listed else _sample(video, own, metadata)
    chosen = [steps[index] for index in metadata.frames_indices]
    if times is not None:
        milliseconds = [max(round(1000 * (times[step] - steps[0] / rate)), 0) for step in chosen]
        total = round(1000 * len(steps) / rate)
        metadata.update({"fps": 1000, "total_num_frames": total, "frames_indices": milliseconds})
    return {
        "videos": [[np.stack([opened["frames"][step] for step in chosen])]],
        "video_metadata": [[metadata]],
        "do_sample_frames": False,
        **_pixel_budget(own, options, len(chosen)),
    }


def _sample(video: Video, own: Any, metadata: VideoMetadata) -> list[int]:
    total, kind = metadata.total_num_frames, type(own).__name__
    if video.fps or video.frames:
        asked = {"fps": video.fps, "num_frames": video.frames}
    elif total == 1:
        return [0]
    elif own.fps or own.num_frames:
        asked = {} if own.num_frames else {"fps": own.fps}
    elif kind in _DEFAULT_FRAMES:
        asked = {"num_frames": min(_DEFAULT_FRAMES[kind], total)}
    else:
        asked = {"fps": _DEFAULT_FPS.get(kind)}
    return [int(index) for index in own.sample_frames(metadata=metadata, **asked) if index < total]


def _pixel_budget(own: Any, options: dict[str, Any], count: int) -> dict[str, Any]:
    """Convert `min_pixels` and `max_pixels` for Qwen3-VL, whose processor takes one size for all frames."""
    if type(own).__name__ != "Qwen3VLVideoProcessor" or not options.keys() & {"min_pixels", "max_pixels"}:
        return {}
    size = dict(options.get("size") or own.size)
    paired = round(count / own.temporal_patch_size) * own.temporal_patch_size
    most = min(size["longest_edge"], options.get("max_pixels", np.inf) * min(count, paired))
    least = options["min_pixels"] * count if "min_pixels" in options else size["shortest_edge"]
    return {"size": {"shortest_edge": min(least, most), "longest_edge": most}}
