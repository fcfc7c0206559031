"""Hands hidden states to vllm-project/speculators, which trains draft models, as files in a shared folder."""

import os
import re
import secrets
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

from vlmtap.deployments.ingress.completions.schema import GenerationBody
from vlmtap.deployments.service_settings import MEGABYTE, ServiceSettings
from vlmtap.errors import BadRequestError, StoreError, TooLargeError, UnavailableError, UsageError
from vlmtap.types.catalog import Catalog
from vlmtap.types.record import Record

ABANDONED_AFTER_S = 600
"""A trainer takes its file as soon as it has the reply, and gives up on a request after two minutes."""

_OWN_FILE = re.compile(r"vlmtap-[0-9a-f]{32}\.safetensors")


def checked_folder(folder: str) -> str:
    """Checks that the folder is writable, and makes it absolute, since replies name its files."""
    path = Path(folder).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(f"hidden_states_dir: cannot write to {path}: {error.strerror}") from None
    return str(path)


def hidden_state_taps(catalog: Catalog, layers: tuple[int, ...]) -> tuple[str, ...]:
    """Returns a tap for each of speculators' layer numbers, which count the inputs of blocks.

    The output of the last block always comes last.
    """
    count, deepstack = catalog.block_counts["layer"], catalog.deepstack_blocks
    chosen = [number for number in layers or (2, count // 2, count - 3) if number != count]
    if not chosen or chosen != sorted(set(chosen)) or not 0 <= chosen[0] <= chosen[-1] < count:
        raise UsageError(
            f"the hidden states' layers must rise from 0 to this model's {count}, and {chosen} do not; "
            "give each of speculators' --target-layer-ids as a --hidden-states-layer"
        )
    if any(0 < number <= deepstack for number in chosen):
        raise UsageError(
            f"speculators takes this model's layers 1 to {deepstack} after deepstack features are added, "
            f"which no tap gives; choose layers from {deepstack + 1} on with --hidden-states-layer"
        )
    points = [f"layer.{number - 1}" if number else "embed" for number in (*chosen, count)]
    taps = tuple(f"hidden_states_{index}={point}:prompt" for index, point in enumerate(points))
    try:
        catalog.bind(taps)
    except BadRequestError as error:
        raise UsageError(f"hidden_states_dir needs {', '.join(points)}: {error}") from None
    return taps


def asks_for_hidden_states(body: GenerationBody) -> bool:
    """Whether this is speculators' request. Any other would leave a file that nobody takes."""
    is_one = len(body.inputs) == body.n == 1
    return body.return_token_ids and body.max_new_tokens == 1 and is_one and not body.stream


class HiddenStatesFolder:
    """Keeps the size of its own files within a bound. It never counts or deletes another file."""

    def __init__(self, folder: str, catalog: Catalog, settings: ServiceSettings) -> None:
        self.taps = hidden_state_taps(catalog, settings.hidden_states_layers)
        columns = [bound.column for bound in catalog.bind(self.taps)]
        self.columns = [column.name for column in columns]
        self.token_bytes = sum(column.width * getattr(torch, column.dtype).itemsize for column in columns)
        self._folder, self._most_mb = Path(folder), settings.hidden_states_mb
        self._reserving = threading.Lock()

    def write(self, record: Record) -> str:
        """Writes a record's hidden states, and returns the path of the finished file."""
        states = torch.stack([record.features[name] for name in self.columns], dim=1)  # type: ignore[misc]
        tensors = {"token_ids": torch.tensor(record.prompt_token_ids), "hidden_states": states}
        data = safetensors.torch.save(tensors)
        path = self._folder / f"vlmtap-{secrets.token_hex(16)}.safetensors"
        try:
            with self._reserving:
                self._make_room(len(data))
                with path.open("xb") as file:
                    file.truncate(len(data))  # Other writers count the whole file from here on.
            with path.open("r+b") as file:
                file.write(data)
        except OSError as error:
            path.unlink(missing_ok=True)
            raise StoreError(f"cannot write to hidden_states_dir: {error.strerror}") from error
        return str(path)

    def _make_room(self, size: int) -> None:
        """Deletes abandoned files, oldest first, until `size` more bytes fit."""
        if (room := self._most_mb * MEGABYTE - size) < 0:
            raise TooLargeError(f"the hidden states are larger than {self._most_mb} MB (hidden_states_mb)")
        files = sorted(self._own_files())
        held = sum(length for _, length, _ in files)
        for written, length, path in files:
            if held > room and time.time() - written > ABANDONED_AFTER_S:
                path.unlink(missing_ok=True)
                held -= length
        if held > room:
            raise UnavailableError(
                f"hidden_states_dir is full (hidden_states_mb is {self._most_mb}); "
                "move or delete the files that you have read, and try again"
            )

    def _own_files(self) -> list[tuple[float, int, Path]]:
        """Returns each file's time, size and path."""
        files = []
        for path in (self._folder / name for name in os.listdir(self._folder) if _OWN_FILE.fullmatch(name)):
            with suppress(FileNotFoundError):  # The trainer has just taken it.
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        return files
