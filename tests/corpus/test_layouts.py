"""Corpora as img2dataset, VLMEvalKit and the Hugging Face hub lay them out."""

import base64
import json
import zipfile

import pytest

from tests.corpus.corpora import SLOT, parquet, png, prompts, read, rows_of, shades, tar_of, user, write
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.corpus.detect import folder_kinds, locate
from vlmtap.errors import UsageError


def inline(shade):
    return base64.b64encode(png(shade)).decode()


@pytest.mark.parametrize(
    "lines",
    [
        ["image\tcaption", '0.png\t"Spring fair', "1.png\ta bicycle", '2.png\t27"', "3.png\ta kettle"],
        ["caption\timage", '"Spring fair\t0.png', "a bicycle\t1.png", '27"\t2.png', "a kettle\t3.png"],
        ["id\tprompt", 'w\t"Spring fair', "x\ta bicycle", 'y\t27"', "z\ta kettle"],
    ],
)
def test_stray_quotes_in_a_tsv_join_no_rows(tmp_path, lines):
    rows = rows_of(write(tmp_path, {"0.png": png(0), "m.tsv": "\n".join(lines)})).to_pylist()
    texts = [row["prompt"] or row["meta"]["caption"] for row in rows]
    assert texts == ['"Spring fair', "a bicycle", '27"', "a kettle"]


@pytest.mark.parametrize("rows", [["0.png", "1.png", "2.png"], ["7", "8", "9"]])
def test_stray_quotes_in_a_csv_fail_their_line(tmp_path, rows):
    content = '{},prompt\n{},"open\n{},whole\n{},27"\n'.format("id" if "7" in rows else "image", *rows)
    table = rows_of(write(tmp_path, {"1.png": png(0), "m.csv": content}))
    assert table["prompt"].to_pylist() == [None, "whole", '27"']
    assert "line 2" in table["error"][0].as_py()


@pytest.mark.parametrize("mark", ",\t")
def test_a_cell_of_several_lines_stays_whole(tmp_path, mark):
    text = f"See:\nx{mark}1\nhttp://127.0.0.1:9/a"
    path = write(tmp_path, {"0.png": png(0), "m.csv": f'image{mark}prompt\n0.png{mark}"{text}"\n'})
    assert rows_of(path)["prompt"].to_pylist() == [text]


def test_a_writer_that_quotes_every_cell_is_believed(tmp_path):
    path = write(tmp_path, {"m.tsv": '"id"\t"prompt"\n"a"\t"Table:\nx\t1"\n'})
    assert rows_of(path)["prompt"].to_pylist() == ["Table:\nx\t1"]


def test_a_title_is_not_the_header_of_a_list_that_has_none(tmp_path):
    path = write(tmp_path, {"a.png": png(1), "m.txt": "Captions\n\na.png#0\tOne\na.png#1\tTwo\n"})
    assert list(read(path, image_template="{#1}")[0]) == ["a.png#0", "a.png#1"]


def test_vlmevalkit_cells(tmp_path):
    cells = ["2", inline(1), str([inline(2), inline(3)]), "3.0", "99", "x" * 5000]
    lines = [f"{index}\t{cell}" for index, cell in enumerate(cells, 1)]
    requests, failures = read(write(tmp_path, {"m.tsv": "\n".join(["Index\tImage", *lines])}))
    assert list(shades(requests).values()) == [[1], [1], [2, 3], [2, 3]]
    assert [len(failure.cause) < 400 for failure in failures.values()] == [True, True]


def test_dotted_names_in_a_tar_keep_their_sidecars(tmp_path):
    members = {
        "Kite.V1.png": png(1),
        "Kite.V1.json": b'{"prompt": "Flying?"}',
        "10.01.png": png(2),
        "10.01.json": b'{"prompt": "Earlier?"}',
        "10.02.png": png(3),
        "10.02.json": b'{"prompt": "Later?"}',
        "pair.left.png": png(4),
        "pair.json": b'{"prompt": "Left?"}',
    }
    requests, _ = read(write(tmp_path, {"0.tar": tar_of(members)}))
    assert shades(requests) == {"Kite.V1": [1], "10.01": [2], "10.02": [3], "pair": [4]}
    own = {name: requests[name].prompt[0].content[1] for name in ("Kite.V1", "10.02", "pair")}
    assert own == {"Kite.V1": "Flying?", "10.02": "Later?", "pair": "Left?"}


def test_a_tar_gives_several_members_in_the_order_named(tmp_path):
    members = {"a.left.png": png(1), "a.left.txt": b"", "a.right.png": png(2)}
    path = write(tmp_path, {"0.tar": tar_of(members)})
    assert shades(read(path, image_column=["right.png", "left.png"])[0]) == {"a": [2, 1]}


