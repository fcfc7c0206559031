"""From a path or a glob to the parts of a corpus."""

import os
import re
from dataclasses import replace

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from vlmtap.corpus import files
from vlmtap.corpus.kinds import EXPECTED, corpus_kind, folder_kind, refuse_saved_dataset
from vlmtap.corpus.layout import Origin
from vlmtap.corpus.parts import LOOSE, FilePart, FolderPart, Part, kind_of
from vlmtap.errors import UsageError

_GLOB = r"[*?\[]"
_BRACES = r"\{[^{}]*(,|\.\.)[^{}]*\}"
_NOTHING = "(?!)"
_MOSTLY_FLAT = 2000


def locate(source: str) -> tuple[list[Part], list[str]]:
    """The parts, and the manifests and archives that loose images were preferred to."""
    if files.is_url(source):
        raise UsageError(f"{source} is a URL; download it, or list image URLs in a text file and pass that")
    location = files.absolute(source)
    if files.is_file(location):
        name = location.rpartition("/")[2]
        refuse_saved_dataset(source, [name])
        if (kind := kind_of(name)) is None:
            raise UsageError(f"{source} has an unknown file extension; a corpus is {EXPECTED}")
        return [FilePart(kind, Origin(name, location))], []

    folder = _as_folder(source, location)
    kind, ignored = folder_kind(source, folder)
    if kind in LOOSE:
        return _split(replace(folder, kind=kind)), ignored
    names = sorted(name for name in folder.names() if corpus_kind(name) == kind)
    return [FilePart(kind, Origin(name, f"{folder.root}/{name}")) for name in names], []


def _as_folder(source: str, location: str) -> FolderPart:
    wildcard = _first_wildcard(location)
    if os.path.isdir(location) or (files.is_s3(location) and (not wildcard or any(files.children(location)))):
        return FolderPart(location)
    if not wildcard:
        raise UsageError(f"{source} does not exist")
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
        name for name in set(globs) - names if not re.search(_GLOB, name) and not _is_folder(f"{root}/{name}")
    }
    if absent:
        raise UsageError(f"{root}/{min(absent)} does not exist, and {source} names it")
    return folder


def _first_wildcard(location: str) -> re.Match[str] | None:
    """Braces in the name of a folder that exists are part of that name."""
    for found in re.finditer(f"{_GLOB}|{_BRACES}", location):
        folder = location[: found.end()] + location[found.end() :].partition("/")[0]
        if not (found[0].startswith("{") and _is_folder(folder)):
            return found
    return None


def _is_folder(location: str) -> bool:
    return any(files.children(location)) if files.is_s3(location) else os.path.isdir(location)


def _split(folder: FolderPart) -> list[Part]:
    """A part for each subfolder, so that they are listed in parallel."""
    subfolders, images = [], 0
    for name in files.children(folder.root) if folder.recursive else ():
        images += kind_of(name) == folder.kind
        if images == _MOSTLY_FLAT:
            return [folder]
        if name.endswith("/"):
            subfolders.append(name)
    if not subfolders:
        return [folder]
    return [replace(folder, recursive=False), *(replace(folder, prefix=name) for name in sorted(subfolders))]
