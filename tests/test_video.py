"""Which frames are read from a file, and what becomes of a bad one."""

import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import transformers as hf

from tests.tiny import build, picture
from tests.tiny.videos import film, pan
from vlmtap.actors.model.plan import plan_engine
from vlmtap.actors.prepare import video as reading
from vlmtap.actors.prepare.prompter import Prompter
from vlmtap.actors.prepare.video import read_clip
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.request import Request, Video
from vlmtap.settings import EngineSettings

TWO_A_SECOND = hf.Qwen3VLVideoProcessor()
EVERY_FRAME = hf.Qwen2VLVideoProcessor()


def no_limit(width, height):
    return 1000


def decoded_whole(file):
    with av.open(io.BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "libx265"),
        ("matroska", "libx264"),
        ("webm", "libvpx"),
        ("avi", "mpeg4"),
        ("mpegts", "libx264"),
    ],
)
def test_sampled_frames_are_those_of_decoding_it_whole(container, codec):
    file = pan(frames=60, container=container, codec=codec)
    clip = read_clip(Video(file, frames=7), TWO_A_SECOND, no_limit)
    chosen = [0, 10, 20, 30, 39, 49, 59]
    assert (clip.metadata.frames_indices, clip.times) == (chosen, pytest.approx([n / 10 for n in chosen]))
    assert np.array_equal(clip.frames, decoded_whole(file)[chosen])


@pytest.mark.parametrize(
    ("container", "options"), [("mp4", "open-gop=1:bframes=3"), ("avi", "bframes=3"), ("mpeg", "bframes=3")]
)
def test_files_whose_frames_are_stored_out_of_order(container, options):
    file = pan(frames=100, container=container, options={"x264-params": f"{options}:b-adapt=0"})
    clip = read_clip(Video(file, frames=8), TWO_A_SECOND, no_limit)
    assert np.array_equal(clip.frames, decoded_whole(file)[clip.metadata.frames_indices])


def test_a_video_with_too_many_tokens_is_refused_before_it_is_processed(tmp_path, monkeypatch):
    settings = EngineSettings(
        model=str(build("qwen2_5_vl", tmp_path, layers=1)), engine_args={"max_model_len": 60}
    )
    monkeypatch.delattr(reading, "_decode")
    with pytest.raises(TooLargeError, match="30 frames of 96x64, and at most 20 fit"):
        Prompter(plan_engine(settings, None, False, gpu=False)).prepare(
            Request("row", "<|video_pad|>", (Video(pan()),))
        )


def test_the_processor_chooses_unless_it_is_told():
    file = pan(frames=40)
    counts = [
        len(read_clip(Video(file, **asked), sampler, no_limit).frames)
        for sampler, asked in [
            (TWO_A_SECOND, {}),
            (TWO_A_SECOND, {"fps": 3}),
            (EVERY_FRAME, {}),
            (EVERY_FRAME, {"fps": 1}),
        ]
    ]
    assert counts == [8, 12, 40, 4]


def test_a_long_file_is_not_decoded_whole(monkeypatch):
    decoded, decode = [], reading._decode

    class Counting:
        def __init__(self, container):
            self.seek, self._container = container.seek, container

        def decode(self, stream):
            return (decoded.append(frame.pts) or frame for frame in self._container.decode(stream))

    monkeypatch.setattr(reading, "_decode", lambda container, *rest: decode(Counting(container), *rest))
    read_clip(Video(pan(frames=600, width=32, height=32), frames=4), TWO_A_SECOND, no_limit)
    assert 4 <= len(decoded) <= 4 * 12


@pytest.mark.parametrize(
    ("rotation", "corner"), [(0, (0, 0)), (90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))]
)
def test_a_phone_s_rotation(rotation, corner):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:16, :16] = 255
    (frame,) = read_clip(Video(film([pixels], rotation=rotation)), EVERY_FRAME, no_limit).frames
    assert frame.shape == ((64, 32, 3) if rotation % 180 else (32, 64, 3))
    assert frame[corner].min() > 200


def scrambled(file):
    middle = len(file) // 2
    return file[:middle] + bytes(range(256)) * 2 + file[middle + 512 :]


@pytest.mark.parametrize(
    "file",
    [b"", b"not a video", pan()[:2000], scrambled(pan()), b"ffconcat version 1.0\nfile a.mp4\n"],
    ids=["empty", "text", "cut short", "scrambled", "playlist"],
)
def test_a_damaged_file_is_refused(file):
    with pytest.raises(BadRequestError, match=r"damaged|cut short"):
        read_clip(Video(file), EVERY_FRAME, no_limit)


def test_a_list_of_frames_is_used_as_given():
    frames = tuple(picture(20, 10, seed) for seed in range(3))
    clip = read_clip(Video(frames, fps=4), TWO_A_SECOND, no_limit)
    assert (clip.times, np.array_equal(clip.frames, frames)) == ([0, 0.25, 0.5], True)
    with pytest.raises(BadRequestError, match="one size"):
        read_clip(Video((*frames, picture(9, 9))), TWO_A_SECOND, no_limit)


def test_a_process_can_fork_after_a_thread_has_decoded():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(read_clip, Video(pan(frames=2, width=320, height=240)), EVERY_FRAME, no_limit).result()
        (child := multiprocessing.get_context("fork").Process(target=int)).start()
        child.join(20)
    child.kill()
    assert child.exitcode == 0
