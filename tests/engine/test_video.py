"""Video against transformers: each family on random weights, and pretrained SmolVLM2 on every route."""

import base64
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import transformers as hf

import vlmtap
from tests.engine.harness import ask, running_engine
from tests.engine.serving import serving
from tests.tiny import build, picture
from tests.tiny.videos import film, pan
from vlmtap.types.request import Video

pytestmark = pytest.mark.engine

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TAPS = [
    "vision=vision.1",
    "projector",
    "image_embeds",
    "rows=layer.1:all",
    "final:all",
    "layer.1.attention:image",
]


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen2_5_vl", 1),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("qwen2_vl", 2),
                ("qwen3_vl", 1),
                ("qwen3_5", 1),
                ("llava_onevision", 1),
                ("internvl_hf", 1),
            ]
        ),
    ],
)
def test_each_family(family, ranks, tmp_path):
    checkpoint, file = build(family, tmp_path, layers=3), pan(frames=40)
    frames = tuple(picture(96, 64, seed) for seed in range(5))
    videos = [Video(file, fps=2), Video(file, frames=6), Video(pan(frames=8, seed=1, rotation=90))]
    videos += [Video(frames, fps=rate) for rate in (0.5, 4)]  # One cached prefix must not serve both.
    settings = {"tensor_parallel": ranks, "dtype": "auto", "engine_args": {"max_num_batched_tokens": 64}}
    with running_engine(checkpoint, gpu_paths=True, **settings) as model:
        requests = [ask(TAPS, video, max_new_tokens=3) for video in videos]
        *_, slow, _, _ = model.check(*requests, ask(TAPS, frames[0]))
        for video in videos[-2:]:
            model.check(ask(["final:last"], video, prompt="What is the content of this picture? " * 3))

    seconds = [1, 5, 8] if family.startswith("qwen") else [0, 2, 4, 6, 8]  # Qwen-VL pairs frames.
    assert slow.times["vision"].unique().tolist() == seconds
    in_frames = slow.patches["rows"][:, 1] >= 0
    assert slow.times["rows"][in_frames].unique().tolist() == seconds
    assert slow.times["rows"][~in_frames].isnan().all()
    assert set(slow.patches["rows"][in_frames, 0].tolist()) == {0}


@pytest.mark.full
def test_pretrained_smolvlm2_through_a_job_and_over_http(tmp_path):
    photo = np.asarray(
        PIL.Image.open(Path(__file__).parents[2] / "examples/photos/cat.jpg").resize((440, 240))
    )
    (corpus := tmp_path / "videos").mkdir()
    file = film([photo[:, 4 * number : 4 * number + 320].copy() for number in range(30)])
    (corpus / "cat.mp4").write_bytes(file)
    (corpus / "cut.mp4").write_bytes(file[: len(file) // 2])

    processor = hf.AutoProcessor.from_pretrained(SMOLVLM2)
    frames, metadata = hf.video_utils.load_video(str(corpus / "cat.mp4"), backend="pyav")
    turns = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What is it?"}]}]
    text = processor.apply_chat_template(turns, add_generation_prompt=True)
    inputs = processor(
        text=[text],
        videos=[[frames]],
        video_metadata=[[metadata]],
        do_sample_frames=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        model = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=torch.float32)
        expected = model.model(**inputs).last_hidden_state[0]

    def check(record):
        assert record.prompt_token_ids == inputs["input_ids"][0].tolist()
        errors = (record.features["rows"] - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < 1e-4
        assert record.times["rows"].nan_to_num().unique().tolist() == pytest.approx([0, 1.4, 2.9])

    asked = {"prompt": "What is it?", "taps": ["rows=final:all"]}
    summary = vlmtap.extract(
        corpus, tmp_path / "store", model=SMOLVLM2, dtype="float32", max_failed_share=1, **asked
    )
    assert (summary.stored, summary.failed, summary.example_failure.stage) == (1, 1, "decode")
    check(vlmtap.open(tmp_path / "store")["cat.mp4"])

    with serving(SMOLVLM2, "--dtype", "float32") as address, vlmtap.Client(address) as client:
        check(client.extract(video=corpus / "cat.mp4", **asked))
        url = {"url": "data:video/mp4;base64," + base64.b64encode(file).decode()}
        turns[0]["content"][0] = {"type": "video_url", "video_url": url}
        check(client.extract(messages=turns, taps=asked["taps"]))
