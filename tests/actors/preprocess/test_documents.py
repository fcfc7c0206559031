"""Pages of documents in the preparers, and in the requests of `vlmtap.load`."""

import asyncio
import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.actors.preprocess.test_preparers import asking, planned
from tests.deployments.fakes import INFO
from tests.documents import page_shown, pdf, tiff
from tests.jobs.mock_engine import png
from vlmtap.actors.preprocess import documents, images
from vlmtap.actors.preprocess.files import fetch_media, to_picture
from vlmtap.actors.preprocess.packed_prompt import prepare_and_pack
from vlmtap.actors.preprocess.pool import PreparerPool
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.errors import BadRequestError
from vlmtap.io.documents import render_page
from vlmtap.local.requests import build_request
from vlmtap.types.request import ImageFile, Page

LETTER = pdf(2, (612, 792), draw="1 0 0 rg 100 100 200 300 re f")


@pytest.mark.parametrize(
    ("name", "arguments", "side"),
    [
        ("llava", {}, 336),
        ("qwen3_vl", {"size": {"shortest_edge": 1024, "longest_edge": 96 * 128}}, 111),
        ("qwen3_vl", {"size": {"shortest_edge": 1024, "longest_edge": 384 * 512}}, 444),
    ],
)
def test_a_page_is_rendered_at_the_size_that_the_model_takes(tmp_path, monkeypatch, name, arguments, side):
    plan, drawn = planned(name, tmp_path), []
    plan = replace(plan, settings=plan.settings.model_copy(update={"processor_args": arguments}))
    processor = PromptProcessor(plan)
    monkeypatch.setattr(images, "to_picture", lambda *given: drawn.append(to_picture(*given)) or drawn[-1])
    for dpi in (None, 30):
        (ours,) = processor.prepare(asking(Page(LETTER, 2, dpi))).images
        assert drawn[-1].width == (255 if dpi else pytest.approx(side, rel=0.15))
        (theirs,) = processor.prepare(asking(np.array(render_page(LETTER, 2, dpi, drawn[-1].width)))).images
        assert torch.equal(ours.inputs["pixel_values"], theirs.inputs["pixel_values"])


@pytest.mark.cluster
def test_preparers_share_one_fetch_of_a_document(tmp_path, monkeypatch):
    plan, fetch, fetched = planned("llava", tmp_path / "model"), documents.fetch, []
    (path := tmp_path / "a.pdf").write_bytes(data := pdf(12))
    file = ImageFile({"location": os.fsencode(path), "version": "1"})
    requests = [replace(asking(Page(file, n)), digest="row") for n in range(1, 13)]

    def fetch_and_delete(blob):
        fetched.append(fetch(blob))
        path.unlink()
        return fetched[-1]

    async def prepare_all():
        with closing(PreparerPool(plan)) as pool:
            first = await asyncio.gather(*(pool.prepare(request, None) for request in requests[:3]))
            return [*first, *[await pool.prepare(request, None) for request in requests[3:]]]

    monkeypatch.setattr(documents, "fetch", fetch_and_delete)
    packed, processor = asyncio.run(prepare_all()), PromptProcessor(plan, for_engine=True)
    assert fetched == [data]
    for number, one in enumerate(packed, 1):
        request = replace(asking(Page(data, number)), digest="row")
        assert one.hashes == prepare_and_pack(processor, request, None).hashes
    assert len({one.hashes.pixels for one in packed}) == 12


def test_every_way_to_name_a_page_in_python(tmp_path):
    def pictures(**fields):
        return [to_picture(fetch_media(image)) for image in build_request(fields, INFO).images]

    (path := tmp_path / "a.pdf").write_bytes(pdf(3))
    named = [f"{path}#page=3", tmp_path / "a.pdf#page=1", path, pdf(2), tiff(2)]
    assert list(map(page_shown, pictures(images=named, page=2, dpi=9))) == [3, 1, 2, 2, 2]
    assert [one.size for one in pictures(images=[pdf(1), png(1), tiff(1)], dpi=9)] == [
        (9, 12),
        (4, 4),
        (8, 6),
    ]
    for fields, cause in (
        ({"image": path}, "has 3 pages"),
        ({"image": tiff(2)}, "has 2 pages"),
        ({"image": png(1), "page": 2}, "no page 2"),
        ({"prompt": "Why?", "page": 2}, "the request has no file"),
        ({"video": [f"{path}#page=1"]}, "frames cannot be pages"),
    ):
        with pytest.raises(BadRequestError, match=cause):
            pictures(**fields)
