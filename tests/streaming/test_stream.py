import io
import json
import time
from collections import Counter
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import vlmtap
from tests.deployments.fakes import INFO, FakeBackend, png
from tests.streaming.backend import TAP, CountingBackend, counting_record, expected_tokens, tokens_of
from vlmtap.errors import UsageError, VlmtapError
from vlmtap.jobs.job import Job
from vlmtap.local.engine import LocalEngine
from vlmtap.types.settings import EditSettings

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes|set_vital)")

COUNTS = [3, 9, 0, 14, -1, 6, 1, 30, 5, 2, 8, -1, 7]


def test_an_epoch_has_each_token_once_and_counts_the_failed_rows(stream_of, caplog):
    stream, orders = stream_of(COUNTS), []
    for epoch in (0, 1, 0):
        stream.set_epoch(epoch)
        batches = list(stream)
        orders.append(tokens_of(batches))
        assert Counter(orders[-1]) == expected_tokens(COUNTS) and stream.failed == 2
    assert orders[0] == orders[2] != orders[1]
    assert [len(batch["ids"]) for batch in batches] == [8] * 10 + [5]
    assert batches[0]["features"].dtype == torch.bfloat16
    assert "leaves out the row '11': the image is damaged" in caplog.text


def test_ranks_with_workers_take_as_many_steps(stream_of):
    streams = [stream_of(COUNTS, rank=rank, world_size=2) for rank in range(2)]
    first, second = (list(DataLoader(stream, batch_size=None, num_workers=2)) for stream in streams)
    assert len(first) == len(second) and Counter(tokens_of(first + second)) == expected_tokens(COUNTS)
    assert streams[0].failed + streams[1].failed == 2
    with pytest.raises(UsageError, match="StatefulDataLoader"):
        streams[0].state_dict()


def test_a_pooled_tap_gives_a_row_for_each_request(stream_of):
    (batch,) = stream_of([2, 0, 3], tap="final:last")
    assert sorted(zip(batch["ids"], batch["features"][:, 1].tolist(), strict=True)) == [("0", 1), ("2", 2)]


def test_whole_records_are_padded_only_for_other_ranks(stream_of):
    options = {"unit": "request", "tap": None, "taps": [TAP, "final:last"]}
    good = sorted(str(number) for number, count in enumerate(COUNTS) if count >= 0)
    records = list(stream_of(COUNTS, **options))
    assert sorted(record.id for record in records) == good
    assert all(record.meta["label"] == "ab"[int(record.id) % 2] for record in records)
    assert all(len(record.features["h"]) == COUNTS[int(record.id)] for record in records)
    ranks = [list(stream_of(COUNTS, rank=rank, world_size=3, **options)) for rank in range(3)]
    assert [len(records) for records in ranks] == [5, 5, 5]
    assert sorted(record.id for records in ranks for record in records if not record.is_padding) == good


