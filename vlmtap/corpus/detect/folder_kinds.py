"""Detects which kind of corpus a folder holds, from its first files."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from vlmtap.corpus.columns.roles import KEY
from vlmtap.corpus.columns.value_kinds import holding_images
from vlmtap.corpus.file_types import LOOSE, MANIFEST_KINDS, is_pdf_name, kind_of
from vlmtap.corpus.readers.arrow import sample_parquet
from vlmtap.corpus.readers.parts import FilePart, FolderPart
from vlmtap.corpus.readers.sample import sample_tables
from vlmtap.corpus.rows.layout import Origin
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.errors import UsageError

EXPECTED = "images, PDFs, videos, tar or zip archives, or Parquet, JSON, JSONL, CSV, TSV or text files"

_PEEK = 2000
_CONTAINERS = ("tar", "zip", "parquet")
_MOST_ILLUSTRATIONS = 50
_SAVED_DATASET = re.compile(r"(^|/)(data-\d+-of-\d+|dataset)\.arrow$")
_BOOKKEEPING = "_stats.json"


def corpus_kind(name: str) -> str | None:
    """Return a file's kind, or None if it only describes a corpus, as `_metadata.json` does.

    Images and videos may start with an underscore too, as `_DSC0001.jpg` does.
    """
    kind = kind_of(name)
    return kind if kind in LOOSE or not re.search("(^|/)_", name) else None


def refuse_saved_dataset(source: str, names: Iterable[str]) -> None:
    if any(map(_SAVED_DATASET.search, names)):
        raise UsageError(
            f"{source} is a Hugging Face dataset from save_to_disk; in Python, give "
            "datasets.load_from_disk(FOLDER) to vlmtap.extract, or write it out with its to_parquet"
        )


def first_names(folder: FolderPart) -> list[str]:
    """Return the first names that indicate the folder's kind."""
    return list(islice(_relevant_names(folder), _PEEK))


def folder_kind(source: str, folder: FolderPart, names: list[str]) -> tuple[str, list[str]]:
    """Return the folder's kind, and files that may be another corpus, such as a manifest among images."""
    found = [(kind, name) for name in names if (kind := corpus_kind(name))]
    found = _without_stray_pdfs(_without_companions(found, len(names) == _PEEK))
    counts = Counter(kind for kind, _ in found)
    if not any(counts[kind] for kind in _CONTAINERS) and counts["images"] <= _MOST_ILLUSTRATIONS:
        refuse_saved_dataset(source, names)
    if not found:
        raise UsageError(f"{source} holds no {EXPECTED}")
    # Ignore a store's shards, since a store may lie in the folder of its photos.
    containers = [(kind, name) for kind, name in found if kind in _CONTAINERS and not _is_shard(name)]
    if counts["images"] > len(containers):
        images = [name for kind, name in found if kind == "images"]
        for kind, name in containers if len(images) <= _MOST_ILLUSTRATIONS else ():
            if _holds_other_images(kind, f"{folder.root}/{name}", images):
                raise _several_kinds(source, [images[0], name])
        stems = {_stem(name) for name in images}
        others = [name for kind, name in found if kind in MANIFEST_KINDS and _stem(name) not in stems]
        others += [name for kind, name in found if kind == "videos"]
        return "images", [name for _, name in containers] + [
            name for name in others if not name.endswith(_BOOKKEEPING)
        ]
    stem = next((_stem(name) for kind, name in found if kind == "videos"), None)
    if stem and not (containers or counts["csv"]) and {f"{stem}.json", f"{stem}.info.json"} & set(names):
        return "videos", []  # Each video has a JSON sidecar.
    # A manifest beside videos is the corpus, since it may hold a question for each.
    for tier in (("images", *_CONTAINERS), MANIFEST_KINDS, ("videos",)):
        kinds = [kind for kind in tier if counts[kind]]
        if len(kinds) > 1:
            raise _several_kinds(
                source, [next(name for other, name in found if other == kind) for kind in kinds]
            )
        if kinds:
            manifests = [name for kind, name in found if kind in MANIFEST_KINDS and kinds[0] != kind]
            return kinds[0], [name for name in manifests if not name.endswith(_BOOKKEEPING)]
    if not folder.pattern:
        raise UsageError(f"{source} holds no images; if {found[0][1]} lists them, pass that file")
    return "txt", []


def _relevant_names(folder: FolderPart) -> Iterator[str]:
    """Yield the names that indicate the folder's kind.

    Only the first video is included, so that many videos cannot hide images or a manifest after them.
    """
    videos = 0
    for name in folder.names():
        videos += (kind := corpus_kind(name)) == "videos"
        if (kind and (kind != "videos" or videos == 1)) or _SAVED_DATASET.search(name):
            yield name


def _without_stray_pdfs(found: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Drop the PDFs that only describe another corpus, as a paper beside its Parquet files does."""
    stems = {_stem(name) for _, name in found if is_pdf_name(name)}
    others = [(kind, name) for kind, name in found if not is_pdf_name(name)]
    rivals = [
        kind
        for kind, name in others
        if kind not in ("images", "txt")
        and not (kind == "json" and _stem(name) in stems)
        and not _is_shard(name)
    ]
    return others if rivals and ("videos" in rivals or len(stems) <= len(rivals)) else found


def _is_shard(name: str) -> bool:
    return re.search(r"(^|/)part-[0-9a-f]{8,}\.parquet$", name) is not None


def _without_companions(found: list[tuple[str, str]], cut_off: bool) -> list[tuple[str, str]]:
    """Drop the Parquet file of metadata that img2dataset writes beside each tar or folder of images."""
    shards = {name.removesuffix(".tar") for kind, name in found if kind == "tar"}
    shards |= {posixpath.dirname(name) for kind, name in found if kind == "images"}
    kept = [
        (kind, name)
        for kind, name in found
        if kind != "parquet" or name.removesuffix(".parquet") not in shards
    ]
    # If the listing was cut off, the last Parquet file's tar may be just past the end.
    return kept[:-1] if cut_off and kept[-1][0] == "parquet" else kept


def _holds_other_images(kind: str, location: str, images: list[str]) -> bool:
    """Whether an archive or a Parquet file holds other images than the few loose ones beside it.

    If so, the loose ones may only illustrate a README. If it is their backup, they are the corpus.
    """
    with suppress(UsageError):
        if kind == "parquet":
            sample = sample_tables(location, [(sample_parquet(location), Origin("", ""))])
            return bool(holding_images(sample.values))
        entries = FilePart(kind, Origin("", location)).first_entries(CorpusSettings())
        loose = {posixpath.basename(name).partition(".")[0] for name in images}
        return any(posixpath.basename(entry.values[KEY]).partition(".")[0] not in loose for entry in entries)
    return False


def _several_kinds(source: str, examples: list[str]) -> UsageError:
    return UsageError(
        f"{source} holds several kinds of corpus ({', '.join(examples)}); "
        "name a file or a subfolder, or use a glob"
    )


def _stem(name: str) -> str:
    return name.rpartition(".")[0]
