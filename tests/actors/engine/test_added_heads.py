"""`add_head`, on ranks that hold only their heads."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import save_file

from vlmtap.actors.engine.added_heads import with_added_head
from vlmtap.actors.worker.added_heads import load_added_head
from vlmtap.errors import BadRequestError, UsageError
from vlmtap.taps.heads import read_head
from vlmtap.taps.shapes import HeadShape
from vlmtap.types.catalog import Catalog, Point

CATALOG = Catalog("model", None, "float32", {f"layer.{n}": Point(f"layer.{n}", 4, True) for n in (0, 1)}, {})
CPU = torch.device("cpu")


class Ranks:
    def __init__(self, *reserved):
        self.reserved, self.heads = reserved, [{} for _ in reserved]

    async def ask(self, method, name, *args):
        return [getattr(self, method)(rank, name, *args) for rank in range(len(self.heads))]

    def add_head(self, rank, name, path, shape):
        try:
            self.heads[rank][name] = load_added_head(name, path, HeadShape(**shape), CPU, self.reserved[rank])
        except UsageError as error:
            return str(error)

    def drop_head(self, rank, name):
        self.heads[rank].pop(name, None)

    def add(self, catalog, name, path):
        return asyncio.run(with_added_head(catalog, name, path, self.ask))


def write_sae(folder, value=1.0):
    weights = {"W_enc": torch.full((4, 9), value), "b_enc": torch.zeros(9), "b_dec": torch.zeros(4)}
    save_file(weights, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"hook_name": "blocks.0.hook_resid_post"}))
    return folder


def test_every_rank_gets_the_head_and_its_point_is_checked(tmp_path):
    ranks = Ranks(0, 0)
    catalog = ranks.add(CATALOG, "sae", write_sae(tmp_path))
    assert catalog.bind(["layer.0+head[sae]"])[0].column.width == 9 and not CATALOG.op_sizes.heads
    assert [heads["sae"](torch.ones(1, 4)).tolist() for heads in ranks.heads] == [[[4.0] * 9]] * 2
    with pytest.raises(BadRequestError, match="was trained on"):
        catalog.bind(["layer.1+head[sae]"])
    assert ranks.add(catalog, "sae", tmp_path.with_name(f"{tmp_path.name}@any")).bind(["layer.1+head[sae]"])


def test_a_name_keeps_its_weights(tmp_path):
    ranks = Ranks(0)
    catalog = ranks.add(CATALOG, "sae", write_sae(tmp_path))
    assert ranks.add(catalog, "sae", tmp_path) == catalog
    with pytest.raises(UsageError, match="another name"):
        ranks.add(catalog, "sae", write_sae(tmp_path, 2.0))
    assert ranks.heads[0]["sae"].weight.max() == 1


def test_a_head_that_one_rank_has_no_room_for_is_on_none(tmp_path):
    ranks = Ranks(0, 1 << 60)
    with pytest.raises(UsageError, match="0 MiB to spare"):
        ranks.add(CATALOG, "sae", write_sae(tmp_path))
    assert ranks.heads == [{}, {}]


@pytest.mark.parametrize(
    ("name", "file", "cause"), [("my-sae", "", "letters"), ("sae", "gone", "cannot read")]
)
def test_a_wrong_name_or_path_is_refused(tmp_path, name, file, cause):
    with pytest.raises(UsageError, match=cause):
        Ranks(0).add(CATALOG, name, write_sae(tmp_path) / file)


def test_a_file_that_changes_between_two_readers_is_refused(tmp_path):
    shape = read_head("sae", str(write_sae(tmp_path))).shape()
    with pytest.raises(UsageError, match="changed"):
        load_added_head("sae", str(write_sae(tmp_path, 2.0)), shape, CPU, 0)
