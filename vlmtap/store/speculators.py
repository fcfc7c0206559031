"""A store as the folder that vllm-project/speculators trains draft models from."""

import json
import re
import tempfile
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch
from safetensors.torch import save

from vlmtap.errors import UsageError
from vlmtap.record import Column, Record
from vlmtap.store.export import check_destination
from vlmtap.store.folder import explain_os_errors
from vlmtap.store.picking import Picker, block_of, by_block
from vlmtap.store.reader import Store
from vlmtap.taps import parse_tap

_LAYER = re.compile(r"layer\.-?\d+:all")
_DEEPSTACK_BLOCKS = 3
_DATA = "data-00000-of-00001.arrow"
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "input_ids": pa.list_(pa.int64()),
        "loss_mask": pa.list_(pa.bool_()),
        "seq_len": pa.int64(),
    }
)


@dataclass(frozen=True)
class DraftData:
    rows: int
    layers: Sequence[Column]


def export_speculators(store: Store, names: Sequence[str] | None, path: Path) -> DraftData:
    """Leaves out a row that has no token to learn from. Nothing is overwritten, and `path` appears whole."""
    layers, answers = _layers(store, names), _answer_column(store)
    check_destination(store.url, path)
    with explain_os_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".vlmtap-", dir=path.parent) as folder:
            if not (rows := _write(store, layers, answers, draft := Path(folder, "draft"))):
                raise UsageError(
                    f"no row of {store.url} has a token to learn from; extract with --max-new-tokens, "
                    "or mark the supplied answers with a tap such as embed:answer"
                )
            draft.rename(path)
    return DraftData(rows, layers)


def _layers(store: Store, names: Sequence[str] | None) -> list[Column]:
    layers = by_block(column for column in store.columns.values() if _LAYER.fullmatch(column.tap))
    if names is not None:
        layers = Picker(store.url, store.columns).several(names)
    if len(layers) < 2 or not all(_LAYER.fullmatch(column.tap) for column in layers):
        raise UsageError(
            "speculators needs every token of some blocks and of the last; "
            "extract a tap such as h=layer.1,14,26,-1:all"
        )
    is_deepstack = re.search("qwen3.?vl", str(store.settings.get("model")), re.IGNORECASE)
    if is_deepstack and block_of(by_block(layers)[0]) in range(_DEEPSTACK_BLOCKS):
        raise UsageError(
            "speculators takes Qwen3-VL's first three blocks after their deepstack features are added, "
            "and layer.N comes before that; use layer.3 and later"
        )
    return layers


def _answer_column(store: Store) -> str | None:
    """Its positions are the only trace that a store has of where the supplied answers are."""
    for name, column in store.columns.items():
        if parse_tap(column.tap).selections == ("answer",) and not column.one_row:
            return name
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
    """Those that went through the model, and which of them are the assistant's."""
    tokens = torch.tensor(record.token_ids(layer))
    mask = torch.arange(len(tokens)) >= len(record.prompt_token_ids)
    if answers is not None:
        mask[record.positions[answers].long()] = True
    return tokens, mask


def _describe_dataset(folder: Path) -> None:
    """What `datasets.load_from_disk` needs beside the Arrow file."""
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
