import zipfile

import pytest

from tests.corpus.corpora import SLOT, png, read, rows_of, shades, tar_of, user, write
from vlmtap.errors import UsageError

SHARD = {
    "./v1.0/a.json": b'{"url": "http://127.0.0.1:9/a.jpg", "prompt": "Own?"}',
    "./v1.0/b.jpg": png(2),
    "./v1.0/._a.jpg": b"resource fork",
    "./v1.0/a.cls": b"7\n",
    "./v1.0/b.json": b'{"prompt": "Which?"}',
    "./v1.0/b.txt": b"A dog",
    "./v1.0/a.PNG": png(1),
}


@pytest.mark.parametrize(("name", "mode"), [("0.tar", "w"), ("0.tar.gz", "w:gz")])
def test_a_sample_is_one_row_wherever_its_members_lie(tmp_path, name, mode):
    path = write(tmp_path, {name: tar_of(SHARD, mode)})
    requests, failures = read(path)
    assert (shades(requests), failures) == ({"v1.0/a": [1], "v1.0/b": [2]}, {})
    assert requests["v1.0/a"].prompt == (user(SLOT, "Own?"),)
    assert (requests["v1.0/a"].meta["cls"], requests["v1.0/b"].meta["txt"]) == (7, "A dog")
    assert (rows_of(path)["images"][0][0]["data"].as_py() is None) == (mode == "w")


def test_photos_with_dots_in_their_names_stay_apart(tmp_path):
    path = write(tmp_path, {"0.tar": tar_of({"shot 10.15.png": png(1), "shot 10.16.png": png(2)})})
    assert shades(read(path)[0]) == {"shot 10.15.png": [1], "shot 10.16.png": [2]}


def test_a_sample_with_two_images_needs_a_choice(tmp_path):
    path = write(tmp_path, {"0.tar": tar_of({"a.jpg": png(1), "a.mask.png": png(2), "a.cls": b"0"})})
    with pytest.raises(UsageError, match=r"jpg, mask\.png with --image-column"):
        rows_of(path)
    assert shades(read(path, image_column="mask.png")[0]) == {"a": [2]}


def test_damage_shows_as_failed_rows(tmp_path):
    shards = {
        "0.tar": tar_of({"a.png": png(1), "a.json": b"{}", "b.png": png(2), "b.json": b"{", "c.json": b"{}"}),
        "0.parquet": b"metadata beside a shard",
        "1.tar": tar_of({"d.png": png(4), "e.png": png(5)})[:1024],
        "2.tar": tar_of({"f.png": png(6), "g.png": png(7)})[:1550],
        "3.tar": b"",
    }
    write(tmp_path, shards)
    requests, failures = read(tmp_path)
    assert shades(requests) == {"a": [1], "d": [4], "f": [6]}
    assert set(failures) == {"b", "c", "1.tar", "g", "2.tar", "3.tar"}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_zip_reads_as_a_folder(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        for name, data in {
            "é/a.png": png(1),
            "é/a.txt": b"",
            "__MACOSX/é/._a.png": b"",
            "b.jpg": png(2),
        }.items():
            archive.writestr(name, data)
    assert shades(read(tmp_path / "a.zip")[0]) == {"é/a.png": [1], "b.jpg": [2]}


def test_a_damaged_zip_member_fails_alone(tmp_path):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.png", png(1) + b"before")
        archive.writestr("b.png", png(2))
    path.write_bytes(path.read_bytes().replace(b"before", b"after!"))
    requests, failures = read(path)
    assert list(requests) == ["b.png"]
    assert "checksum" in failures["a.png"].cause
