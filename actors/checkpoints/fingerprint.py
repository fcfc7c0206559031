"""Fingerprints the local files that can change a model's numbers, so that a change is noticed."""

import glob
import hashlib
import logging
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from blake3 import blake3

from vlmtap.actors.checkpoints.cache import cache_root
from vlmtap.actors.checkpoints.lora.adapter import SIDE_FILES, WEIGHT_FILES
from vlmtap.actors.checkpoints.source import ADAPTER_CONFIG, ModelSource
from vlmtap.errors import UsageError
from vlmtap.types.identity import changed_files

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "tokenizer.model"),
)
QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")

_TOWER_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
_MODEL_FILES = (
    *("config.json", "generation_config.json", "params.json", "*quant*_config.json"),
    *(*PROCESSOR_FILES, *TEMPLATE_FILES, "additional_chat_templates/*.jinja"),
    *(*TOKENIZER_FILES, "*.model", "*.tiktoken", "tokenizer.model.v*"),
)
_TRAINING_STATE = ("optimizer*", "scheduler*", "scaler*", "rng_state*", "training_args*")

# The kinds of weight file that vLLM looks for, by load_format. It loads the first kind that it finds.
_ANY_WEIGHTS = ("consolidated*.safetensors", "*.safetensors", "*.bin", "*.pt")
_WEIGHTS = {
    "auto": _ANY_WEIGHTS,
    "mistral": _ANY_WEIGHTS,
    "pt": ("*.pt",),
    "npcache": ("*.bin", "*.pt"),
}
_INDEXES = {"*.safetensors": "model.safetensors.index.json", "*.bin": "pytorch_model.bin.index.json"}
_CONVERTED_WEIGHTS = ("model.safetensors", "pytorch_model.bin")

_FILES_AT_ONCE = 16
_REMEMBERED_BYTES = 1 << 24
_ANNOUNCED_BYTES = 10**9
_CLOCK_TICK_NS = 2 * 10**9
"""On the coarsest file systems, two writes this far apart can leave the same times."""
_DIGEST_LENGTH = 64

# Digests in memory, for a machine whose cache cannot be written.
_known: dict[str, str] = {}


@dataclass(frozen=True)
class FileFingerprint:
    """The files of one folder that match `patterns`, and the weights that are loaded from it."""

    folder: Path
    patterns: tuple[str, ...]
    weights: tuple[str, ...] = ()
    """Patterns of weight files. Only the first pattern that matches a file counts."""
    digests: dict[str, str] = field(default_factory=dict)

    def read(self) -> Self:
        return replace(
            self, digests=file_digests(self.folder, self._matches(self.patterns) | self._weights())
        )

    def check_unchanged(self) -> None:
        for name, how in changed_files(self.digests, self.read().digests):
            if name in self.digests and (self.folder / name).exists():
                how = "differs from the file that the run started with, so it was replaced or is damaged"
            else:
                how += " since the run started"
            raise UsageError(
                f"{self.folder / name} {how}; restore the model, or start anew with another output"
            )

    def _weights(self) -> set[str]:
        for pattern in self.weights:
            found = {
                name for name in self._matches([pattern]) if not any(map(Path(name).match, _TRAINING_STATE))
            }
            index = _INDEXES.get(pattern, f"{pattern}.index.json")
            if "*" in pattern and not found:
                continue
            if listed := ModelSource(str(self.folder), None).json(index).get("weight_map"):
                shards = {name for name in listed.values() if (self.folder / name).is_file()}
                # vLLM heeds only an index of safetensors, and transformers prefers a single file to any.
                unlisted = found if pattern == "*.bin" else found & {"model.safetensors"}
                return {index, *shards, *unlisted}
            if found:
                return found
        return set()

    def _matches(self, patterns: Iterable[str]) -> set[str]:
        # Unlike Path.glob, this skips what copying leaves behind, such as `._model.safetensors`.
        names = (name for pattern in patterns for name in glob.glob(pattern, root_dir=self.folder))
        return {name for name in names if (self.folder / name).is_file()}


