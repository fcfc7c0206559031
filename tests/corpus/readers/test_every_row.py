"""Every row and file of a corpus is read, failed or counted."""

import base64
import json
import zipfile

import pandas as pd
import pytest

from tests.corpus.corpora import SLOT, png, prompts, read, rows_of, shades, skipped_in, tar_of, user, write
from vlmtap.corpus.readers import text
from vlmtap.errors import UsageError
from vlmtap.types.settings import PromptSettings

IMAGES = {"a.png": png(1), "b.png": png(2)}
ROW = {"id": "r1", "image": "a.png", "question": "What?", "regions": [{"id": "k1", "image": "b.png"}]}


def manifest(folder, name, content):
    return write(folder, {**IMAGES, name: content})


def column(path, name, **settings):
    return rows_of(path, **settings)[name].to_pylist()


def zip_of(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("content", [[ROW], ROW, [ROW | {"boxes": [{"x": 1}]}]])
def test_the_only_row_is_not_taken_for_a_wrapper(tmp_path, content):
    assert shades(read(manifest(tmp_path, "m.json", json.dumps(content)))[0]) == {"r1": [1]}


def test_an_object_that_may_be_a_row_or_a_wrapper_is_refused(tmp_path):
    path = manifest(tmp_path, "m.json", json.dumps({"prompt": "What?", "data": [{"image": "a.png"}]}))
    with pytest.raises(UsageError, match="'prompt' beside the list 'data'"):
        rows_of(path)


@pytest.mark.parametrize("orient", ["columns", "split", "table", "records", "index", "list"])
def test_pandas_layouts(tmp_path, orient):
    frame = pd.DataFrame({"image": ["a.png", "b.png"], "question": ["One?", "Two?"]})
    content = json.dumps(frame.to_dict("list")) if orient == "list" else frame.to_json(orient=orient)
    path = manifest(tmp_path, "m.json", content)
    assert list(shades(read(path)[0]).values()) == [[1], [2]]
    assert column(path, "prompt") == ["One?", "Two?"]


@pytest.mark.parametrize("name", ["m.jsonl", "m.json"])
def test_a_conversation_on_each_line(tmp_path, name):
    lines = [json.dumps([{"from": "human", "value": f"<img>{image}</img>What?"}]) for image in IMAGES]
    path = manifest(tmp_path, name, "\n".join(lines))
    assert list(shades(read(path)[0]).values()) == [[1], [2]]


@pytest.mark.parametrize(("header", "end"), [("prompt", ""), ("prompt,label", ""), ("prompt,label", ",")])
def test_a_prompt_may_start_like_a_comment(tmp_path, header, end):
    texts = ["Name a colour.", "#1 reason to paint?", "```x``` means what?", "# Heading"]
    path = manifest(tmp_path, "m.csv", "\n".join([header, *(line + end for line in texts)]))
    assert column(path, "prompt") == texts


def test_lines_that_are_no_rows_are_counted(tmp_path):
    path = manifest(
        tmp_path, "m.csv", "My photos\nimage,label\na.png,1\n# later\n\ufeffimage,label\nb.png,2\n"
    )
    assert column(path, "id") == ["a.png", "b.png"]
    assert skipped_in(path)[0] == {"above the header": 1, "comment": 1, "repeated header": 1}
    assert skipped_in(manifest(tmp_path, "m.jsonl", '// one\n{"image": "a.png"}'))[0] == {"comment": 1}


@pytest.mark.parametrize(
    "cells",
    [
        [base64.b64encode(png(shade)).decode() for shade in (1, 2, 3)],
        ["a.mp4", "b.mp4", "c.mp4"],
        ["c.tga", "a.png", "b.png"],
    ],
)
def test_the_first_row_of_a_table_without_a_header_is_kept(tmp_path, cells):
    lines = [f"{n}\ta dot\t{cell}" for n, cell in enumerate(cells)]
    path = write(tmp_path, {**IMAGES, "a.mp4": b"", "m.tsv": "\n".join(lines)})
    assert column(path, "id", id_column="#1") == ["0", "1", "2"]


@pytest.mark.parametrize("spare", ["", " "])
def test_only_cells_without_quotes_are_trimmed(tmp_path, spare):
    path = manifest(tmp_path, "m.csv", f'id,image,prompt,answer\nr1{spare},a.png,"The dot is "," white"\n')
    (row,) = rows_of(path, answer_column="answer").to_pylist()
    assert (row["id"], row["prompt"], row["answer"]) == ("r1", "The dot is ", " white")


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl", "m.json"])
@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "Что"), ("cp1252", "café"), ("gbk", "图片是什么")])
def test_text_that_is_not_utf8_is_refused_with_its_line(tmp_path, monkeypatch, name, encoding, word):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 20)
    words = ["prompt", *map(str, range(9)), word]
    lines = words if name == "m.csv" else [f'{{"prompt": "{word}"}}' for word in words]
    path = write(tmp_path, {name: "\r\n".join(lines).encode(encoding)})
    with pytest.raises(UsageError, match=r"line 11 of .* is not UTF-8.*--encoding"):
        rows_of(path)
    assert column(path, "prompt", encoding=encoding)[-1] == word


def test_utf16_without_a_mark_is_refused(tmp_path):
    path = write(tmp_path, {"m.csv": "prompt\nWhat?\n".encode("utf-16-le")})
    with pytest.raises(UsageError, match="--encoding, such as utf-16-le"):
        rows_of(path)
    assert column(path, "prompt", encoding="utf-16-le") == ["What?"]


