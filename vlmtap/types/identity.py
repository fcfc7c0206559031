"""Whether two engines, or an engine and a store, have the same model."""

import json
from collections.abc import Iterator
from typing import Any

ModelFiles = dict[str, dict[str, str]]
"""The digest of each local file that can change the numbers, by the setting that names it and its name."""

_FIRST_ENGINE_ARGS = ("quantization", "quantization_config", "kv_cache_dtype", "disable_sliding_window")
# The settings that hold a folder's summary, or a file's digest. The list of files says more.
_SUMMARIES = {
    "model": ("revision",),
    "adapter": ("adapter", "adapter_revision"),
    "vision_tower": ("vision_tower",),
    "projector": ("projector",),
}


def changed_files(old: dict[str, str], new: dict[str, str]) -> Iterator[tuple[str, str]]:
    """The name of each file that differs, and how."""
    for name in sorted(old | new):
        if old.get(name) != new.get(name):
            yield name, "is new" if name not in old else "is missing" if name not in new else "has changed"


def compare(
    old: dict[str, Any], old_files: ModelFiles | None, new: dict[str, Any], new_files: ModelFiles | None
) -> tuple[list[str], list[tuple[str, Any, Any]]]:
    """How the model's files differ, and each other setting that does, with its old and new value."""
    old, new = json.loads(json.dumps([old, new]))  # as a store records them
    changes, old, new = _compare_files(old, old_files, new, new_files)
    return changes, [
        (name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)
    ]


def _compare_files(
    old: dict[str, Any], old_files: ModelFiles | None, new: dict[str, Any], new_files: ModelFiles | None
) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
    """How the files differ, and the settings that are left to compare."""
    if old_files is None or new_files is None:
        same_folder = str(old.get("model")).startswith("/") and old["model"] == new.get("model")
        changed = same_folder and old.get("revision") != new.get("revision")
        found = [f"config.json or a weight file in {old['model']} has changed"] if changed else []
        return found, _as_first_recorded(old), _as_first_recorded(new)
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


def always_recorded(name: str, value: object) -> bool:
    """Whether version 0.1, whose records list no model files, noted this engine argument."""
    return name in _FIRST_ENGINE_ARGS or (name, value) == ("load_format", "dummy")


def _as_first_recorded(settings: dict[str, Any]) -> dict[str, Any]:
    if "engine_args" not in settings:
        return settings
    args = {name: value for name, value in settings["engine_args"].items() if always_recorded(name, value)}
    return settings | {"engine_args": args}
