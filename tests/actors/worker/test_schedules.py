"""The whole capture path but the engine, driven through random schedules, against a naive reference."""

import hashlib
import random
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.actors.worker.step_outputs import deliver
from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.actors.families.layout import ImageLayout, unplaced
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.worker.recorder import Recorder
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard
from vlmtap.errors import CaptureError
from vlmtap.types.catalog import Catalog, Point
from vlmtap.types.request import Request
from vlmtap.types.settings import SamplingSettings

WIDTH = 6
POINTS = {"final": Point("final", WIDTH, True), "vision.0": Point("vision.0", WIDTH, False)}
CATALOG = Catalog("model", None, "float32", POINTS, {})
NAMES = ["all", "last", "last_step", "prompt", "image", "text", "generated", "answer", "before"]

bounds = st.just("") | st.integers(-6, 6).map(str)
selections = st.sampled_from([*NAMES, "sample1", "sample3", "0", "-1", "0,-1"]) | st.builds(
    "{}..{}".format, bounds, bounds
)
taps = st.tuples(st.lists(selections, min_size=1, max_size=3), st.sampled_from(["", ":mean", ":max"]))
cases = st.fixed_dictionaries(
    {
        "kinds": st.text("tia", min_size=1, max_size=12),
        "max_new": st.integers(0, 6),
        "stops_after": st.integers(1, 6),
        "taps": st.lists(taps, min_size=1, max_size=3),
    }
)


def activation(key, position):
    return torch.sin(torch.arange(WIDTH) + 7.0 * position + 131.0 * key)


def naive_positions(chain, kinds):
    """`kinds` has a letter for each position: text, image, answer or generated."""
    kept = list(range(len(kinds)))
    letters = {"all": "tiag", "prompt": "tia", "image": "i", "text": "ta", "generated": "g", "answer": "a"}
    for word in chain:
        if word in letters:
            kept = [position for position in kept if kinds[position] in letters[word]]
        elif word == "last":
            kept = [position for position in kept if kinds[position] != "g"][-1:]
        elif word == "last_step":
            kept = kept[-1:]
        elif word == "before":
            kept = [position - 1 for position in kept if position]
        elif word in ("0", "-1"):
            kept = [kept[int(word)]] if kept else []
        elif word == "0,-1":
            kept = sorted({*kept[:1], *kept[-1:]})
        elif word.startswith("sample"):
            stream = hashlib.shake_256(b"0:row").digest(8 * len(kept))
            keys = {p: int.from_bytes(stream[8 * n : 8 * n + 8], "little") for n, p in enumerate(kept)}
            kept = sorted(sorted(kept, key=keys.get)[: int(word[6:])])
        else:
            kept = kept[slice(*(int(bound) if bound else None for bound in word.split("..")))]
    return kept


def assemble(key, kinds, tap_texts, max_new=0, images=None):
    where = {kind: np.array([n for n, other in enumerate(kinds) if other == kind], int) for kind in "ia"}
    images = images or (ImageLayout({"image_embeds": unplaced(len(where["i"]))}),)
    layout = PromptLayout([0] * len(kinds), images, where["i"], where["a"])
    request = Request("row", "", sampling=SamplingSettings(max_new_tokens=max_new))
    return RecordBuilder(key, request, CATALOG.bind(tap_texts), layout)


def run_step(recorders, runs, padding=0):
    segments, rows = [], []
    for key, start, count in runs:
        segments.append(BatchSegment(key, len(rows), start, count))
        rows += [activation(key, position) for position in range(start, start + count)]
    batch = torch.stack(rows + [torch.full((WIDTH,), torch.nan)] * padding)
    for recorder, shard in zip(recorders, batch.chunk(len(recorders), dim=1), strict=True):
        with recorder.step():
            recorder.expect("tokens", segments)
            if recorder.is_active("final"):
                recorder.record("final", shard / 2, shard / 2)
            shard.fill_(torch.nan)  # As a fused norm overwrites its input.


@settings(max_examples=150)
@given(st.lists(cases, min_size=1, max_size=3), st.integers(1, 3), st.integers(0, 2**32), st.integers(1, 300))
def test_any_schedule_gives_the_naive_rows(requests, ranks, seed, slice_bytes):
    with mock.patch("vlmtap.actors.worker.device.SLICE_BYTES", slice_bytes):
        check_schedule(requests, ranks, seed)


