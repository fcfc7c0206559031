import os
import subprocess
import sys

import boto3
import pytest

from tests.corpus.corpora import SLOT, load, png, read, rows_of, shades, tar_of, user, write
from vlmtap.errors import UsageError
from vlmtap.jobs import rows
from vlmtap.types.settings import DEFAULT_PROMPT, PromptSettings, SamplingSettings

PHOTOS = {"a.JPG": 1, "_DSC1.jpg": 2, "été 2024/x [1].png": 3, "été 2024/deep/y.webp": 4, "z/a+b%20.jpg": 5}
CLUTTER = [".DS_Store", "._a.JPG", "Thumbs.db", "notes.txt", "__MACOSX/a.jpg", ".cache/b.jpg", "labels.csv"]
FOLDER = {name: png(shade) for name, shade in PHOTOS.items()} | dict.fromkeys(CLUTTER, b"x")
EXPECTED = {name: [shade] for name, shade in PHOTOS.items()}


def upload(url, files):
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    client = boto3.client("s3")
    for name, data in files.items():
        client.put_object(Bucket=bucket, Key=f"{prefix}/{name}", Body=data)


def test_a_folder_gives_its_images_by_relative_path(tmp_path):
    write(tmp_path, FOLDER)
    requests, failures = read(tmp_path)
    assert (shades(requests), failures) == (EXPECTED, {})
    assert (requests["a.JPG"].prompt, requests["a.JPG"].meta) == ((user(SLOT, DEFAULT_PROMPT),), {})


@pytest.mark.parametrize(
    ("glob", "ids"),
    [
        ("*.jpg", ["_DSC1.jpg"]),
        ("*/*.jpg", ["z/a+b%20.jpg"]),
        ("**/*.jpg", ["_DSC1.jpg", "z/a+b%20.jpg"]),
        ("été 2024/x [1].png", ["x [1].png"]),
    ],
)
def test_globs_and_single_files(tmp_path, glob, ids):
    write(tmp_path, FOLDER)
    assert list(read(f"{tmp_path}/{glob}")[0]) == ids


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, {"in/a.png": png(1), "other/b.png": png(2)})
    (tmp_path / "in/more").symlink_to(tmp_path / "other")
    (tmp_path / "other/back").symlink_to(tmp_path / "in")
    assert shades(read(tmp_path / "in")[0]) == {"a.png": [1], "more/b.png": [2]}


def test_a_name_that_is_not_unicode_is_still_read(tmp_path):
    write(tmp_path, {os.fsdecode(b"caf\xe9.png"): png(7)})
    assert shades(read(tmp_path)[0]) == {"caf\\udce9.png": [7]}


def test_each_bad_file_fails_alone_and_only_when_loaded(tmp_path):
    write(tmp_path, {"ok.png": png(1), "empty.jpg": b"", "cut.png": png(2)[:45], "gone.png": png(3)})
    os.mkfifo(tmp_path / "pipe.jpg")
    table = rows_of(tmp_path)
    (tmp_path / "gone.png").unlink()
    requests, failures = load(table)
    assert list(requests) == ["ok.png"]
    stages = {name: failure.stage for name, failure in failures.items()}
    assert stages == {"empty.jpg": "decode", "cut.png": "decode", "gone.png": "read", "pipe.jpg": "read"}
    assert "No such file" in failures["gone.png"].cause


def test_a_file_goes_to_a_jobs_own_engines_as_a_reference_and_to_a_service_as_bytes(tmp_path):
    write(tmp_path, {"a.png": png(1)})
    (own,), (served,) = (
        rows.rows_to_requests(
            rows_of(tmp_path), PromptSettings(), SamplingSettings(), ("final",), refer=refer
        )[0]
        for refer in (True, False)
    )
    assert own.images[0].blob["location"] == os.fsencode(tmp_path / "a.png")
    assert served.images == (png(1),)
    assert own.digest == served.digest


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"a.png": b""}, "nowhere", "does not exist"),
        ({"a.png": b""}, "*.jpg", "holds no images"),
        ({".DS_Store": b""}, "", "holds no images"),
        ({"README.txt": b"hello"}, "", "holds no images"),
        ({"a.xlsx": b""}, "a.xlsx", "unknown file extension"),
        ({"a.tar": b"", "b.zip": b""}, "", r"several kinds of corpus \(a.tar, b.zip\)"),
        ({"a.csv": b"id,image\n"}, "a.csv", "no rows"),
        ({"a.csv": b""}, "a.csv", "no rows"),
        ({"a.json": b"[]"}, "a.json", "no rows"),
        ({"a.tar": tar_of({"README.txt": b""})}, "a.tar", "no images"),
        ({"a.tar": b"<html>"}, "a.tar", "not a tar"),
        ({"a.zip": b"<html>"}, "a.zip", "not a zip"),
        ({"a.parquet": b"<html></html>"}, "a.parquet", "not Parquet"),
    ],
)
def test_a_wrong_or_empty_corpus_gets_one_line(tmp_path, files, source, message):
    write(tmp_path, files)
    with pytest.raises(UsageError, match=message) as caught:
        rows_of(tmp_path / source)
    assert "\n" not in str(caught.value)


def test_s3_reads_as_a_folder_does(s3_url):
    upload(f"{s3_url}/photos", FOLDER | {"marker/": b"", "empty.jpg": b""})
    upload(s3_url, {"photos2/other.png": png(9), "lists/m.csv": b"image\n../photos/a.JPG\nno.png\n"})
    upload(s3_url, {"shards/0.tar": tar_of({"a.png": png(1), "b.png": png(2)})})

    requests, failures = read(f"{s3_url}/photos/")
    assert shades(requests) == EXPECTED
    assert [failure.cause for failure in failures.values()] == ["the image file is empty"]
    assert shades(read(f"{s3_url}/shards/*.tar")[0]) == {"a": [1], "b": [2]}
    requests, failures = read(f"{s3_url}/lists/m.csv")
    assert shades(requests) == {"../photos/a.JPG": [1]}
    assert "no such object" in failures["no.png"].cause
    with pytest.raises(UsageError, match="does not exist"):
        rows_of(f"{s3_url}/nowhere")
    with pytest.raises(UsageError, match="NoSuchBucket"):
        rows_of("s3://no-such-bucket/photos")


def test_finding_a_corpus_imports_neither_ray_nor_torch(tmp_path):
    write(tmp_path, FOLDER)
    code = (
        "import sys; from vlmtap.corpus import *; find_corpus(sys.argv[1], CorpusSettings());"
        "assert not {'ray', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
