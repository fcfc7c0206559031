"""Checks whether the files that a manifest names exist, and looks for them in the usual places."""

import posixpath
import re
from collections.abc import Sequence

from vlmtap.corpus.file_types import kind_of, without_caption_number
from vlmtap.corpus.readers.sample import CorpusSample
from vlmtap.corpus.readers.zips import open_zipped_files
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.io import locations
from vlmtap.io.documents import split_page

_PROBES = 16


def missing_file(layout: CorpusLayout, sample: CorpusSample, origins: Sequence[Origin]) -> str | None:
    """Try some of the sample's paths. If none exists, return one of them as an example."""
    roots = list(dict.fromkeys(map(layout.root, origins)))
    paths = _probes(layout, sample)
    if not paths or any(_holds_any(root, paths) for root in roots):
        return None
    return locations.resolve(roots[0], paths[0])


def coco_root(layout: CorpusLayout, sample: CorpusSample, origin: Origin) -> str | None:
    """Find COCO's image folder, such as `val2017/` for `annotations/captions_val2017.json`."""
    split = re.search(r"_([a-z]+\d{4})\.json$", origin.name)
    if not split or layout.settings.image_root:
        return None
    folder = posixpath.dirname(origin.location)
    roots = (f"{parent}/{split[1]}" for parent in (folder, posixpath.dirname(folder)))
    return next((root for root in roots if _holds_any(root, _probes(layout, sample))), None)


def archives_with_images(layout: CorpusLayout, sample: CorpusSample, origin: Origin) -> tuple[str, ...]:
    """Return the zip archives in a manifest's image folder, if they hold its images."""
    root = layout.root(origin)
    if locations.is_folder(root):
        found = [f"{root}/{name}" for name, _ in locations.children(root)]
    else:
        found = [root] if locations.is_file(root) else []
    archives = tuple(sorted(location for location in found if kind_of(location) == "zip"))
    with open_zipped_files(archives) as zipped:
        paths = (locations.resolve(root, path) for path in _probes(layout, sample))
        return archives if any(path in zipped for path in paths) else ()


def _probes(layout: CorpusLayout, sample: CorpusSample) -> list[str]:
    if not layout.columns.by_path:
        return []
    rows = [row for row in sample.rows if row.get(layout.columns.media[0]) not in (None, "")]
    rows = rows[:_PROBES] + rows[_PROBES :: len(rows) // _PROBES + 1]
    return [path for row in rows for path in _paths(layout, row)[:1]]


def _paths(layout: CorpusLayout, row: dict[str, object]) -> list[str]:
    value = layout.columns.media_value(row)
    paths = [
        item.strip() for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)
    ]
    if layout.columns.image_template:
        paths = [without_caption_number(path) for path in paths]
    return [split_page(path)[0] for path in paths if path and not path.startswith("[[")]


def _holds_any(root: str, paths: list[str]) -> bool:
    found = [locations.resolve(root, path) for path in paths]
    return any(map(locations.is_url, found)) or any(map(locations.is_file, found))
