"""A store with everything that a reader must cope with, and what each reader should find in it."""

from collections import Counter
from unittest import mock

import torch

from tests.store.records import MANIFEST, make_record
from vlmtap.store import Manifest, ShardWriter, WriteSession
from vlmtap.store.write import writer
from vlmtap.types.record import Column, Record

IDS = [f"é/{number:02}" for number in range(30)]


def mixed_record(row_id):
    """0 to 6 tokens, of which the first is text. With none, the pooled tap is null."""
    return make_record(row_id, rows=int(row_id[-2:]) % 7)


RECORDS = {row_id: mixed_record(row_id) for row_id in IDS}
TOKEN_KEYS = Counter(
    (r.id, position) for r in RECORDS.values() for position in r.positions["tokens"].tolist()
)


def write(url, manifest, batches, finish=True):
    with mock.patch.object(writer, "ROW_GROUP_BYTES", 600), WriteSession(url, manifest) as session:
        for records in batches:
            shard = ShardWriter(session.target, [record.id for record in records])
            for record in records:
                shard.write(record)
            shard.commit()
        if finish:
            session.finish()
    return url


def write_mixed(url, finish=False):
    """Several row groups a shard, with five ids stored twice until the job finishes."""
    batches = [IDS[20:], IDS[:12][::-1], IDS[9:22]]
    return write(url, MANIFEST, [[RECORDS[row_id] for row_id in ids] for ids in batches], finish)


def write_features(url, features, taps=None, settings=None, patches=None):
    """A store of `features[id][column]`. `patches` are those of every `[rows, width]` tap."""
    columns = tuple(
        Column(name, (taps or {}).get(name, "final:last"), x.shape[-1], str(x.dtype)[6:], x.ndim == 1, True)
        for name, x in next(iter(features.values())).items()
    )
    records = []
    for row_id, values in features.items():
        positions = {
            name: torch.arange(len(x), dtype=torch.int32) for name, x in values.items() if x.ndim == 2
        }
        places = {
            name: p[:, None].repeat(1, 4) if patches is None else patches for name, p in positions.items()
        }
        records.append(Record(row_id, {}, values, positions, places, [1], [], ""))
    return write(url, Manifest(settings or {}, columns), [records])


def token_keys(ids, positions, features, is_image):
    """Each row's id and position, after checking its features and mask against them."""
    keys = list(zip(ids, map(int, positions), strict=True))
    expected = torch.stack([RECORDS[row_id].features["tokens"][position - 2] for row_id, position in keys])
    assert torch.equal(features, expected.to(features.dtype))
    assert list(map(bool, is_image)) == [position > 2 for _, position in keys]
    return keys