def model_files(folder: str, *, converted: bool, load_format: str) -> FileFingerprint:
    weights = _CONVERTED_WEIGHTS if converted else _WEIGHTS.get(load_format, _ANY_WEIGHTS[1:])
    configs = map(ModelSource(folder, None).json, (*_TOWER_FILES, "tokenizer_config.json"))
    code = ("*.py",) if not converted and any("auto_map" in config for config in configs) else ()
    return FileFingerprint(
        Path(folder), (*_MODEL_FILES, *code), () if load_format == "dummy" else weights
    ).read()


def fetch_optional_files(source: ModelSource) -> None:
    """Downloads the optional files or fails, since transformers would silently use its defaults."""
    tokenizer = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
    for name in ("generation_config.json", *PROCESSOR_FILES, *TEMPLATE_FILES, *tokenizer):
        source.file(name)


def loaded_weights(folder: str) -> list[Path]:
    """The files that vLLM or transformers would take the weights from."""
    names = FileFingerprint(Path(folder), (), ("*.safetensors", "*.bin"))._weights()
    return [Path(folder, name) for name in sorted(names) if not name.endswith(".index.json")]


def tower_files(folder: str) -> FileFingerprint:
    return FileFingerprint(Path(folder), _TOWER_FILES, _CONVERTED_WEIGHTS).read()


def adapter_files(folder: str) -> FileFingerprint:
    patterns = (ADAPTER_CONFIG, *SIDE_FILES, *PROCESSOR_FILES, *TEMPLATE_FILES, *TOKENIZER_FILES)
    return FileFingerprint(Path(folder), patterns, WEIGHT_FILES).read()


def single_file(path: Path) -> FileFingerprint:
    return FileFingerprint(path.parent, (glob.escape(path.name),)).read()


def argument_files(engine_args: dict[str, Any]) -> dict[str, FileFingerprint]:
    """The local files that engine arguments name, by argument."""
    paths = {}
    if (folder := engine_args.get("generation_config", "auto")) not in ("auto", "vllm"):
        paths["generation_config"] = Path(str(folder), "generation_config.json")
    if scales := engine_args.get("mm_encoder_fp8_scale_path"):
        paths["mm_encoder_fp8_scale_path"] = Path(str(scales))
    return {name: single_file(path.absolute()) for name, path in paths.items()}


def file_digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Each file's BLAKE3 digest, by its name in `folder`."""
    try:
        digests = {name: _cached_digest(folder / name) for name in sorted(names)}
        unread = [name for name, digest in digests.items() if digest is None]
        if (size := sum((folder / name).stat().st_size for name in unread)) > _ANNOUNCED_BYTES:
            logging.getLogger(__name__).warning(f"Reading {size / 1e9:.1f} GB in {folder} to identify it")
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            read = dict(zip(unread, pool.map(_read, [folder / name for name in unread]), strict=True))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    return {name: digest or read[name] for name, digest in digests.items()}


def _cache_key(path: Path, status: os.stat_result) -> str:
    # A copy can keep the size and the modification time, but no writer can set the change time back.
    state = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(ascii(state).encode()).hexdigest()[:32]


def _cached_digest(path: Path) -> str | None:
    key = _cache_key(path, path.stat())
    with suppress(OSError, UnicodeError):
        digest = _known.get(key) or (cache_root() / "digests" / key).read_text()
        if len(digest) == _DIGEST_LENGTH:  # Another process may be writing it.
            return digest
    return None


def _read(path: Path) -> str:
    with path.open("rb") as file:
        started, status = time.time_ns(), os.fstat(file.fileno())
        digest = hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]
    if status.st_size >= _REMEMBERED_BYTES and started - status.st_ctime_ns > _CLOCK_TICK_NS:
        note = cache_root() / "digests" / _cache_key(path, status)
        _known[note.name] = digest
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
