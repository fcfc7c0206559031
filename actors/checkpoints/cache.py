"""The cache of converted checkpoints.

A folder is filled in two steps, first the metadata and then the weights. Each is locked and atomic.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock
from huggingface_hub.constants import HF_ASSETS_CACHE
from safetensors.torch import save_file

from vlmtap.actors.checkpoints.weight_files import WeightShard
from vlmtap.errors import VlmtapError

# Raise this when a conversion's output changes, so that old folders are not used.
_FORMAT = 2
_INDEX = "model.safetensors.index.json"


class MetadataWriter(Protocol):
    def write_metadata(self, folder: Path) -> None:
        """Save the small files, such as the config, the generation config and the processor."""


class Conversion(MetadataWriter, Protocol):
    """Describes how to convert a checkpoint. It is picklable, so each node can fill its own cache."""

    def shards(self, config: dict[str, Any]) -> Iterator[WeightShard]:
        """Yield the converted weights, for the config that `write_metadata` saved."""


def cache_root() -> Path:
    return Path(os.environ.get("VLMTAP_CACHE") or Path(HF_ASSETS_CACHE, "vlmtap")).expanduser().absolute()


def cache_folder(*inputs: object) -> Path:
    return cache_root() / hashlib.sha256(json.dumps([_FORMAT, *inputs]).encode()).hexdigest()[:24]


def write_metadata(conversion: MetadataWriter, folder: Path, check_sources: Callable[[], None]) -> None:
    if folder.exists():
        return
    with _staging(folder) as staging:
        if not folder.exists():
            conversion.write_metadata(staging)
            check_sources()
            staging.rename(folder)


def write_weights(conversion: Conversion, folder: Path, check_sources: Callable[[], None]) -> None:
    if _has_weights(folder):
        return
    with _staging(folder) as staging:
        if _has_weights(folder):
            return
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(conversion.shards(json.loads((folder / "config.json").read_bytes()))):
            path = staging / f"model-{number:05}.safetensors"
            if shard.same_as is not None:
                path.symlink_to(shard.same_as)
            elif shard.tensors:
                # Clones, because safetensors refuses tensors that share memory.
                tensors = {name: tensor.contiguous().clone() for name, tensor in shard.tensors.items()}
                save_file(tensors, path, metadata={"format": "pt"})
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            weight_map |= dict.fromkeys(shard.tensors, path.name)
        check_sources()  # The folder's name is a hash of the sources as they were before converting.
        (staging / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        # The index goes last: it marks the folder as complete.
        for name in [*set(weight_map.values()), _INDEX]:
            (staging / name).replace(folder / name)


def _has_weights(folder: Path) -> bool:
    if not (folder / _INDEX).exists():
        return False
    # Links dangle once the hub's cache has been cleared.
    names = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    return all((folder / name).exists() for name in names)


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Lock `folder`, and yield an empty temporary folder beside it."""
    staging = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise VlmtapError(
            f"cannot convert the checkpoint into {folder} (VLMTAP_CACHE moves it): {error}"
        ) from error
