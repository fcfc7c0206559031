"""Compares the model of an engine with that of another engine or of a store."""

import json
from collections.abc import Iterator
from typing import Any

ModelFiles = dict[str, dict[str, str]]
"""The digest of each local file that can change the numbers, by the setting that names it and its name."""

# These settings only summarise local files. Where both sides list the files, the lists are compared instead.
_SUMMARIES = {
    "model": ("revision",),
    "adapter": ("adapter", "adapter_revision"),
    "vision_tower": ("vision_tower",),
    "projector": ("projector",),
}


def changed_files(old: dict[str, str], new: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yields the name of each file that differs, and how it differs."""
    for name in sorted(old | new):
        if old.get(name) != new.get(name):
            yield name, "is new" if name not in old else "is missing" if name not in new else "has changed"


def compare(
    old: dict[str, Any], old_files: ModelFiles | None, new: dict[str, Any], new_files: ModelFiles | None
) -> tuple[list[str], list[tuple[str, Any, Any]]]:
    """Returns how the model's files differ, and each other changed setting with its old and new value."""
    old, new = json.loads(json.dumps([old, new]))  # as a store records them
    changes, old, new = _compare_files(old, old_files, new, new_files)
    return changes, [
        (name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)
    ]


def _compare_files(
    old: dict[str, Any], old_files: ModelFiles | None, new: dict[str, Any], new_files: ModelFiles | None
) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
    """Returns how the files differ, and the old and new settings that are left to compare."""
    if old_files is None:
        # Nothing shows that a local folder still holds the model that made such a store.
        folders = [name.replace("_", " ") for name in ("model", "vision_tower") if name in (new_files or {})]
        return (
            [f"the store does not list its {name}'s files, so they cannot be checked" for name in folders],
            old,
            new,
        )
    new_files = new_files or {}
    changes: list[str] = []
    settled: set[str] = set()
    for setting in sorted(old_files.keys() & new_files.keys()):
        was, now = old_files[setting], new_files[setting]
        if setting == "model" and old.get("model") != new.get("model"):
            continue
        if setting == "projector":  # Its name is the user's to choose.
            was = dict(zip(now, was.values(), strict=True))
        owner = setting.replace("_", " ")
        changes += [f"the {owner}'s file {name} {how}" for name, how in changed_files(was, now)]
        settled.update(_SUMMARIES.get(setting, ()))
    old, new = ({name: value for name, value in one.items() if name not in settled} for one in (old, new))
    return changes, old, new
