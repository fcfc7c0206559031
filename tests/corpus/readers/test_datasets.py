import numpy as np
import pyarrow as pa
import pytest

from tests.corpus.corpora import load, png, shades, write
from tests.corpus.test_layouts import downloads
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.corpus.readers import spans
from vlmtap.corpus.schema import BLOCK_ROWS
from vlmtap.errors import UsageError

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def data():
    import ray.data

    from vlmtap.deployments.cluster import connect

    with connect(new=True):
        yield ray.data


def blocks(dataset):
    return list(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))


def read(source):
    corpus = find_corpus(source, CorpusSettings())
    requests, failures = load(pa.concat_tables(blocks(corpus.dataset())))
    assert sorted(row["id"] for row in corpus.ids().take_all()) == sorted([*requests, *failures])
    for request in requests.values() if corpus.meta_type else ():
        assert pa.scalar(request.meta, corpus.meta_type).as_py() == request.meta
    return requests


def test_a_folder(data, tmp_path):
    write(tmp_path, {"a/1.png": png(1), "b/2.png": png(2), "empty/notes.txt": b""})
    assert shades(read(tmp_path)) == {"a/1.png": [1], "b/2.png": [2]}


def test_a_long_manifest_comes_in_blocks(data, tmp_path):
    count = 3 * BLOCK_ROWS
    path = write(tmp_path, {"0.png": png(0), "m.txt": "\n".join(f"{n}.png" for n in range(count))})
    sizes = [len(block) for block in blocks(find_corpus(path, CorpusSettings()).dataset())]
    assert sum(sizes) == count
    assert max(sizes) <= BLOCK_ROWS


def test_rays_own_image_reader(data, tmp_path):
    write(tmp_path, {"1.png": png(1), "2.png": png(2)})
    requests = read(data.read_images(str(tmp_path), include_paths=True))
    assert shades(requests) == {str(tmp_path / f"{n}.png"): [n] for n in (1, 2)}


def test_pixels_of_several_shapes_without_ids(data):
    rows = [{"image": np.full((n, 5, 3), n, np.uint8), "box": np.array([n, n])} for n in (2, 3)]
    requests = read(data.from_items(rows, override_num_blocks=1)).values()
    found = sorted((request.images[0].shape, request.meta["box"]) for request in requests)
    assert found == [((2, 5, 3), [2, 2]), ((3, 5, 3), [3, 3])]


@pytest.mark.parametrize("form", ["bytes", "path", "struct"])
def test_image_columns(data, tmp_path, monkeypatch, form):
    monkeypatch.chdir(write(tmp_path, {"a.png": png(5)}).parent)
    image = {"bytes": png(5), "path": "a.png", "struct": {"bytes": png(5), "path": None}}[form]
    requests = read(data.from_items([{"id": 7, "image": image, "label": "cat"}]))
    assert (shades(requests), requests["7"].meta["label"]) == ({"7": [5]}, "cat")


def test_a_tensor_column_of_embeddings(data):
    values = np.arange(6, dtype=np.float16).reshape(2, 3)
    (embeddings,) = read(data.from_items([{"id": "a", "embeddings": values}]))["a"].images
    assert np.array_equal(embeddings.values.numpy(), values)


def test_an_empty_dataset(data):
    with pytest.raises(UsageError, match="no rows"):
        find_corpus(data.range(0), CorpusSettings())


def test_a_list_of_dicts(data):
    requests = read([{"id": n, "image": png(n), "label": "cat"} for n in range(2)])
    assert (shades(requests), requests["1"].meta) == ({"0": [0], "1": [1]}, {"label": "cat"})


def test_a_hugging_face_dataset_is_read_as_it_was_filtered(data):
    import datasets

    rows = datasets.Dataset.from_dict({"id": [0, 1, 2], "image": [png(n) for n in range(3)]})
    chosen = rows.cast_column("image", datasets.Image()).select([2, 0])
    for source in (chosen, chosen.to_iterable_dataset()):
        assert shades(read(source)) == {"2": [2], "0": [0]}
    with pytest.raises(UsageError, match=r"splits \(train\)"):
        read(datasets.DatasetDict(train=rows))
    with pytest.raises(UsageError, match="with_transform"):
        read(rows.with_transform(dict))


def test_skipped_downloads_are_counted(data, tmp_path):
    corpus = find_corpus(downloads(tmp_path, failed=2), CorpusSettings())
    assert corpus.skipped(corpus.ids().count()).rows.total() == 2


def test_tasks_share_one_manifest_and_report_what_they_skip(data, tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "SPAN_BYTES", 1000)
    lines = ["# first", *(f'{{"prompt": "{n}"}}' for n in range(200)), "# last"]
    write(tmp_path, {"m.jsonl": "\n".join(lines), "README.md": ""})
    corpus = find_corpus(tmp_path, CorpusSettings(number_rows=True))
    assert corpus.ids().count() == 200
    assert {row["id"] for row in corpus.dataset().take_all()} == {f"m.jsonl:{n}" for n in range(2, 202)}
    assert len(corpus._task_parts) == 4
    assert corpus.skipped(200).describe() == [
        "Rows that are skipped: comment (2)",
        "Files that are passed over: .md (1)",
    ]
