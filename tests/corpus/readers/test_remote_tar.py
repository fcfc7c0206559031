import random
from types import SimpleNamespace

import pytest

from tests.corpus.corpora import png, rows_of, tar_of, write
from vlmtap.corpus.readers import remote_tar
from vlmtap.io import fetch, locations

URL = "s3://bucket/0.tar"


@pytest.fixture
def bucket(monkeypatch):
    """One object, with a count of the bytes that are read from it."""
    bucket = SimpleNamespace(data=b"", reads=[])

    def read_range(location, offset, size):
        data = bucket.data[offset : offset + size]
        bucket.reads.append(len(data))
        return data

    monkeypatch.setattr(locations, "stat", lambda location: locations.FileInfo(len(bucket.data), None))
    monkeypatch.setattr(locations, "read_range", read_range)
    monkeypatch.setattr(fetch, "read_range", read_range)
    monkeypatch.setattr(remote_tar, "_SHORTEST_STRETCH", 1 << 20)
    return bucket


def shard(filler):
    members = {}
    for n in range(40):
        members[f"é{n}.png"] = png(n).ljust(512) + filler(n)
        members[f"é{n}.json"] = b'{"prompt": "%d"}' % n
    return tar_of(members)


def test_a_job_downloads_a_tar_about_once(bucket):
    bucket.data = shard(lambda n: random.Random(n).randbytes(100_000))
    rows = rows_of(URL).to_pylist()  # the sample, the rows and their ids
    for n, row in enumerate(rows):
        blob = {name: value for name, value in row["images"][0].items() if value is not None}
        assert (row["id"], row["prompt"], fetch.fetch(blob).startswith(png(n))) == (f"é{n}", str(n), True)
    assert len(rows) == 40
    assert sum(bucket.reads) < 1.25 * len(bucket.data)
    assert len(bucket.reads) < 6 * len(rows)


@pytest.mark.parametrize("cut", [None, 3_000_000])
def test_headers_inside_an_image_and_damage_read_as_on_disk(bucket, tmp_path, cut):
    decoy = tar_of({f"decoy{n}.{kind}": b"{}" for n in range(45) for kind in ("png", "json")})
    bucket.data = shard(lambda n: decoy)[:cut]
    remote, local = rows_of(URL), rows_of(write(tmp_path, {"0.tar": bucket.data}))
    assert remote.select(["id", "prompt"]) == local.select(["id", "prompt"])
    assert (remote["id"][-1].as_py() == "0.tar") == bool(cut)
