"""Ensures that a query is embedded by the same model, with the same settings, as the store's rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmtap.actors.planning.engine_args import CODE_ARGS, numeric_engine_args
from vlmtap.errors import UsageError
from vlmtap.taps.edits import named_tensors, tensor_digest
from vlmtap.taps.parser import parse_tap
from vlmtap.types.identity import ModelFiles, compare
from vlmtap.types.settings import EditSettings, EngineSettings, ModelSettings, take_settings

_NAMES = (*ModelSettings.model_fields, "engine_args")


def difference(
    store_settings: dict[str, Any],
    identity: dict[str, Any],
    store_files: ModelFiles | None = None,
    files: ModelFiles | None = None,
) -> str | None:
    """The first way in which an engine's identity is not the store's, such as `dtype 'a', not 'b'`."""
    of_model = {name: value for name, value in store_settings.items() if name in _NAMES or name in identity}
    changes, settings = compare(of_model, store_files, identity, files)
    found = [f"another model than the store's: {change}" for change in changes]
    found += [f"{name} {own!r}, not the store's {stored!r}" for name, stored, own in settings]
    return next(iter(found), None)


def head_difference(
    store_settings: dict[str, Any], tap: str, digests: Mapping[str, str], clamp_digests: Mapping[str, str]
) -> str | None:
    """Describe how a head of the tap or of the edits differs between the engine's digests and the store."""
    tapped = {name: store_settings.get("heads", {}).get(name) for name in parse_tap(tap).heads}
    pairs = [(name, stored, digests.get(name)) for name, stored in tapped.items()]
    clamped = store_settings.get("clamped_heads", {})
    pairs += [(name, stored, clamp_digests.get(name)) for name, stored in clamped.items()]
    for name, stored, own in pairs:
        if own is None:
            return f"no head {name!r} that can be held against the store's"
        if own != stored:
            return f"another head {name!r} than the store's"
    return None


def store_editing(store_settings: dict[str, Any], files: Mapping[str, Any]) -> EditSettings:
    """Rebuild the store's edits. It keeps only digests of their tensors, so `files` must supply those."""
    edits = take_settings(EditSettings, {"edits": store_settings.get("edits", ())}).edits
    tensors = named_tensors(edits, files)
    for name, digest in store_settings.get("tensors", {}).items():
        if name not in tensors:
            raise UsageError(f"the store's edits use a tensor; name it again with --tensor {name}=FILE")
        if tensor_digest(tensors[name]) != digest:
            raise UsageError(f"the tensor {name} is not the store's; give the file that made the store")
    return EditSettings(edits=edits, tensors=tensors)


def engine_settings(store_settings: dict[str, Any], flags: dict[str, Any]) -> EngineSettings:
    # Only these come from the store: one that somebody else wrote must not switch on remote code.
    values: dict[str, Any] = {
        name: store_settings[name]
        for name in ("model", "revision", "dtype", "processor_args", "white_level", "unverified")
        if name in store_settings
    }
    if Path(values.get("model", "")).is_absolute():
        values["revision"] = None  # A folder's revision is only a digest of its files.
    if "adapter" in store_settings:  # A flag says where it has moved.
        values["adapter"] = flags.get("adapter", store_settings["adapter"])
    if "projector" in store_settings and "projector" not in flags:
        raise UsageError("the store was made with a projector file; name it again with --projector")
    stored_args = numeric_engine_args(store_settings.get("engine_args", {}))
    engine_args = {name: value for name, value in stored_args.items() if name not in CODE_ARGS}
    engine_args |= flags.get("engine_args", {})
    return take_settings(EngineSettings, {**flags, **values, "engine_args": engine_args})
