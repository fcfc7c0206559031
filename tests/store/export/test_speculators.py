"""`export --format speculators`. The test with its own loader runs only where that is installed."""

import datasets
import pytest
import torch
from safetensors.torch import load_file

from tests.store.stores import write
from vlmtap.cli import main
from vlmtap.store import Manifest
from vlmtap.types.record import Column, Record

TAPS = {"last": "layer.-1:all", "h_10": "layer.10:all", "h_1": "layer.1:all", "marks": "embed:answer"}
COLUMNS = {
    name: Column(name, tap, 2, "bfloat16", one_row=False, per_token=True) for name, tap in TAPS.items()
}
STATES = torch.arange(5 * 3 * 2).view(5, 3, 2).bfloat16()
TOKENS = [7, 8, 9, 8, 6]
MASKS = [[False, True, False, True, False], [False, False, False, True, True]]


def record(row_id, prompt, output, answer):
    positions = {name: torch.arange(5).int() for name in TAPS} | {"marks": torch.tensor(answer).int()}
    features = dict(zip(["h_1", "h_10", "last"], STATES.unbind(1), strict=True))
    features["marks"] = STATES[answer, 0]
    patches = {name: torch.full((len(rows), 4), -1).int() for name, rows in positions.items()}
    return Record(row_id, COLUMNS, features, positions, patches, prompt, output, "")


RECORDS = [
    record("no answer", TOKENS, [], []),
    record("supplied", TOKENS, [], [1, 3]),
    record("generated", TOKENS[:3], [*TOKENS[3:], 2], []),
]


def export(folder, *words, records=RECORDS, blocks=12, deepstack=0, model="a/b"):
    architecture = blocks and {"decoder_blocks": blocks, "deepstack_blocks": deepstack}
    manifest = Manifest({"model": model}, tuple(COLUMNS.values()), architecture=architecture)
    store = write(folder / "store", manifest, [records])
    return main(["export", str(store), str(folder / "draft"), "--format", "speculators", *words])


def test_the_layout(tmp_path, capsys):
    assert export(tmp_path) == 0
    output = capsys.readouterr().out
    assert "--target-layer-ids 2 11\n" in output and "1 of 3 ids" in output
    data = datasets.load_from_disk(tmp_path / "draft")
    assert [row["loss_mask"].tolist() for row in data] == MASKS
    for number, row in enumerate(data):
        tensors = load_file(tmp_path / f"draft/hidden_states/hs_{number}.safetensors")
        assert row["input_ids"].tolist() == tensors["token_ids"].tolist() == TOKENS and row["seq_len"] == 5
        assert torch.equal(tensors["hidden_states"], STATES)
    assert torch.load(tmp_path / "draft/token_freq.pt") == {8: 3, 6: 1}


def test_neither_the_models_name_nor_the_order_of_the_columns_matters(tmp_path, capsys):
    assert export(tmp_path, "--column", "last,h_10,h_1", model="/qwen3-vl-baselines/llava") == 0
    assert "--target-layer-ids 2 11\n" in capsys.readouterr().out
    assert torch.equal(load_file(tmp_path / "draft/hidden_states/hs_0.safetensors")["hidden_states"], STATES)


def test_its_own_loader_reads_it(tmp_path):
    loading = pytest.importorskip("speculators.train.data")
    from speculators.train.vocab_mapping import save_token_frequency_distribution

    assert export(tmp_path) == 0
    data = loading.ArrowDataset(16, tmp_path / "draft", on_missing="raise")
    batch = loading.CollateFn(10, hidden_size=2, num_target_layers=2)([data[0], data[1]])
    assert batch["input_ids"].tolist() == [TOKENS * 2] and batch["loss_mask"].view(2, 5).tolist() == MASKS
    assert torch.equal(batch["hidden_states"][0, 5:], STATES[:, :2].flatten(1))
    assert torch.equal(batch["verifier_last_hidden_states"][0, :5], STATES[:, 2])
    save_token_frequency_distribution(data.data, tmp_path / "own.pt")
    assert torch.load(tmp_path / "own.pt") == torch.load(tmp_path / "draft/token_freq.pt")


@pytest.mark.parametrize(
    ("words", "options", "cause"),
    [
        (["--column", "last"], {}, "every token"),
        (["--column", "h,marks"], {}, "every token"),
        ([], {"records": RECORDS[:1]}, "embed:answer"),
        (["--column", "h"], {}, "last block, layer.11"),
        (["--column", "h_10,last"], {"blocks": 11}, "every token"),
        ([], {"model": "/models/my-finetune", "deepstack": 3}, "deepstack"),
        ([], {"blocks": None}, "run its job's command again"),
    ],
)
def test_a_store_that_does_not_fit(tmp_path, capsys, words, options, cause):
    assert export(tmp_path, *words, **options) == 2 and cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
