"""Reads and converts weights one file at a time, without running code from them."""

import pickle
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.errors import UsageError

Tensors = dict[str, torch.Tensor]
Rule = Callable[[str, torch.Tensor], Tensors]
"""Converts one named tensor into zero, one or several named tensors."""

# Older versions of transformers saved these buffers, which follow from the config.
BUFFERS = (".rotary_emb.inv_freq", ".position_ids")
_VOCABULARY = ("language_model.model.embed_tokens.weight", "language_model.lm_head.weight")


@dataclass(frozen=True)
class WeightShard:
    """The tensors of one weight file of a converted checkpoint."""

    tensors: Tensors
    same_as: Path | None = None
    """A safetensors file with exactly these tensors, to link to instead of copying."""


def read_tensors(path: Path) -> Tensors:
    try:
        if _is_safetensors(path):
            return load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
        tensors = None
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in tensors.items()
    ):
        raise UsageError(
            f"{path} is damaged, or holds more than named tensors; save a state dict as safetensors"
        )
    return tensors


def read_shapes(path: Path) -> dict[str, list[int]]:
    """Return each tensor's shape. Of a safetensors file, only the header is read."""
    if not _is_safetensors(path):
        return {name: list(tensor.shape) for name, tensor in read_tensors(path).items()}
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged ({error}); download or save it again") from error


def read_tensor(path: Path, name: str) -> torch.Tensor:
    if not _is_safetensors(path):
        return read_tensors(path)[name]
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def shard_path(source: ModelSource, name: str) -> Path:
    if (path := source.file(name)) is None:
        raise UsageError(f"{source.name!r} lacks {name}, which its index names; download it again")
    return path


def convert_shards(source: ModelSource, rule: Rule) -> Iterator[WeightShard]:
    for file_name in source.shard_names():
        path = shard_path(source, file_name)
        original = read_tensors(path)
        converted: Tensors = {}
        for name, tensor in original.items():
            if not name.endswith(BUFFERS):
                converted |= rule(name, tensor)
        same = converted.keys() == original.keys() and all(converted[n] is original[n] for n in original)
        yield WeightShard(converted, path if same and _is_safetensors(path) else None)


def read_shards(source: ModelSource) -> Iterator[WeightShard]:
    return convert_shards(source, lambda name, tensor: {name: tensor})


def decoder_tensor(name: str, tensor: torch.Tensor, vocab_size: int) -> Tensors:
    """Rename a language model's tensor for a vision-language model, and pad it to `vocab_size`."""
    name = f"language_model.{name}"
    if name in _VOCABULARY and len(tensor) < vocab_size:
        # The mean row's logit is the mean logit, so greedy decoding never picks an added token.
        mean = tensor.mean(dim=0, dtype=torch.float32).to(tensor.dtype)
        tensor = torch.cat([tensor, mean.expand(vocab_size - len(tensor), -1)])
    return {name: tensor}


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"
