"""Exports a store in the layout from which vllm-project/speculators trains draft models."""

import json
import re
import tempfile
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import torch
from safetensors.torch import save

from vlmtap.errors import UsageError
from vlmtap.store.backends.folder import explain_os_errors
from vlmtap.store.export.arrays import check_destination
from vlmtap.store.read.column_names import ColumnResolver, block_of
from vlmtap.store.read.store import Store
from vlmtap.taps.parser import parse_tap
from vlmtap.types.record import Column, Record

_LAYER = re.compile(r"layer\.-?\d+:all")
_DATA = "data-00000-of-00001.arrow"
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "input_ids": pa.list_(pa.int64()),
        "loss_mask": pa.list_(pa.bool_()),
        "seq_len": pa.int64(),
    }
)


def pick_blocks(store: Store, names: Sequence[str] | None) -> dict[int, Column]:
    """Return the columns to export by block number, in ascending order up to the model's last block."""
    columns = [column for column in store.columns.values() if _LAYER.fullmatch(column.tap)]
    if names is not None:
        columns = ColumnResolver(store.url, store.columns).several(names)
    example = "extract a tap such as h=layer.1,14,26,-1:all"
    needs = f"speculators needs every token of some blocks and of the last; {example}"
    if not all(_LAYER.fullmatch(column.tap) for column in columns):
        raise UsageError(needs)
    if store.architecture is None:
        raise UsageError(
            f"{store.url} does not record how many blocks its model has; "
            "run its job's command again, which records that and keeps the stored rows"
        )
    count, deepstack = store.architecture["decoder_blocks"], store.architecture["deepstack_blocks"]
    blocks = {(block_of(column) or 0) % count: column for column in columns}
    if len(blocks) < 2:
        raise UsageError(needs)
    if count - 1 not in blocks:
        raise UsageError(
            f"speculators needs the model's last block, layer.{count - 1}, and these columns end at "
            f"layer.{max(blocks)}; name it in --column, or add layer.-1:all to the store with --add-taps"
        )
    if min(blocks) < deepstack:
        raise UsageError(
            f"speculators takes this model's first {deepstack} blocks after their deepstack features are "
            f"added, and layer.N comes before that; use layer.{deepstack} and later"
        )
    return dict(sorted(blocks.items()))


def export_speculators(store: Store, layers: Sequence[Column], path: Path) -> int:
    """Export `layers` to the folder `path`, and return the number of rows written.

    A row with no token to learn from is left out. The folder appears whole, and overwrites nothing.
    """
    check_destination(store.url, path)
    answers = answer_column(store)
    with explain_os_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".vlmtap-", dir=path.parent) as folder:
            if not (
                rows := _write(
                    store, layers, answers.name if answers else None, draft := Path(folder, "draft")
                )
            ):
                raise UsageError(
                    f"no row of {store.url} has a token to learn from; extract with --max-new-tokens, "
                    "or mark the supplied answers with a tap such as embed:answer"
                )
            draft.rename(path)
    return rows


def answer_column(store: Store) -> Column | None:
    """Return a per-token column that selects `answer`, if there is one.

    Its positions are the store's only record of where the supplied answers are.
    """
    for column in store.columns.values():
        if parse_tap(column.tap).selections == ("answer",) and not column.one_row:
            return column
    return None


def _write(store: Store, layers: Sequence[Column], answers: str | None, folder: Path) -> int:
    (folder / "hidden_states").mkdir(parents=True)
    needed = {column.name for column in layers} | ({answers} if answers else set())
    rows, frequencies = 0, Counter[int]()
    with pa.ipc.new_stream(folder / _DATA, _SCHEMA) as data:
        for record in store:
            if not needed <= record.features.keys():
                continue  # its added taps are not there yet
            tokens, mask = _tokens(record, layers[0].name, answers)
            if not mask.any():
                continue
            states = torch.stack([record.features[column.name] for column in layers], dim=1)  # type: ignore[misc]
            tensors = save({"token_ids": tokens, "hidden_states": states})
            (folder / f"hidden_states/hs_{rows}.safetensors").write_bytes(tensors)
            data.write(
                pa.record_batch([[record.id], [tokens.numpy()], [mask.numpy()], [len(tokens)]], _SCHEMA)
            )
            frequencies.update(tokens[mask].tolist())
            rows += 1
    torch.save(dict(frequencies), folder / "token_freq.pt")
    _describe_dataset(folder)
    return rows


def _tokens(record: Record, layer: str, answers: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the token ids that went through the model, and a mask of the assistant's tokens."""
    tokens = torch.tensor(record.token_ids(layer))
    mask = torch.arange(len(tokens)) >= len(record.prompt_token_ids)
    if answers is not None:
        mask[record.positions[answers].long()] = True
    return tokens, mask


def _describe_dataset(folder: Path) -> None:
    """Write the JSON files that `datasets.load_from_disk` needs beside the Arrow file."""
    state = {
        "_data_files": [{"filename": _DATA}],
        "_fingerprint": uuid.uuid4().hex[:16],
        "_format_columns": _SCHEMA.names[1:],
        "_format_kwargs": {},
        "_format_type": "torch",
        "_output_all_columns": False,
        "_split": None,
    }
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text("{}")
