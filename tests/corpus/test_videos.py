"""Corpora of videos. What a file holds does not matter until a preparer opens it."""

import json

import pytest

from tests.corpus.corpora import SLOT, parquet, png, tar_of, user, write
from vlmtap.actors.preprocess.files import fetch_media
from vlmtap.errors import UsageError
from vlmtap.jobs.job import Job
from vlmtap.types.request import Video

FILES = {"a.mp4": b"first", "b.MOV": b"second"}


def read(source, **flags):
    job = Job.check(source, "store", None, {"model": "m", **flags})
    loaded = [job.loader()(table) for table in job.corpus.tables()]
    requests = {one.id: (one.prompt, *map(fetch_media, one.images)) for some, _ in loaded for one in some}
    return requests, {one.id: one.cause for _, some in loaded for one in some}


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("m.csv", "id,video,question\nr,a.mp4,Why?\n", {}),
        ("m.csv", "ID;Video Path;Question\nr;a.mp4;Why?\n", {}),
        ("m.csv", "id,path,question\nr,a.mp4,Why?\n", {}),
        ("m.csv", "id,image,clip,question\nr,x.png,a.mp4,Why?\n", {"video_column": "clip"}),
        ("m.csv", "id,name,question\nr,a,Why?\n", {"image_template": "{name}.mp4"}),
        ("m.jsonl", lines({"id": "r", "videos": ["a.mp4"], "messages": said("<video>\nWhy?")}), {}),
        ("m.jsonl", lines({"id": "r", "video": "a.mp4", "messages": said({"type": "video"}, "Why?")}), {}),
        ("m.jsonl", lines({"id": "r", "messages": said({"type": "video", "video": "a.mp4"}, "Why?")}), {}),
        (
            "m.jsonl",
            lines(
                {"id": "r", "messages": said({"type": "video_url", "video_url": {"url": "a.mp4"}}, "Why?")}
            ),
            {},
        ),
        ("m.tar", tar_of({"r.mp4": b"first", "r.question": b"Why?"}), {}),
        (
            "m.tar",
            tar_of({"r.jpg": png(1), "r.mp4": b"first", "r.question": b"Why?"}),
            {"video_column": "mp4"},
        ),
    ],
    ids=range(11),
)
def test_every_way_to_name_a_video(tmp_path, name, content, flags):
    source = write(tmp_path, FILES | {name: content})
    assert read(source, fps=2, **flags) == ({"r": ((user(SLOT, "Why?"),), Video(b"first", fps=2))}, {})


def test_a_folder_and_bytes_in_parquet(tmp_path):
    write(tmp_path / "loose", {f"sub/{name}": data for name, data in FILES.items()})
    rows = [{"id": f"sub/{name}", "video": {"bytes": data, "path": name}} for name, data in FILES.items()]
    for source in (tmp_path / "loose", parquet(tmp_path / "t.parquet", rows)):
        requests, _ = read(source)
        assert {name: video.source for name, (_, video) in requests.items()} == {
            f"sub/{name}": data for name, data in FILES.items()
        }


def test_videos_among_photos_or_in_their_tar_change_nothing(tmp_path):
    write(tmp_path / "loose", FILES | {"z.png": png(1)})
    write(tmp_path, {"m.tar": tar_of({"z.png": png(1), "z.mp4": b"first"})})
    for source in (tmp_path / "loose", tmp_path / "m.tar"):
        assert [image for _, image in read(source)[0].values()] == [png(1)]
        with pytest.raises(UsageError, match="apply to videos"):
            read(source, fps=2)


def test_a_row_needs_one_video_or_its_frames(tmp_path):
    cells = {
        "fine": ["a.mp4"],
        "none": [],
        "two": list(FILES),
        "frames": ["1.png", "2.png"],
        "one": ["1.png"],
    }
    rows = [{"id": name, "video": cell, "prompt": "Why?"} for name, cell in cells.items()]
    requests, failures = read(
        write(tmp_path, FILES | {"1.png": png(1), "2.png": png(2), "m.jsonl": lines(*rows)}),
        video_column="video",
    )
    assert requests["frames"][1] == Video((png(1), png(2)))
    assert requests["one"][1] == Video((png(1),))
    assert failures == {
        "none": "the row has no video",
        "two": "the row has several videos, and a request holds one",
    }


def test_a_tar_of_photos_fails_a_sample_that_has_only_a_video(tmp_path):
    source = write(
        tmp_path, {"m.tar": tar_of({"a.png": png(1), "b.mp4": b"first", "b.txt": b"x", "demo.mp4": b""})}
    )
    requests, failures = read(source)
    assert (list(requests), list(failures), "--video-column" in failures["b"]) == (["a"], ["b"], True)


def test_the_video_s_mark_in_the_job_s_prompt_and_in_a_raw_one(tmp_path):
    source = write(tmp_path, FILES | {"m.csv": "id,video,text\nr,a.mp4,<video>Why?\n"})
    assert read(source, prompt="See <video> here")[0]["r"][0] == (user("See ", SLOT, " here"),)
    assert read(source, prompt_column="text", raw_prompt=True)[0]["r"][0] == "<video>Why?"


def test_a_part_that_asks_for_a_stretch_of_its_video_fails(tmp_path):
    row = {"id": "r", "messages": said({"type": "video", "video": "a.mp4", "video_start": 10}, "Why?")}
    assert "video_start is not read" in read(write(tmp_path, FILES | {"m.jsonl": lines(row)}))[1]["r"]


def test_corpora_that_only_mention_video_read_as_images_and_text(tmp_path):
    parts = {"i": {"type": "image", "image": "z.png"}, "v": {"type": "video", "video": "a.mp4"}}
    mixed = lines(*({"id": name, "messages": said(part, "Why?")} for name, part in parts.items()))
    requests, failures = read(write(tmp_path, {"z.png": png(1), "m.jsonl": mixed}))
    assert (requests["i"][1], list(failures)) == (png(1), ["v"])
    empty = write(tmp_path, {"m.jsonl": lines({"id": "t", "prompt": "Why?", "video": None})})
    assert read(empty) == ({"t": ((user("Why?"),),)}, {})


def test_videos_that_each_have_a_json_file(tmp_path):
    write(tmp_path, {"a.mp4": b"first", "a.info.json": "{}", "b.mp4": b"second", "b.info.json": "{}"})
    assert list(read(tmp_path)[0]) == ["a.mp4", "b.mp4"]