@pytest.mark.parametrize("name", ["data/train.parquet", "data/0.tar"])
def test_a_readmes_pictures_do_not_hide_the_data(tmp_path, name):
    write(tmp_path, {"assets/a.png": png(1), "assets/b.png": png(2), "data/0.tar": tar_of({"c.png": png(3)})})
    if name.endswith("parquet"):
        (tmp_path / "data/0.tar").unlink()
        parquet(tmp_path / name, [{"image": png(3)}])
    with pytest.raises(UsageError, match=f"assets/a.png, {name}"):
        rows_of(tmp_path)


def test_photos_are_read_beside_their_labels_and_their_backup(tmp_path):
    write(tmp_path, {"a.png": png(1), "b.png": png(2), "c.png": png(3)})
    parquet(tmp_path / "metadata.parquet", [{"file_name": "a.png"}])
    with zipfile.ZipFile(tmp_path / "backup.zip", "w") as archive:
        archive.writestr("photos/a.png", png(1))
    assert list(read(tmp_path)[0]) == ["a.png", "b.png", "c.png"]


def test_img2dataset_files_are_listed_in_parallel_with_captions(tmp_path, monkeypatch):
    monkeypatch.setattr(locate, "_MOSTLY_FLAT", 2)
    for n in range(3):
        write(tmp_path, {f"{n}/{n}.png": png(n), f"{n}.parquet": b"", f"{n}_stats.json": b"{}"})
    write(tmp_path, {"0/0.txt": "Un café\n", "1/1.txt": b"caf\xe9"})
    assert len(find_corpus(tmp_path, CorpusSettings()).parts) == 4
    requests, _ = read(tmp_path)
    captions = {name: request.meta["txt"] for name, request in requests.items()}
    assert captions == {"0/0.png": "Un café", "1/1.png": "caf\\xe9", "2/2.png": None}
    requests, failures = read(tmp_path, prompt_column="txt")
    assert requests["0/0.png"].prompt == (user(SLOT, "Un café"),)
    assert "--encoding" in failures["1/1.png"].cause
    assert prompts(tmp_path / "1", prompt_template="{txt}?", encoding="cp1252") == [(user(SLOT, "café?"),)]


@pytest.mark.parametrize("peek", [3, 4, 5])
def test_img2dataset_shards_are_read_wherever_the_first_look_ends(tmp_path, monkeypatch, peek):
    monkeypatch.setattr(folder_kinds, "_PEEK", peek)
    for n in range(3):
        write(tmp_path, {f"{n}.tar": tar_of({f"{n}.png": png(n)}), f"{n}.parquet": b""})
    assert shades(read(tmp_path)[0]) == {"0": [0], "1": [1], "2": [2]}


def downloads(folder, failed):
    def row(n):
        status = "failed_to_download" if n < failed else "success"
        image = None if n < failed else png(n)
        return {
            "url": f"http://127.0.0.1:9/{n}.jpg",
            "key": str(n),
            "status": status,
            "error_message": "",
            "jpg": image,
        }

    return parquet(folder / "0.parquet", [row(n) for n in range(failed + 1)])


@pytest.mark.parametrize("failed", [1, 40])
def test_img2datasets_failed_downloads_are_skipped(tmp_path, failed):
    requests, failures = read(downloads(tmp_path, failed))
    assert (shades(requests), failures) == ({str(failed): [failed]}, {})


@pytest.mark.parametrize(
    ("source", "ids"),
    [
        ("s-{01..02}.tar", ["1", "2"]),
        ("s-{01,03}.tar", ["1", "3"]),
        ("s-{02,03}.t*", ["2", "3"]),
        ("{train,val}", ["train/a.png", "val/a.png"]),
        ("{x,y}z/*.png", ["a.png"]),
    ],
)
def test_braces_expand(tmp_path, source, ids):
    write(tmp_path, {f"s-0{n}.tar": tar_of({f"{n}.png": png(n)}) for n in (1, 2, 3)})
    write(tmp_path, {f"{folder}/a.png": png(1) for folder in ("train", "val", "test", "{x,y}z")})
    assert list(read(tmp_path / source)[0]) == ids


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        *(
            ({f"a.{kind}": POINTER}, f"a.{kind}", "Git LFS")
            for kind in ("json", "csv", "parquet", "tar", "zip")
        ),
        ({"s-1.tar": b""}, "s-{1..2}.tar", "s-2.tar does not exist"),
        ({"train/a.png": b""}, "{train,val}", "val does not exist"),
        ({"train/data-0-of-1.arrow": b"", "dataset_dict.json": json.dumps({})}, "", "save_to_disk"),
    ],
)
def test_a_refusal_says_what_the_file_is(tmp_path, files, source, message):
    write(tmp_path, files)
    with pytest.raises(UsageError, match=message):
        rows_of(tmp_path / source)
