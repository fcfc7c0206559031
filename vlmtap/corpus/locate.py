"""From a path or a glob to the parts of a corpus."""

import os
import re
from collections import Counter
from itertools import islice

from fsspec.utils import glob_translate

from vlmtap.corpus import files
from vlmtap.corpus.layout import Origin
from vlmtap.corpus.parts import FilePart, FolderPart, Part, kind_of
from vlmtap.errors import UsageError

_PEEK = 2000
_EXPECTED = "images, tar or zip archives, or Parquet, JSON, JSONL, CSV, TSV or text files"


def locate(source: str) -> list[Part]:
    if files.is_url(source):
        raise UsageError(f"{source} is a URL; download it, or list image URLs in a text file and pass that")
    location = files.absolute(source)
    if files.is_file(location):
        name = location.rpartition("/")[2]
        if (kind := kind_of(name)) is None:
            raise UsageError(f"{source} has an unknown file extension; a corpus is {_EXPECTED}")
        return [FilePart(kind, Origin(name, location))]

    folder = _as_folder(source, location)
    kind = _folder_kind(source, folder)
    if kind == "images":
        return _split(folder)
    names = sorted(name for name in folder.names() if _corpus_kind(name) == kind)
    return [FilePart(kind, Origin(name, f"{folder.root}/{name}")) for name in names]


def _as_folder(source: str, location: str) -> FolderPart:
    wildcard = re.search(r"[*?\[]", location)
    if os.path.isdir(location) or (files.is_s3(location) and (not wildcard or any(files.children(location)))):
        return FolderPart(location)
    if not wildcard:
        raise UsageError(f"{source} does not exist")
    root = location[: wildcard.start()].rpartition("/")[0]
    glob = location[len(root) + 1 :]
    try:
        return FolderPart(root, recursive="/" in glob or "**" in glob, pattern=glob_translate(glob))
    except ValueError as error:
        raise UsageError(f"{source}: {error}") from None


def _corpus_kind(name: str) -> str | None:
    """`_errors/` and `_metadata.json` describe a corpus, but `_DSC0001.jpg` is a photo."""
    kind = kind_of(name)
    return kind if kind == "images" or not re.search("(^|/)_", name) else None


def _folder_kind(source: str, folder: FolderPart) -> str:
    found = list(islice(((kind, name) for name in folder.names() if (kind := _corpus_kind(name))), _PEEK))
    if not found:
        raise UsageError(f"{source} holds no {_EXPECTED}")
    # img2dataset writes a Parquet file of metadata beside each tar, and a store may lie among its photos.
    tars = {name.removesuffix(".tar") for kind, name in found if kind == "tar"}
    found = [
        (kind, name) for kind, name in found if kind != "parquet" or name.removesuffix(".parquet") not in tars
    ]
    counts = Counter(kind for kind, _ in found)
    shards = sum(bool(re.search(r"(^|/)part-[0-9a-f]{8,}\.parquet$", name)) for _, name in found)
    if counts["images"] > counts["tar"] + counts["zip"] + counts["parquet"] - shards:
        return "images"
    for tier in (("images", "tar", "zip", "parquet"), ("json", "csv")):
        kinds = [kind for kind in tier if counts[kind]]
        if len(kinds) > 1:
            examples = ", ".join(next(name for other, name in found if other == kind) for kind in kinds)
            raise UsageError(
                f"{source} holds several kinds of corpus ({examples}); name a file, or use a glob"
            )
        if kinds:
            return kinds[0]
    if not folder.pattern:
        raise UsageError(f"{source} holds no images; if {found[0][1]} lists them, pass that file")
    return "txt"


def _split(folder: FolderPart) -> list[Part]:
    """A part for each subfolder, so that they are listed in parallel."""
    children = list(islice(files.children(folder.root), _PEEK)) if folder.recursive else []
    subfolders = sorted(name for name in children if name.endswith("/"))
    if not subfolders or len(children) == _PEEK:
        return [folder]
    top = FolderPart(folder.root, recursive=False, pattern=folder.pattern)
    return [top, *(FolderPart(folder.root, prefix, pattern=folder.pattern) for prefix in subfolders)]