def test_a_sidecar_is_decoded_as_a_manifest_is(tmp_path):
    members = {"a.txt": "Что?".encode("utf-16"), "b.txt": "Кто?".encode("cp1251"), **IMAGES}
    path = write(tmp_path, {"0.tar": tar_of(members)})
    assert "--encoding" in read(path, prompt_column="txt")[1]["b"].cause
    assert column(path, "prompt", prompt_column="txt", encoding="cp1251") == ["Что?", "Кто?"]


FIRST, SECOND = tar_of({"a.png": png(1)}), tar_of({"b.png": png(2), "c.png": png(3)})


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (FIRST + SECOND, ["a", "b", "c"]),
        (FIRST[:1024] + bytes(512) + SECOND, ["a", "b", "c"]),
        (tar_of({}) + FIRST, ["a"]),
        (FIRST[:1024] + bytes(512) + SECOND[512:], ["a", "0.tar"]),
        (FIRST[:1024] + bytes(2 << 20), ["a", "0.tar"]),
        (FIRST + b"<html>", ["a", "0.tar"]),
    ],
    ids=["joined", "zero block", "empty first", "zeroed header", "zeroed end", "junk"],
)
def test_a_tar_is_read_past_zeros_or_reports_them(tmp_path, content, ids):
    assert column(write(tmp_path, {"0.tar": content}), "id") == ids


@pytest.mark.parametrize("again", [{"a.png": png(3)}, {"a.txt": b"Other"}])
def test_a_repeated_sample_fails_as_repeated(tmp_path, again):
    requests, failures = read(write(tmp_path, {"0.tar": tar_of({**IMAGES, "a.txt": b"A"}) + tar_of(again)}))
    assert list(requests) == ["b"]
    assert "repeated" in failures["a"].cause


def test_flags_name_a_tars_members_whatever_their_extension(tmp_path):
    path = write(tmp_path, {"0.tar": tar_of({"0.img": png(1), "0.cap": b"What?"})})
    with pytest.raises(UsageError, match="--image-column"):
        rows_of(path)
    assert prompts(path, image_column="img", prompt_column="cap") == [(user(SLOT, "What?"),)]
    assert skipped_in(path, image_column="img")[1] == {".cap": 1}


@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
def test_files_that_are_passed_over_are_counted(tmp_path, kind):
    files = {**IMAGES, "c": b"", "d/d.jpg_large": b"", "e.TGA": b"", "f.tga": b"", "g.mp4": b"", ".hid": b""}
    path = tmp_path
    if kind == "zip":
        path = zip_of(tmp_path / "0.zip", files)
    else:
        write(tmp_path, files if kind == "folder" else {"0.tar": tar_of(files)})
    assert len(rows_of(path)) == 2
    assert skipped_in(path)[1] == {"": 1, ".jpg_large": 1, ".tga": 2, ".mp4": 1}


def test_files_beside_archives_are_counted(tmp_path):
    write(tmp_path, {"0.tar": FIRST, "1.tar.zst": b"", "README.md": b""})
    assert skipped_in(tmp_path)[1] == {".zst": 1, ".md": 1}


def test_videos_of_phones_and_cameras_are_rows(tmp_path):
    write(tmp_path, dict.fromkeys(["a.mp4", "b.ts", "c.3gp", "d.MTS"], b""))
    assert column(tmp_path, "id") == ["a.mp4", "b.ts", "c.3gp", "d.MTS"]


def questions(prefix=""):
    rows = [{"id": name[0], "file_name": prefix + name, "question": "What?"} for name in IMAGES]
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize("source", ["", "metadata.jsonl"])
@pytest.mark.parametrize("prefix", ["", "images/"])
def test_a_manifest_finds_its_images_in_the_zip_beside_it(tmp_path, source, prefix):
    write(tmp_path, {"metadata.jsonl": questions(prefix)})
    zip_of(tmp_path / "images.zip", IMAGES)
    assert shades(read(tmp_path / source)[0]) == {"a": [1], "b": [2]}
    assert prompts(tmp_path / source, prompt_column="question") == [(user(SLOT, "What?"),)] * 2


def test_a_name_that_two_zips_hold_needs_a_choice(tmp_path):
    path = write(tmp_path, {"m.jsonl": questions()})
    zip_of(tmp_path / "train.zip", {"a.png": png(9)})
    val = zip_of(tmp_path / "val.zip", IMAGES)
    assert "--image-root" in read(path)[1]["a"].cause
    assert shades(read(path, image_root=str(val))[0]) == {"a": [1], "b": [2]}


def test_questions_beside_loose_images_are_not_ignored(tmp_path):
    manifest(tmp_path, "metadata.jsonl", questions())
    with pytest.raises(UsageError, match=r"metadata\.jsonl has questions.*--prompt"):
        rows_of(tmp_path)
    assert rows_of(tmp_path, PromptSettings(prompt="Describe."))["id"].to_pylist() == list(IMAGES)


def test_questions_inside_a_zip_are_not_ignored(tmp_path):
    path = zip_of(tmp_path / "a.zip", {**IMAGES, "metadata.jsonl": questions()})
    with pytest.raises(UsageError, match=r"metadata\.jsonl in .* has questions.*--prompt"):
        rows_of(path)
    assert rows_of(path, PromptSettings(prompt="Describe."))["id"].to_pylist() == list(IMAGES)


def test_labels_beside_or_inside_a_zip_leave_it_the_corpus(tmp_path):
    labels = {"labels.csv": "file_name,label\na.png,a question\n"}
    write(tmp_path, labels)
    zip_of(tmp_path / "a.zip", IMAGES | labels)
    assert column(tmp_path, "id") == list(IMAGES)
    assert skipped_in(tmp_path)[1] == {".csv": 2}
