"""A store with every compact form, both as `[rows, width]` and as `[width]`."""

import pyarrow as pa
import torch

from tests.store.stores import write
from vlmtap.store import Manifest
from vlmtap.taps.compact import pack, unpack
from vlmtap.types.record import Column, Record

WIDTH = 11  # Neither whole bytes of bits, nor a multiple of a scale's four bytes.
FORMS = {"plain": "", "half": "+half", "int8": "+int8", "bits": "+bits"}
COLUMNS = tuple(
    Column(prefix + form, tap + op, WIDTH, "float16" if form == "half" else "float32", bool(prefix), True)
    for prefix, tap in (("", "final:all"), ("one_", "final:all:mean"))
    for form, op in FORMS.items()
)
MANIFEST = Manifest({}, COLUMNS, pa.struct({"label": pa.int64()}))
IDS = [f"{number:02}" for number in range(20)]


def rounded(values, form):
    if form == "plain":
        return values
    return torch.from_numpy(unpack(pack(values.numpy(), form), form, values.shape[-1]))


def make_record(row_id):
    """0 to 4 tokens. With none, the pooled taps are null."""
    count = int(row_id) % 5
    values = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(int(row_id)))
    features = {form: rounded(values, form) for form in FORMS}
    features |= {f"one_{form}": rounded(values.mean(0), form) if count else None for form in FORMS}
    positions = dict.fromkeys(FORMS, torch.arange(count, dtype=torch.int32))
    patches = dict.fromkeys(FORMS, torch.zeros(count, 4, dtype=torch.int32))
    columns = {column.name: column for column in COLUMNS}
    return Record(row_id, columns, features, positions, patches, [1], [], "", {"label": int(row_id)})


RECORDS = {row_id: make_record(row_id) for row_id in IDS}


def write_compact(url, finish=True):
    """Three ids are stored twice until the job finishes, and one shard has no token at all."""
    batches = [IDS[1:12], IDS[9:], IDS[:1]]
    return write(url, MANIFEST, [[RECORDS[row_id] for row_id in ids] for ids in batches], finish)
