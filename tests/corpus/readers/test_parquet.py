import datetime

import pyarrow as pa
import pyarrow.parquet as pq

from tests.corpus.corpora import png, read, shades, write
from vlmtap.corpus.readers import arrow


def test_a_hugging_face_image_column(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "BLOCK_ROWS", 2)
    write(tmp_path, {"beside.png": png(2)})
    images = [{"bytes": png(1), "path": "x.png"}, {"bytes": None, "path": "beside.png"}, None]
    own = {"label": pa.array([3, 4, 5], pa.int8()), "split": pa.array(["a"] * 3).dictionary_encode()}
    pq.write_table(pa.table({"picture": images, **own}), tmp_path / "t.parquet")
    requests, failures = read(tmp_path / "t.parquet")
    assert shades(requests) == {"t.parquet:1": [1], "t.parquet:2": [2]}
    assert requests["t.parquet:2"].meta == {"label": 4, "split": "a"}
    assert "neither an image nor a prompt" in failures["t.parquet:3"].cause


def test_files_that_differ_share_one_schema(tmp_path):
    day = datetime.date(2024, 5, 1)
    pq.write_table(
        pa.table({"id": [1], "jpg": [png(1)], "score": [1], "day": [None]}), tmp_path / "0.parquet"
    )
    pq.write_table(
        pa.table({"id": [2], "jpg": [png(2)], "score": [0.5], "day": [day]}), tmp_path / "1.parquet"
    )
    pq.write_table(pa.table({"id": [3], "jpg": [png(3)]}), tmp_path / "2.parquet")
    write(tmp_path, {"3.parquet": b"half a download", "_errors/0.parquet": b""})
    requests, failures = read(tmp_path)
    assert shades(requests) == {"1": [1], "2": [2], "3": [3]}
    assert [list(request.meta.values()) for request in requests.values()] == [
        [1, None],
        [0.5, day],
        [None, None],
    ]
    assert list(failures) == ["3.parquet"]
