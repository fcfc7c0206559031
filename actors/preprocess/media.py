"""`Media`, which holds a request's preprocessed images or video, and the preprocessing of video."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import blake3
import numpy as np
import torch

from vlmtap.actors.families import Family, ImageInput, VisionFamily
from vlmtap.actors.families.layout import NO_PATCH
from vlmtap.actors.preprocess.video.clip import Clip, VideoModelInfo, listed_clip, read_clip
from vlmtap.errors import BadRequestError, failing_at
from vlmtap.types.request import Video
from vlmtap.types.settings import ModelSettings


@dataclass(frozen=True)
class Media:
    """A request's preprocessed images or video, with the text that stands for them in the prompt."""

    inputs: list[ImageInput] = field(default_factory=list)
    fills: list[str] = field(default_factory=list)
    """The text that replaces each placeholder in the prompt."""
    placeholder: str | None = None
    filled: tuple[str, ...] = ()
    """The placeholder tokens whose positions the embeddings fill."""
    frame_times: list[float] = field(default_factory=list)
    """Empty unless the inputs are the frames of a video."""
    offsets: np.ndarray | None = None
    """A video's `[3, rows]` rotary positions, if they differ from those of a sequence of images."""


def video_media(
    video: Video, family: Family, processor: Any, settings: ModelSettings, dtype: torch.dtype, tokens: int
) -> Media:
    """Decode and preprocess a video.

    Each frame becomes a separate input, so that the engine's budgets and caches work at any length.
    """
    sampler = getattr(processor, "video_processor", None)
    if sampler is None or not (isinstance(family, VisionFamily) and family.takes_video):
        raise BadRequestError(
            "vlmtap reads video for Qwen-VL, Qwen3.5, LLaVA-OneVision, InternVL and SmolVLM2 only; "
            "send this model the frames as images"
        )
    arguments = settings.processor_args
    with failing_at("decode"):
        clip = read_clip(video, _video_model_info(family, processor, settings, tokens))
    batch = _process(clip, processor, arguments)
    frames = family.split_video(processor, batch)
    name = (
        blake3.blake3(f"{clip.frames.shape} {arguments}".encode())
        .update(clip.frames.ravel().data)
        .hexdigest()
    )
    # A processor that groups frames repeats the last one to fill its last group.
    group = -(-len(clip.times) // len(frames))
    times = np.pad(clip.times, (0, group * len(frames) - len(clip.times)), "edge").reshape(-1, group).mean(1)
    return Media(
        [_as_tile(frame, number, name, dtype) for number, frame in enumerate(frames)],
        [batch["text_replacement_offsets"][0][0]["replacement"]],
        processor.video_token,
        (processor.video_token, family.filled_token(processor)),
        times.tolist(),
        family.video_offsets(batch),
    )


def _video_model_info(
    family: VisionFamily, processor: Any, settings: ModelSettings, tokens: int
) -> VideoModelInfo:
    scaler, arguments = processor.video_processor, settings.processor_args
    # These are the options that the processor's own `preprocess` works out before it resizes.
    own = {
        name: arguments.get(name, getattr(scaler, name, None)) for name in scaler.valid_kwargs.__annotations__
    }
    with _processor_errors():
        options = arguments | scaler._standardize_kwargs(**own)

    def scale(pixels: np.ndarray, count: int) -> np.ndarray:
        if not options["do_resize"]:
            return pixels
        frame = torch.from_numpy(pixels.transpose(2, 0, 1).copy())[None, None]
        with _processor_errors():
            return family.resize_frame(scaler, frame, count, options)[0, 0].permute(1, 2, 0).numpy()

    def most_frames(frame: np.ndarray) -> int:
        """Return how many such frames fit in `tokens`.

        It measures a pair of frames, because processing all of an overlong video takes gigabytes.
        """
        pair = _process(listed_clip(np.stack([frame, frame]), None), processor, arguments)
        tiles = family.split_video(processor, pair)
        return tokens // tiles[0].layout.count("image_embeds") * 2 // len(tiles)

    return VideoModelInfo(scaler, family.default_framing, scale, most_frames, settings.white_level)


def _process(clip: Clip, processor: Any, arguments: dict[str, Any]) -> Any:
    """Run the processor on frames that are already sampled and resized."""
    with _processor_errors():
        return processor(
            text=[processor.video_token],
            videos=[[clip.frames]],
            video_metadata=[[clip.metadata]],
            do_sample_frames=False,
            input_data_format="channels_last",
            return_tensors="pt",
            return_text_replacement_offsets=True,
            **arguments | {"do_resize": False},
        )


@contextmanager
def _processor_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, ArithmeticError) as error:
        raise BadRequestError(f"the model's processor cannot take this video: {error}") from error


def _as_tile(frame: ImageInput, number: int, video: str, dtype: torch.dtype) -> ImageInput:
    patches = {space: rows.copy() for space, rows in frame.layout.patches.items()}
    for rows in patches.values():
        rows[rows[:, 0] != NO_PATCH, 0] = number
    inputs = {name: one.to(dtype) if one.is_floating_point() else one for name, one in frame.inputs.items()}
    return replace(
        frame, inputs=inputs, layout=replace(frame.layout, patches=patches), source=f"{video} {number}"
    )