def keys_of(items):
    return [tokens_of([item]) if isinstance(item, dict) else item.id for item in items]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("unit", ["token", "request"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_where_it_was(stream_of, unit, workers):
    def loader():
        stream = stream_of(COUNTS, unit=unit)
        stream.set_epoch(3)
        return StatefulDataLoader(stream, batch_size=None, num_workers=workers)

    first, items, states = loader(), [], []
    for item in first:
        items.append(item)
        states.append(through_a_file(first.state_dict()))
    for stop in (4, len(items) - 2):
        (second := loader()).load_state_dict(states[stop])
        assert keys_of(second) == keys_of(items[stop + 1 :]) and second.dataset.failed == 2


def test_resuming_runs_only_the_rows_that_were_in_the_buffer(stream_of, server):
    first, second = stream_of([5] * 40), stream_of([5] * 40)
    first.set_epoch(2)
    before = tokens_of(islice(first, 16))
    second.load_state_dict(first.state_dict())
    server.configure(CountingBackend(), max_requests=100)
    assert second.epoch == 2 and Counter(before + tokens_of(second)) == expected_tokens([5] * 40)
    assert len({request.id for request in server.backend.requests}) <= 40 - 16 * 8 // 5 + 6


def test_a_state_from_the_end_of_an_epoch_leads_to_the_next(stream_of):
    first, second = stream_of(COUNTS), stream_of(COUNTS)
    list(first)
    second.load_state_dict(first.state_dict())
    assert list(second) == []
    second.load_state_dict(first.state_dict())
    second.set_epoch(1)
    assert Counter(tokens_of(second)) == expected_tokens(COUNTS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=0, not 1"),
        ({"batch_size": 4}, "batch_size=8, not 4"),
        ({"rank": 1}, "one state for each rank"),
        ({"limit": 5}, "ids or their order"),
        ({"tap": "layer.2:all"}, "taps, prompt"),
        ({"edits": "layer.0+scale[2]"}, "taps, prompt"),
    ],
)
def test_the_state_of_another_stream_is_refused(stream_of, change, message):
    options = {"rank": 0, "world_size": 2}
    state = stream_of([2] * 6, **options).state_dict()
    with pytest.raises(UsageError, match=message):
        stream_of([2] * 6, **options | change).load_state_dict(state)


def test_a_state_is_not_dropped_for_another_epoch(stream_of):
    stream = stream_of(COUNTS)
    next(iter(stream))
    stream.load_state_dict(stream.state_dict())
    stream.set_epoch(1)
    with pytest.raises(UsageError, match=r"continue with set_epoch\(0\)"):
        iter(stream)


def test_reading_ahead_is_bounded(stream_of, server):
    row_bytes = 4096 + 100 * (16 + 4 + 16 + 40)
    stream = stream_of([100] * 30, unit="request", read_ahead_bytes=5 * row_bytes)
    server.backend.requests.clear()
    for taken, _ in enumerate(stream, 1):
        while len(server.backend.requests) < min(taken + 5, 30):
            time.sleep(0.001)
        assert len(server.backend.requests) <= taken + 5


def test_too_many_failures_stop_the_stream(stream_of):
    with pytest.raises(VlmtapError, match=r"stopped because \d+ of \d+ rows failed, such as .* damaged"):
        list(stream_of([1, -1, -1, -1] * 25))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tap": "layer.9:all"}, "all 2 rows that were tried failed.*layer.9"),
        ({"tap": None, "taps": [TAP, "final:all"]}, "holds one tap, not 2"),
        ({"taps": [TAP]}, "either tap or taps"),
        ({"unit": "row"}, "'token' or 'request'"),
        ({"unit": "request", "batch_size": 2}, "give batch_size to the DataLoader"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 100}, "raise buffer_bytes"),
        ({"rank": 0, "world_size": 3}, "2 rows for 3 ranks"),
        ({"dtype": "float32"}, "whoever starts the engine"),
        ({"promt": "?"}, "did you mean prompt"),
        ({"engine": "localhost:8000"}, "not the URL of a service"),
        ({"engine": 8000}, "not int"),
    ],
)
def test_wrong_arguments_are_refused_at_once(stream_of, options, message):
    with pytest.raises(UsageError, match=message):
        stream_of([1, 1], **options)


TURNS = [("human", "Look: <image> and?"), ("gpt", "A cat."), ("human", "Why?")]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({}, {"prompt": "Before\n<image>\nafter", "system": "Be brief.", "prefill": "It is"}),
        ({}, {"prompt": "", "max_new_tokens": 3, "temperature": 0.5, "stop": ".", "seed": 7}),
        ({}, {"prompt": "<image>\nraw", "raw_prompt": True, "edits": "layer.0+scale[2]"}),
        ({"question": "What?", "answer": "This."}, {"answer_column": "answer"}),
        ({"conversations": [{"from": who, "value": text} for who, text in TURNS]}, {}),
        ({"video": "a.gif"}, {"frames": 2, "prompt": "See <video> here", "video_column": "video"}),
    ],
)
def test_the_service_gets_the_request_that_a_job_would_send(server, tmp_path, row, options):
    server.configure(FakeBackend())
    for name in ("a.png", "a.gif"):
        (tmp_path / name).write_bytes(png())
    row = {"id": "é"} | ({} if "video" in row else {"image": "a.png"}) | row
    (manifest := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    vlmtap.stream(manifest, server.url, tap=TAP, **options)
    job = Job.check(manifest, tmp_path / "store", [TAP], options | {"service": "any"})
    (expected,), _ = job.loader()(job.corpus.head)
    (sent,) = server.backend.requests
    sent = replace(sent, images=(replace(sent.video, max_pixels=None),)) if sent.video else sent
    assert sent == replace(expected, meta={})


def test_a_loaded_engine_streams_with_its_own_edits(stream_of):
    class Thread:
        engine = SimpleNamespace(
            info=replace(INFO, default_edit_settings=EditSettings(edits="layer.0+scale[2]"))
        )

        def extract(self, request):
            assert request.edit_settings.edits == ("layer.0+scale[2]",)
            return counting_record(request)

        def stop(self):
            pass

    stream = stream_of(COUNTS, engine=LocalEngine(Thread()))
    assert Counter(tokens_of(stream)) == expected_tokens(COUNTS) and stream.failed == 2
    with pytest.raises(UsageError, match="num_workers=0"):
        list(DataLoader(stream, batch_size=None, num_workers=1))
