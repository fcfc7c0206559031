"""The fsspec file system that corpora and stores are read through."""

import pytest

from vlmtap.errors import StoreError
from vlmtap.io.s3.filesystem import S3FileSystem
from vlmtap.store import open_location

DATA = bytes(range(200))
NAMES = ["a.bin", "deep/b.bin", "deep/er/c.txt", "empty"]


@pytest.fixture
def root(s3_url):
    for name in NAMES:
        open_location(s3_url).put(name, b"" if name == "empty" else DATA, replace=False)
    open_location(f"{s3_url}-2").put("other.bin", DATA, replace=False)
    return s3_url.removeprefix("s3://")


def test_listing(root):
    files = S3FileSystem()
    assert files.find(f"s3://{root}/") == [f"{root}/{name}" for name in NAMES]
    assert files.glob(f"{root}/**/*.bin") == [f"{root}/a.bin", f"{root}/deep/b.bin"]
    kinds = {item["name"].removeprefix(f"{root}/deep/"): item["type"] for item in files.ls(f"{root}/deep")}
    assert kinds == {"b.bin": "file", "er": "directory"}
    assert files.ls(f"{root}/a.bin") == [files.info(f"{root}/a.bin")] == files.ls(root)[:1]
    assert files.isdir(root) and not files.isfile(root) and not files.exists(f"{root}/de")
    with pytest.raises(FileNotFoundError):
        files.ls(f"{root}/de")


def test_an_error_is_not_taken_for_a_missing_file(s3_server):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        S3FileSystem().exists("no-such-bucket/folder")


def test_ranges(root):
    files = S3FileSystem()
    with files.open(f"{root}/a.bin", tail_bytes=50, cache_type="none") as file:
        for start, end in [(0, 200), (3, 9), (140, 160), (150, 999), (5, 5), (200, 300)]:
            file.seek(start)
            assert file.read(end - start) == files.cat_file(f"{root}/a.bin", start, end) == DATA[start:end]
    assert files.cat_file(f"{root}/a.bin", -9, -2) == DATA[-9:-2]
    assert files.cat_file(f"{root}/empty", 0, 9) == files.cat_file(f"{root}/empty") == b""


def test_an_open_file_never_mixes_two_versions(root):
    file = S3FileSystem().open(f"{root}/a.bin", tail_bytes=50)
    open_location(f"s3://{root}").put("a.bin", DATA[::-1], replace=True)
    with pytest.raises(StoreError, match="changed while in use"):
        file.read()
