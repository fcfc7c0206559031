"""Small records whose values follow from their id."""

import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from vlmtap.store import Manifest, ShardWriter, open_location
from vlmtap.types.record import Column, Record

WIDTH = 4
COLUMNS = (
    Column("pooled", "final:image:mean", WIDTH, "float32", one_row=True, per_token=True),
    Column("tokens", "layer.1:all", WIDTH, "bfloat16", one_row=False, per_token=True),
)
META = pa.struct({"label": pa.int64(), "captions": pa.list_(pa.string())})
MANIFEST = Manifest({"model": "tiny", "sampling": {"stop": ("a",)}}, COLUMNS, META, {"vlmtap": "1"})


def make_record(row_id, rows=3, text="a cat"):
    seed = zlib.crc32(row_id.encode())
    values = torch.randn(rows + 1, WIDTH, generator=torch.Generator().manual_seed(seed))
    return Record(
        id=row_id,
        columns={column.name: column for column in COLUMNS},
        features={"pooled": values[0] if rows else None, "tokens": values[1:].bfloat16()},
        positions={"tokens": torch.arange(rows, dtype=torch.int32) + 2},
        patches={"tokens": torch.arange(rows * 4, dtype=torch.int32).view(rows, 4) - 1},
        prompt_token_ids=[1, 2, seed % 1000],
        output_token_ids=[9] * min(rows, 2),
        output_text=text,
        meta={"label": seed % 10, "captions": [row_id]},
    )


def write_shard(target, ids, batch=None, digest=None, **options):
    writer = ShardWriter(target, batch or ids)
    for row_id in ids:
        writer.write(make_record(row_id, **options), digest)
    return writer.commit()


def assert_same(actual, expected):
    for name in ("id", "columns", "prompt_token_ids", "output_token_ids", "output_text", "meta"):
        assert getattr(actual, name) == getattr(expected, name)
    for name in ("features", "positions", "patches", "indices"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), rtol=0, atol=0)


def plain_rows(url, prefix="part-"):
    """What a Parquet reader that knows nothing of the index sees."""
    location = open_location(url)
    files = [pa.BufferReader(location.read(entry.name)) for entry in location.list(prefix)]
    return sorted((row for file in files for row in pq.read_table(file).to_pylist()), key=lambda r: r["id"])