def check_schedule(requests, ranks, seed):
    rng = random.Random(seed)
    mail = [[] for _ in range(ranks)]
    recorders = [Recorder({"final": ColumnShard(rank, ranks)}, mail[rank].append) for rank in range(ranks)]
    builders, outputs, computed, ends, caps = [], [], {}, {}, {}
    for key, case in enumerate(requests):
        texts = [f"t{n}=final:{'/'.join(chain)}{pool}" for n, (chain, pool) in enumerate(case["taps"])]
        builders.append(assemble(key, case["kinds"], texts, case["max_new"]))
        outputs.append([0] * min(case["stops_after"], case["max_new"]))
        first = builders[key].capture_plan.first_token
        caps[key] = min(len(case["kinds"]) - 1, 99 if first is None else first)
        ends[key] = len(case["kinds"]) + max(len(outputs[key]) - 1, 0) + rng.randint(0, 2)  # Surplus steps.

    while waiting := [key for key in ends if computed.get(key, 0) < ends[key]]:
        runs = []
        for key in rng.sample(waiting, rng.randint(1, len(waiting))):
            if key not in computed or rng.random() < 0.08:  # New, or preempted; then a cache hit.
                computed[key] = rng.randint(0, caps[key])
                for recorder in recorders:
                    recorder.tracker.open(builders[key].capture_plan)
            count = rng.randint(1, min(5, ends[key] - computed[key]))
            runs.append((key, computed[key], count))
            computed[key] += count
        run_step(recorders, runs, padding=rng.randint(0, 2))

    def assert_done(key):
        case, record = requests[key], builders[key].record(outputs[key], "")
        for n, (chain, pool) in enumerate(case["taps"]):
            positions = naive_positions(chain, case["kinds"] + "g" * max(len(outputs[key]) - 1, 0))
            expected = (
                torch.stack([activation(key, p) for p in positions]) if positions else torch.empty(0, WIDTH)
            )
            if pool or {"last", "last_step", "0", "-1"} & set(chain):
                expected = (expected.mean(0) if pool == ":mean" else expected.amax(0)) if positions else None
            else:
                assert record.positions[f"t{n}"].tolist() == positions
            torch.testing.assert_close(record.features[f"t{n}"], expected)

    # Ranks are heard in any order, and a request is answered as soon as it claims to be whole.
    unanswered = set(ends)
    while unanswered:
        for key in [key for key in unanswered if not builders[key].missing(outputs[key])]:
            assert_done(key)
            unanswered.remove(key)
        if unanswered:
            step_output = rng.choice([box for box in mail if box]).pop(0)
            assert not step_output.failures
            for tensor_info, row_range, values in step_output.row_ranges():
                builders[row_range.key].add(tensor_info, row_range, values)


@pytest.mark.parametrize("pool", ["", ":mean"])
@pytest.mark.parametrize("stops_after", [1, 3])
@pytest.mark.parametrize("first", ["answer", "generated", "all", "last_step"])
def test_the_rows_that_predict_a_selection(first, stops_after, pool):
    case = {"kinds": "titaa", "max_new": 4, "stops_after": stops_after, "taps": [([first, "before"], pool)]}
    check_schedule([case], ranks=2, seed=0)


def recorder_for(builder, point="final"):
    step_outputs = []
    recorder = Recorder({point: ColumnShard()}, step_outputs.append)
    recorder.tracker.open(builder.capture_plan)
    return recorder, step_outputs


def test_a_skipped_row_is_a_fault():
    recorder, step_outputs = recorder_for(assemble(0, "tttt", ["final:1.."]))
    run_step([recorder], [(0, 2, 2)])
    assert [failure.cause for failure in step_outputs[0].failures] == [
        "the engine skipped position 1 of tokens"
    ]
    assert not step_outputs[0].tensor_infos


def test_a_hook_that_never_ran_is_a_fault():
    recorder, step_outputs = recorder_for(assemble(0, "tt", ["final"]))
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(0, 0, 0, 2)])
    assert "showed 0 rows for a batch of 2" in step_outputs[0].failures[0].cause


def delivered(tap, batch):
    builder = assemble(0, "t" * len(batch), [f"t={tap}"])
    recorder, step_outputs = recorder_for(builder)
    with recorder.step():
        recorder.expect("tokens", [BatchSegment(0, 0, 0, len(batch))])
        recorder.record("final", batch)
    deliver(step_outputs[0], builder)
    return builder.record([], "").features["t"]


@pytest.mark.parametrize("tap", ["final:all", "final:all+l2", "final:all:mean", "final:all:max"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("row", [0, 2])
def test_a_value_that_is_not_finite_fails_the_request(tap, value, row):
    batch = torch.ones(3, WIDTH)
    batch[row, 1] = value
    with pytest.raises(CaptureError, match="not finite"):
        delivered(tap, batch)


def test_a_huge_row_is_normalised_to_length_one():
    torch.testing.assert_close(delivered("final+l2", torch.full((1, WIDTH), 1e30)).norm(), torch.tensor(1.0))


def test_a_row_that_arrives_twice_is_refused():
    builder = assemble(0, "tt", ["final:all:mean"])
    recorder, step_outputs = recorder_for(builder)
    run_step([recorder], [(0, 0, 2)])
    deliver(step_outputs[0], builder)
    with pytest.raises(CaptureError, match="row 0 arrived where row 2 was due"):
        deliver(step_outputs[0], builder)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu_only)])
def test_a_permuted_tower_shown_over_several_calls(device):
    places = np.array([2, 0, 3, 1])
    image = ImageLayout({"vision": unplaced(4), "image_embeds": unplaced(1)}, {"vision": places})
    builder = assemble(0, "i", ["rows=vision.0:1..", "top=vision.0:all:max"], images=(image,))
    recorder, step_outputs = recorder_for(builder, "vision.0")
    batch = torch.randn(7, WIDTH, generator=torch.Generator().manual_seed(0))
    with recorder.step():
        recorder.expect("vision", [BatchSegment(9, 0, 0, 3), BatchSegment(0, 3, 0, 4)])
        for call in batch.to(device).split(5):
            recorder.record("vision.0", call)
    if step_outputs[0].copied:
        step_outputs[0].copied.synchronize()
    deliver(step_outputs[0], builder)
    features = builder.record([], "").features
    assert torch.equal(features["rows"], batch[3:][places[1:]])
    assert torch.equal(features["top"], batch[3:].amax(0))
