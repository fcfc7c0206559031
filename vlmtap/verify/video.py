"""A video as transformers takes it: decoded whole by its own reader, and sampled by the processor."""

import io
from typing import Any

import av
import numpy as np
from transformers.video_utils import VideoMetadata, read_video_pyav

from vlmtap.request import Video


def open_video(video: Video) -> dict[str, Any]:
    if isinstance(video.source, tuple):
        count, rate = len(video.source), video.fps or 24
        given = VideoMetadata(count, rate, duration=count / rate, frames_indices=list(range(count)))
        return {"videos": [[np.stack(video.source)]], "video_metadata": [[given]], "do_sample_frames": False}
    frames, metadata = read_video_pyav(
        io.BytesIO(video.source), lambda metadata: range(metadata.total_num_frames)
    )
    with av.open(io.BytesIO(video.source), "r") as file:  # transformers' reader ignores it.
        turns = round(next(file.decode(video=0)).rotation / 90)
    asked = {name: value for name, value in (("fps", video.fps), ("num_frames", video.frames)) if value}
    return {"videos": [[np.rot90(frames, turns, (1, 2)).copy()]], "video_metadata": [[metadata]], **asked}


def with_sampling(arguments: dict[str, Any], processor: Any) -> dict[str, Any]:
    """As `apply_chat_template` has it, a rate or a count switches sampling on."""
    own = processor.video_processor
    samples = bool(
        own.do_sample_frames or own.fps or own.num_frames or arguments.keys() & {"fps", "num_frames"}
    )
    unasked = {"fps": None} if "num_frames" in arguments else {}
    return {"do_sample_frames": samples, **unasked, **arguments}
