"""What a model is given for a video, held against transformers' processor. No engine runs."""

import io
import tracemalloc
from functools import cache

import numpy as np
import PIL.Image
import pytest
import torch
from transformers.video_utils import read_video_pyav

from tests.tiny import build, picture
from tests.tiny.videos import film, pan
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.errors import TooLargeError
from vlmtap.io.images import array_to_image
from vlmtap.types.request import Request, Video
from vlmtap.types.settings import EngineSettings
from vlmtap.verify.video import open_video, with_sampling

pytestmark = pytest.mark.filterwarnings("ignore:Passing `min_pixels`")

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "llava_onevision", "internvl_hf"]


@pytest.fixture(scope="module")
def prompt_processor(tmp_path_factory):
    checkpoint = cache(lambda family: str(build(family, tmp_path_factory.mktemp(family), layers=3)))

    def make(family, **settings):
        settings = EngineSettings(model=checkpoint(family), dtype="float32", **settings)
        return PromptProcessor(plan_engine(settings, None, False, gpu=False))

    return make


def prepare(prompt_processor, video):
    return prompt_processor.prepare(Request("row", prompt_processor._processor.video_token, (video,)))


def assert_same_inputs(prompt_processor, video, options):
    processor, prepared = prompt_processor._processor, prepare(prompt_processor, video)
    expected = processor(text=[processor.video_token], return_tensors="pt", **options)
    assert prepared.layout.token_ids == expected["input_ids"][0].tolist()
    pixels = [tile.inputs.get("pixel_values", tile.inputs.get("frame")).flatten() for tile in prepared.images]
    expected_pixels = expected.get("pixel_values_videos", expected.get("pixel_values"))
    assert torch.equal(torch.cat(pixels), expected_pixels.flatten())


@pytest.mark.parametrize("family", FAMILIES)
def test_an_ordinary_file_gives_what_transformers_reads_and_samples(prompt_processor, family):
    ours, file = prompt_processor(family), pan(width=400, height=300)
    frames, metadata = read_video_pyav(io.BytesIO(file), lambda metadata: range(metadata.total_num_frames))
    options = {"videos": [[frames]], "video_metadata": [[metadata]], "do_sample_frames": True, "fps": 2}
    assert_same_inputs(ours, Video(file, fps=2), options)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen2_5_vl", {"max_pixels": 5000, "resample": 2}),
        ("qwen3_vl", {"max_pixels": 4096}),
        ("qwen3_vl", {"min_pixels": 9000, "size": {"shortest_edge": 4096, "longest_edge": 200_000}}),
    ],
)
def test_the_reference_makes_the_same_inputs(prompt_processor, family, arguments):
    ours = prompt_processor(family, processor_args=arguments)
    variable = pan(frames=23, milliseconds=[*range(0, 800, 40), 2000, 3500, 4000], rate=25)
    for video in (
        Video(pan(frames=40, rotation=90, mirrored=True)),
        Video(pan(frames=5, container="avi", options={"x264-params": "bframes=3:b-adapt=0"})),
        Video(pan(), frames=5, start=1, end=2.5),
        Video(variable, fps=2),
        Video(variable, frames=4, start=1),
        Video(tuple(picture(96, 64, seed) for seed in range(3)), fps=4),
    ):
        options = arguments | with_sampling(open_video(video), ours._processor, arguments)
        assert_same_inputs(ours, video, options)


@pytest.mark.parametrize(
    ("family", "tiles"), [("qwen2_vl", [6, 2]), ("llava_onevision", [32, 5]), ("internvl_hf", [8, 5])]
)
def test_the_authors_sampling_is_the_default(prompt_processor, family, tiles):
    ours = prompt_processor(family)
    assert [len(prepare(ours, Video(pan(frames))).images) for frames in (60, 5)] == tiles


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("frames", [4, 5, 7])
def test_max_pixels_bounds_each_frame(prompt_processor, family, frames):
    ours = prompt_processor(family, processor_args={"max_pixels": 5000})
    tile = prepare(ours, Video(pan(), frames=frames)).images[0]
    assert 0 < tile.inputs["image_grid_thw"].prod() * ours._processor.video_processor.patch_size**2 <= 5000


def test_a_video_with_too_many_tokens_is_refused(prompt_processor):
    with pytest.raises(
        TooLargeError, match="30 frames, scaled to 84x56, and at most 20 fit in max_model_len"
    ):
        prepare(prompt_processor("qwen2_5_vl", engine_args={"max_model_len": 60}), Video(pan(), fps=10))


def test_a_service_s_limit_counts_each_frame_and_all_scaled_frames(prompt_processor):
    ours = prompt_processor("qwen2_5_vl")
    assert len(prepare(ours, Video(pan(), frames=4, max_pixels=4 * 84 * 56)).images) == 2
    with pytest.raises(TooLargeError, match="at most 3 fit in max_pixels"):
        prepare(ours, Video(pan(), frames=4, max_pixels=4 * 84 * 56 - 1))
    with pytest.raises(TooLargeError, match="frames are 96x64, more than 6,000 pixels"):
        prepare(ours, Video(pan(), max_pixels=6000))


def test_large_frames_are_not_held_together(prompt_processor):
    ours, frame = prompt_processor("qwen3_vl"), np.zeros((720, 1280, 3), np.uint8)
    video = Video(film([frame] * 24, options={"preset": "ultrafast"}), fps=10)
    tracemalloc.start()
    try:
        assert len(prepare(ours, video).images) == 12
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * frame.nbytes


def test_the_white_level_reaches_images_and_listed_frames(prompt_processor):
    grey = picture(64, 64)[..., 0]
    deep, plain = (
        array_to_image(grey.astype(np.uint16) * 4),
        np.array(PIL.Image.fromarray(grey).convert("RGB")),
    )
    ours = prompt_processor("qwen2_5_vl", white_level=1020)
    for text, wrap in (("<|image_pad|>", lambda one: one), ("<|video_pad|>", lambda one: Video((one, one)))):
        found, expected = (
            ours.prepare(Request("row", text, (wrap(one),))).images[0] for one in (deep, plain)
        )
        assert torch.equal(found.inputs["pixel_values"], expected.inputs["pixel_values"])
