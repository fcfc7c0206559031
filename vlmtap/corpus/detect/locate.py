"""Expands a path or a glob into the parts of a corpus."""

import re
from dataclasses import dataclass, field, replace

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from vlmtap.corpus.detect.folder_kinds import (
    EXPECTED,
    corpus_kind,
    first_names,
    folder_kind,
    refuse_saved_dataset,
)
from vlmtap.corpus.file_types import LOOSE, kind_of, may_have_pages
from vlmtap.corpus.readers.parts import CorpusPart, FilePart, FolderPart
from vlmtap.corpus.rows.layout import Origin
from vlmtap.corpus.skipped import Skipped
from vlmtap.errors import UsageError
from vlmtap.io import locations
from vlmtap.io.documents import split_page
from vlmtap.store.format.manifest import MANIFEST

_GLOB = r"[*?\[]"
_BRACES = r"\{[^{}]*(,|\.\.)[^{}]*\}"
_NOTHING = "(?!)"
_MOSTLY_FLAT = 2000


@dataclass(frozen=True)
class CorpusFiles:
    """The files that a path or a glob refers to, split into parts."""

    parts: list[CorpusPart]
    root: str = ""
    others: tuple[str, ...] = ()
    """Manifests and archives below `root` that are not read, because `parts` were preferred."""
    skipped: Skipped = field(default_factory=Skipped)
    """The files that belong to no part."""
    documents: tuple[str, ...] = ()
    """The PDFs and TIFFs among the first loose files."""


def locate(source: str) -> CorpusFiles:
    if locations.is_url(source):
        raise UsageError(f"{source} is a URL; download it, or list image URLs in a text file and pass that")
    location = locations.absolute(source)
    if locations.is_file(location):
        name = location.rpartition("/")[2]
        refuse_saved_dataset(source, [name])
        if (kind := kind_of(name)) is None:
            raise UsageError(f"{source} has an unknown file extension; a corpus is {EXPECTED}")
        return CorpusFiles([FilePart(kind, Origin(name, location))])

    folder = _as_folder(source, location)
    first = first_names(folder)
    kind, others = folder_kind(source, folder, first)
    if kind in LOOSE:
        parts = _split(replace(folder, kind=kind))
        return CorpusFiles(parts, folder.root, tuple(others), documents=tuple(filter(may_have_pages, first)))
    found = CorpusFiles([], folder.root, tuple(others))
    names = sorted(folder.names())
    is_store = MANIFEST in names  # A store's index and list of errors are not reported as skipped.
    for name in names:
        if corpus_kind(name) == kind:
            found.parts.append(FilePart(kind, Origin(name, f"{folder.root}/{name}")))
        elif not is_store:
            found.skipped.add_file(name)
    return found


def _as_folder(source: str, location: str) -> FolderPart:
    wildcard = _first_wildcard(location)
    if locations.is_folder(location):
        return FolderPart(location)
    if not wildcard:
        if (page := split_page(source)[1]) is not None:
            raise UsageError(f"{source} names a page; give the file alone, and add --pages {page}")
        hint = "; a private or gated data set needs HF_TOKEN" * location.startswith("hf://")
        raise UsageError(f"{source} does not exist{hint}")
    root = location[: wildcard.start()].rpartition("/")[0]
    glob = location[len(root) + 1 :]
    try:
        globs = list(braceexpand(glob, escape=False)) if re.search(_BRACES, glob) else [glob]
        names = frozenset(name for name in globs if kind_of(name) and not re.search(_GLOB, name))
        # What is neither a file's name nor a glob is a folder, as in {train,val}.
        others = [name if re.search(_GLOB, name) else f"{name}/**" for name in globs if name not in names]
        pattern = "|".join(map(glob_translate, others)) or _NOTHING
    except ValueError as error:
        raise UsageError(f"{source}: {error}") from None
    recursive = any("/" in name or "**" in name for name in (*names, *others))
    folder = FolderPart(root, recursive=recursive, pattern=pattern, named=names)
    absent = names.difference(folder.names()) if names else set()
    absent |= {
        name
        for name in set(globs) - names
        if not re.search(_GLOB, name) and not locations.is_folder(f"{root}/{name}")
    }
    if absent:
        raise UsageError(f"{root}/{min(absent)} does not exist, and {source} names it")
    return folder


def _first_wildcard(location: str) -> re.Match[str] | None:
    """Find the first glob or brace pattern. Braces in the name of an existing folder are literal."""
    for found in re.finditer(f"{_GLOB}|{_BRACES}", location):
        folder = location[: found.end()] + location[found.end() :].partition("/")[0]
        if not (found[0].startswith("{") and locations.is_folder(folder)):
            return found
    return None


def _split(folder: FolderPart) -> list[CorpusPart]:
    """Split a folder into a part for each subfolder, so that they are listed in parallel."""
    subfolders, images = [], 0
    for name, _ in locations.children(folder.root) if folder.recursive else ():
        images += kind_of(name) == folder.kind
        if images == _MOSTLY_FLAT:
            return [folder]
        if name.endswith("/"):
            subfolders.append(name)
    if not subfolders:
        return [folder]
    return [replace(folder, recursive=False), *(replace(folder, prefix=name) for name in sorted(subfolders))]
