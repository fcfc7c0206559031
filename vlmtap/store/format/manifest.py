"""`_vlmtap.json`: what a store holds, and the settings that made it."""

import base64
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa

from vlmtap.errors import StoreError, UsageError
from vlmtap.store.backends.base import Location
from vlmtap.store.format.old_defaults import explain_old_default
from vlmtap.types.catalog import RESERVED_COLUMNS
from vlmtap.types.identity import ModelFiles, compare
from vlmtap.types.record import Column

MANIFEST = "_vlmtap.json"
FORMAT_VERSION = 2
"""The newest version that can be read. Version 2 adds compact columns, and only a store with one has it."""
VIDEO = "video"
"""The setting that a store of videos has. Its shards then hold each frame's time."""


@dataclass(frozen=True)
class Manifest:
    settings: dict[str, Any]
    """Whatever changes the numbers. A resumed job must bring the same."""
    columns: tuple[Column, ...]
    meta_type: pa.StructType | None = None
    """The type of `meta`, which holds the corpus's own columns."""
    versions: dict[str, Any] = field(default_factory=dict)
    """The versions of the first job's libraries. A resumed job may have others."""
    model_files: ModelFiles | None = None
    """The digests of a local model's files. None in the earliest stores, which did not list them."""
    branch: str | None = None
    """The revision that the first job asked for, which may have moved since."""
    added: tuple[str, ...] = ()
    """The folders in `_added/`, which hold taps that were added later."""
    architecture: dict[str, int] | None = None
    """The model's `decoder_blocks` and `deepstack_blocks`. None in a store that did not record them."""

    def __post_init__(self) -> None:
        if self.meta_type is not None and not self.meta_type.num_fields:
            object.__setattr__(self, "meta_type", None)  # Parquet has no empty struct
        taken = {*RESERVED_COLUMNS, *["frame_times"] * (VIDEO in self.settings)}
        for column in self.columns:
            if column.name.lower() in taken:  # SQL readers ignore case
                raise UsageError(f"the store has another column called {column.name!r}; rename that tap")
            taken.add(column.name.lower())

    @property
    def meta_columns(self) -> dict[str, str]:
        return {item.name: str(item.type) for item in self.meta_type or ()}

    @property
    def format_version(self) -> int:
        return 2 if any(column.compact for column in self.columns) else 1

    def to_json(self) -> bytes:
        meta_schema = pa.schema(list(self.meta_type or ())).serialize()
        content = {
            "format_version": self.format_version,
            "settings": self.settings,
            "columns": [asdict(column) for column in self.columns],
            "meta_schema": base64.b64encode(meta_schema).decode(),
            "versions": self.versions,
            "model_files": self.model_files,
            "branch": self.branch,
            "added": self.added,
            "architecture": self.architecture,
        }
        return json.dumps(content, indent=2).encode() + b"\n"

    def differences(self, stored: "Manifest") -> list[str]:
        """Lists the reasons why a job with this manifest may not add to a store that has `stored`."""
        files, settings = self._compare(stored)
        return [*files, *(text for setting in settings for text in _differences(*setting))]

    def explanations(self, stored: "Manifest") -> list[str]:
        """Explains the differences that come from a changed default, with the remedy for each."""
        files, settings = self._compare(stored)
        if files or any(name == "model" for name, _, _ in settings):
            return []  # Another model explains any of them.
        return [text for setting in settings if (text := explain_old_default(*setting))]

    def _compare(self, stored: "Manifest") -> tuple[list[str], list[tuple[str, Any, Any]]]:
        return compare(stored._comparable(), stored.model_files, self._comparable(), self.model_files)

    def _comparable(self) -> dict[str, Any]:
        columns = {column.name: f"{column.tap} ({column.width} x {column.dtype})" for column in self.columns}
        return {**self.settings, "column": columns, "corpus column": self.meta_columns}


def _differences(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(f"{path} {key}", old.get(key), new.get(key))
    elif old != new:
        was, now = ("absent" if value is None else repr(value) for value in (old, new))
        yield f"{path} was {was}, now {now}"


def read_manifest(location: Location) -> Manifest | None:
    try:
        content = json.loads(location.read(MANIFEST))
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{location.url} has store format {version}, and this vlmtap reads up to {FORMAT_VERSION}; "
                "upgrade vlmtap"
            )
        meta_schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(content["meta_schema"])))
        columns = tuple(Column(**column) for column in content["columns"])
        return Manifest(
            content["settings"],
            columns,
            pa.struct(list(meta_schema)),
            content["versions"],
            content.get("model_files"),
            content.get("branch"),
            tuple(content.get("added", ())),
            content.get("architecture"),
        )
    except FileNotFoundError:
        return None
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise StoreError(f"{location.url}/{MANIFEST} is damaged ({error!r}); restore it") from error
