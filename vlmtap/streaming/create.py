"""`vlmtap.stream`: checks its arguments, counts the corpus, and runs a sample of its rows."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, Unpack

import torch

from vlmtap.client import Fields, request_body
from vlmtap.corpus import CorpusSource
from vlmtap.errors import UsageError
from vlmtap.jobs.job import Job
from vlmtap.store.read.shuffle.dataset import buffer_capacity, check_whole, find_rank
from vlmtap.streaming.corpus_rows import CorpusRows
from vlmtap.streaming.dataset import Stream, StreamPlan
from vlmtap.streaming.engines import LoadedEngine, StreamEngine
from vlmtap.streaming.partition import Partition, estimate_tokens_per_row
from vlmtap.streaming.runner import RowRunner
from vlmtap.streaming.service import Service
from vlmtap.streaming.token_batches import TokenShuffler, token_rows
from vlmtap.types.keyword_errors import errors_name_keywords
from vlmtap.types.keywords import CorpusKeywords, EditKeywords, EngineKeywords, RowKeywords
from vlmtap.types.record import Failure, Record
from vlmtap.types.settings import check_keywords

if TYPE_CHECKING:
    from vlmtap.local.engine import LocalEngine

_SAMPLE_ROWS = 64
_DEFAULT_BATCH_SIZE = 4096


class StreamKeywords(RowKeywords, CorpusKeywords, total=False):
    """The settings that `vlmtap.stream` shares with a job."""

    limit: int | None
    max_failed_share: float | None


def stream(
    corpus: CorpusSource,
    engine: "str | LocalEngine",
    *,
    tap: str | None = None,
    taps: str | Sequence[str] | None = None,
    unit: Literal["token", "request"] = "token",
    batch_size: int | None = None,
    buffer_bytes: int = 256 << 20,
    read_ahead_bytes: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    api_key: str | None = None,
    retry_for: float = 1800,
    **settings: Unpack[StreamKeywords],
) -> Stream:
    """Return a torch IterableDataset that runs a corpus through a model as it is read, and stores nothing.

    ```python
    for batch in vlmtap.stream("photos/", "http://127.0.0.1:8000", tap="layer.12:image"):
        train(batch["features"])
    ```

    Under torch.distributed, every rank must make this call.

    Args:
        corpus: A path, a glob or rows in memory, as `vlmtap.extract` takes them.
        engine: The URL of a service, or an engine from `vlmtap.load`.
        tap: The tap to deliver. The default is the engine's.
        taps: Several taps, with `unit="request"`.
        unit: `token` gives the shuffled batches of `Store.shuffled`, and `request` gives whole records.
        batch_size: The number of token rows in a batch, by default 4,096.
        buffer_bytes: The size of the shuffle buffer. Each DataLoader worker has its own.
        read_ahead_bytes: How many bytes of features may be computed before they are needed. The default is
            `buffer_bytes`.
        rank: This process's rank in distributed training. The default is torch.distributed's.
        world_size: The number of ranks. Give it together with `rank`, or give neither.
        api_key: The service's key. The default is VLMTAP_API_KEY.
        retry_for: How many seconds to wait for a service that has stopped answering.
        **settings: A job's corpus, prompt, generation and edit keywords, `limit` and `max_failed_share`.
            `seed` also selects the order, so give every rank the same one.
    """
    values: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    _check_arguments(corpus, unit, batch_size, values)
    if tap is not None and taps is not None:
        raise UsageError("give either tap or taps")
    batch_size = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    read_ahead_bytes = buffer_bytes if read_ahead_bytes is None else read_ahead_bytes
    check_whole("batch_size", batch_size, 1)
    if not min(buffer_bytes, read_ahead_bytes, retry_for) >= 0:
        raise UsageError("buffer_bytes, read_ahead_bytes and retry_for cannot be negative")
    rank, world_size = find_rank(rank, world_size)
    edits: Any = {name: values[name] for name in EditKeywords.__annotations__ if name in values}
    with errors_name_keywords():
        backend = _connect(engine, api_key, retry_for, edits)
        job = Job.check(
            corpus, os.devnull, tap or taps or backend.default_taps, values | {"service": "stream"}
        )
        rows = CorpusRows(job.corpus, job.settings.limit)
    if rows.count < world_size:
        raise UsageError(f"the corpus has {rows.count} rows for {world_size} ranks; use fewer ranks")
    seed, partition = job.sampling.seed, Partition(rows.count, rank, world_size)
    load: Callable[..., Any] = job.loader()
    runner = RowRunner(backend, partial(load, refer=backend.reads_files), int(read_ahead_bytes))
    is_paced = unit == "token" and world_size > 1
    sample, counts = _run_sample(rows, runner, seed, world_size, measure=is_paced)
    fixed = {
        "corpus": rows.digest,
        "model": backend.fingerprint,
        "requests": _digest_requests(job, edits),
        "unit": unit,
        "seed": seed,
        "world_size": world_size,
    }
    if unit == "token":
        fixed |= {"batch_size": int(batch_size), "buffer_bytes": int(buffer_bytes)}
    tokens_per_row = (
        estimate_tokens_per_row(counts) if rows.count > _SAMPLE_ROWS else sum(counts) / len(counts)
    )
    if uses_process_group := _is_process_group(rank, world_size):
        tokens_per_row = _agree(fixed, tokens_per_row, world_size)
    shuffler, steps = None, partition.most_rows
    if unit == "token":
        shuffler = _shuffler(sample, batch_size, buffer_bytes, tokens_per_row)
        steps = partition.batches(tokens_per_row, batch_size)
    plan = StreamPlan(
        rows,
        runner,
        partition,
        seed,
        sample,
        shuffler,
        steps if world_size > 1 else None,
        job.settings.max_failed_share,
        uses_process_group,
        fixed | {"rank": rank},
    )
    return Stream(plan, [field.name for field in job.corpus.meta_type or ()])


def _check_arguments(corpus: CorpusSource, unit: str, batch_size: int | None, values: dict[str, Any]) -> None:
    for name in values.keys() & {"model", *EngineKeywords.__annotations__}:
        raise UsageError(f"{name} is set by whoever starts the engine; give it to vlmtap.load or the service")
    check_keywords(values, StreamKeywords.__annotations__)
    if hasattr(corpus, "map_batches"):
        raise UsageError(
            "a Ray Dataset has no fixed order to divide among ranks or to resume in; "
            "stream its files, or use vlmtap.transform"
        )
    if unit not in ("token", "request"):
        raise UsageError(f"unit must be 'token' or 'request', not {unit!r}")
    if unit == "request" and batch_size is not None:
        raise UsageError("unit='request' gives one record at a time; give batch_size to the DataLoader")


def _connect(engine: "str | LocalEngine", api_key: str | None, retry_for: float, edits: Any) -> StreamEngine:
    if isinstance(engine, str):
        return Service(engine, api_key, retry_for, edits)
    from vlmtap.local.engine import LocalEngine  # It imports transformers, which a service's user can spare.

    if not isinstance(engine, LocalEngine):
        raise UsageError(f"give a service's URL or an engine from vlmtap.load, not {type(engine).__name__}")
    return LoadedEngine(engine, edits)


def _run_sample(
    rows: CorpusRows, runner: RowRunner, seed: int, world_size: int, measure: bool
) -> tuple[Record, list[int]]:
    """Return a record and, with `measure`, the numbers of tokens of a random sample of rows.

    A wrong tap or edit fails every row, so it shows here and not in the training loop.
    """
    sample, counts, failures = None, [], list[Failure]()
    chosen = islice(rows.shuffled(seed, 0, range(rows.count)), _SAMPLE_ROWS)
    runner = runner if measure else replace(runner, read_ahead_bytes=0)
    with closing(runner.results(chosen, world_size)) as results:
        for result in results:
            if isinstance(result, Failure):
                failures.append(result)
                continue
            sample = sample or result
            counts.append(len(token_rows(result, next(iter(result.columns.values())))["ids"]))
            if not measure:
                break
    if sample is None:
        raise UsageError(
            f"all {len(failures)} rows that were tried failed, "
            f"such as {failures[0].id!r}: {failures[0].cause}"
        )
    return sample, counts


def _shuffler(sample: Record, batch_size: int, buffer_bytes: int, tokens_per_row: float) -> TokenShuffler:
    column, *others = sample.columns.values()
    if others:
        raise UsageError(
            f"a batch of tokens holds one tap, not {len(sample.columns)}; name one with tap=, "
            "or add unit='request'"
        )
    capacity = buffer_capacity(column, buffer_bytes, batch_size)
    return TokenShuffler(column, sample, batch_size, capacity, tokens_per_row)


def _digest_requests(job: Job, edits: Any) -> str:
    chosen = (job.prompt_settings, job.sampling, job.frame_settings)
    facts = [
        job.taps,
        [settings and settings.model_dump(mode="json", exclude={"seed"}) for settings in chosen],
        job.corpus.layout.reading(),
        request_body(None, (), Fields(**edits)),
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _is_process_group(rank: int, world_size: int) -> bool:
    group = torch.distributed
    is_started = group.is_available() and group.is_initialized()
    return is_started and world_size > 1 and (rank, world_size) == (group.get_rank(), group.get_world_size())


def _agree(settings: dict[str, Any], tokens_per_row: float, world_size: int) -> float:
    """Check that all ranks stream the same, and return one estimate for all, since a sampled row may fail."""
    ranks: list[Any] = [None] * world_size
    torch.distributed.all_gather_object(ranks, (settings, tokens_per_row))
    for name in settings:
        if any(theirs.get(name) != settings[name] for theirs, _ in ranks):
            raise UsageError(f"the ranks' streams differ in their {name}; give every rank the same")
    return max(estimate for _, estimate in ranks)
