"""Making small corpora, and reading them as a job does but without Ray."""

import io
import json
import tarfile
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vlmtap.actors.preprocess.files import fetch_media, to_picture
from vlmtap.corpus import CorpusSettings, find_corpus
from vlmtap.corpus.skipped import Skipped
from vlmtap.errors import BadRequestError
from vlmtap.jobs.rows import rows_to_requests
from vlmtap.types.record import Failure
from vlmtap.types.request import Embeddings, ImageSlot, Message
from vlmtap.types.settings import PromptSettings, SamplingSettings

SLOT = ImageSlot()


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(shade):
    """An image that is known by its shade."""
    return encode(Image.new("RGB", (4, 3), (shade,) * 3))


def write(folder, files):
    for name, data in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def tar_of(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def user(*content):
    return Message("user", content)


def as_a_preparer_sees(image):
    return image if isinstance(image, Embeddings) else np.asarray(to_picture(fetch_media(image)))


def load(table, **prompt_settings):
    drafts, failures = rows_to_requests(
        table, PromptSettings(**prompt_settings), SamplingSettings(), ("final",), refer=True
    )
    requests = []
    for request in drafts:
        try:
            requests.append(replace(request, images=tuple(map(as_a_preparer_sees, request.images))))
        except BadRequestError as error:
            failures.append(Failure(request.id, error.stage, str(error)))
    assert len(requests) + len(failures) == len(table)
    return {request.id: request for request in requests}, {failure.id: failure for failure in failures}


def jsonl(folder, *rows):
    """A manifest beside a.png and b.png, of shades 1 and 2."""
    return write(folder, {"a.png": png(1), "b.png": png(2), "m.jsonl": "\n".join(map(json.dumps, rows))})


def parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def rows_of(path, prompt_settings=None, **settings):
    corpus = find_corpus(str(path), CorpusSettings(**settings), prompt_settings)
    table = pa.concat_tables(corpus.tables())
    assert pa.concat_tables(corpus.tables(ids_only=True)) == table.select(["id"])
    assert corpus.meta_type == (table["meta"].type if "meta" in table.column_names else None)
    return table


def skipped_in(path, **settings):
    """The counts of skipped rows and of files that are passed over."""
    corpus, skipped = find_corpus(str(path), CorpusSettings(**settings)), Skipped()
    list(corpus.tables(skipped=skipped))
    return skipped.rows, skipped.files + corpus.passed_over.files


def read(path, **settings):
    """Requests and failures by id."""
    table = rows_of(path, **settings)
    assert len(table["id"].unique()) == len(table)
    return load(table)


def prompts(path, **settings):
    requests, failures = read(path, **settings)
    assert not failures
    return [request.prompt for request in requests.values()]


def shades(requests):
    return {name: [int(image[0, 0, 0]) for image in request.images] for name, request in requests.items()}
