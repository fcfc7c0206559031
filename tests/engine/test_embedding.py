"""The `embedding` point against sentence-transformers and transformers' own retrieval model."""

import json
import subprocess
import sys

import PIL.Image
import pytest
import torch

import vlmtap
from tests.engine.harness import TOLERANCE, ask, running_engine
from tests.tiny import picture
from tests.tiny.embedders import colqwen2, sentence_transformer
from vlmtap.errors import BadRequestError
from vlmtap.types.settings import DEFAULT_PROMPT

pytestmark = pytest.mark.engine

PAGES = [picture(120, 90, seed=1), picture(60, 150, seed=2), picture(90, 90, seed=3)]
QUERY = "A red cat {0}"


def assert_close(got, expected):
    torch.testing.assert_close(got, torch.as_tensor(expected), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("family", "pooling", "ranks"),
    [
        ("qwen3_vl", "lasttoken", 1),
        pytest.param("qwen2_vl", "mean", 2, marks=pytest.mark.full),
        pytest.param("qwen3", "max", 1, marks=pytest.mark.full),
    ],
)
def test_sentence_transformers(family, pooling, ranks, tmp_path):
    checkpoint, theirs = sentence_transformer(family, tmp_path, pooling)
    page = PIL.Image.fromarray(PAGES[0])
    with running_engine(checkpoint, tensor_parallel=ranks) as model:
        assert model.plan.info.default_taps == ("embedding",)

        def embedded(tap, *images, prompt=DEFAULT_PROMPT):
            return model.extract(ask([f"v={tap}"], *images, prompt=prompt))[0].features["v"]

        query, document = theirs.encode_query(QUERY), theirs.encode_document(QUERY)
        assert abs(query - document).max() > 100 * TOLERANCE
        assert_close(embedded("embedding.query", prompt=QUERY), query)
        assert_close(embedded("embedding.document", prompt=QUERY), document)
        assert_close(embedded("embedding", prompt=QUERY), document if family == "qwen3" else query)
        short = theirs.encode_query(QUERY, truncate_dim=8, normalize_embeddings=True)
        assert_close(embedded("embedding.query+cols[..8]+l2", prompt=QUERY), short)
        if family != "qwen3":
            assert_close(embedded("embedding", PAGES[0]), theirs.encode_document(page))
            both = theirs.encode_document({"image": page, "text": QUERY})
            assert_close(embedded("embedding", PAGES[0], prompt=QUERY), both)
        with pytest.raises(BadRequestError, match="lm_head"):
            model.extract(ask(["final+logits"]))


@pytest.mark.full
def test_colqwen2_through_a_job_and_a_search(tmp_path):
    checkpoint, theirs, processor = colqwen2(tmp_path)
    (tmp_path / "pages").mkdir()
    expected = {}
    with torch.no_grad():
        for number, pixels in enumerate(PAGES):
            (page := PIL.Image.fromarray(pixels)).save(tmp_path / "pages" / f"{number}.png")
            # The authors' code gives images Qwen-VL's own positions, which transformers' class leaves out.
            inputs = processor(images=[page])
            kinds = (inputs["input_ids"] == processor.image_token_id).int()
            positions, _ = theirs.vlm.get_rope_index(inputs["input_ids"], kinds, inputs["image_grid_thw"])
            expected[f"{number}.png"] = theirs(**inputs, position_ids=positions).embeddings[0]
        query = theirs(**processor(text=[QUERY])).embeddings[0]

    def run(*arguments):
        command = [sys.executable, "-m", "vlmtap", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    assert (
        "The tap is embedding"
        in run("extract", tmp_path / "pages", tmp_path / "store", "--model", checkpoint).stderr
    )
    records = list(vlmtap.open(tmp_path / "store"))
    assert len(records) == len(PAGES)
    for record in records:
        assert_close(record.features["embedding"], expected[record.id])
    assert json.loads((tmp_path / "store/_vlmtap.json").read_text())["settings"]["embedding"]

    scores = processor.score_retrieval([query], list(expected.values()))[0].tolist()
    heading, *lines = (
        line.split() for line in run("search", tmp_path / "store", "--text", QUERY).stdout.splitlines()
    )
    assert heading == ["rank", "maxsim", "id"]
    ranked = sorted(zip(scores, expected, strict=True), reverse=True)
    assert [(float(score), name) for _, score, name in lines] == [
        (pytest.approx(score, abs=1e-3), name) for score, name in ranked
    ]
