"""`Stream`, the torch IterableDataset that `vlmtap.stream` returns."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from vlmtap.errors import UsageError
from vlmtap.store.read.column_names import ColumnResolver
from vlmtap.store.read.shuffle.dataset import check_whole
from vlmtap.store.read.top_examples import Examples, TopExamples
from vlmtap.streaming.corpus_rows import CorpusRows
from vlmtap.streaming.failures import report_failure
from vlmtap.streaming.partition import Partition, Share
from vlmtap.streaming.records import padded_records
from vlmtap.streaming.runner import RowRunner
from vlmtap.streaming.state import Progress, load_state, save_state
from vlmtap.streaming.token_batches import TokenShuffler, token_rows
from vlmtap.types.record import Column, Failure, Record

_MOST_WORKERS = 1024
_UNSET = -1

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class StreamPlan:
    """All that is decided before the first epoch."""

    rows: CorpusRows
    runner: RowRunner
    partition: Partition
    seed: int
    sample: Record
    """One of the stream's records."""
    shuffler: TokenShuffler | None
    """None if whole records are delivered."""
    steps: int | None
    """The number of items that each rank yields in an epoch, or None if there is only one rank."""
    max_failed_share: float
    uses_process_group: bool
    """Whether the ranks are those of torch.distributed."""
    settings: dict[str, Any]
    """All that must be the same for a saved state to be resumed."""


class Stream(IterableDataset[Any]):
    """A torch IterableDataset of features that are computed as they are read. `vlmtap.stream` creates it.

    In each epoch, every row of the corpus runs once across all ranks and DataLoader workers.
    """

    def __init__(self, plan: StreamPlan, meta_columns: list[str]) -> None:
        self._plan = plan
        self.columns: dict[str, Column] = dict(plan.sample.columns)
        """The `Column` of each tap, by name."""
        self.meta_columns = meta_columns
        """The names of the corpus's own columns, such as labels."""
        self.rows = plan.rows.count
        """The number of rows in the corpus, over all ranks."""
        self.skipped = plan.rows.skipped
        """The counts of the corpus's lines and files that are not rows, such as comments."""
        self._progress: Progress | None = None
        self._is_resuming = False
        # These are shared with a DataLoader's workers.
        self._epoch = torch.tensor(_UNSET).share_memory_()
        self._failed = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()
        self._is_in_workers = torch.tensor(False).share_memory_()

    @property
    def epoch(self) -> int:
        """The epoch of the next pass: that of a loaded state, or else the last that was set."""
        if self._progress and (self._is_resuming or self._epoch == _UNSET):
            return self._progress.epoch
        return max(int(self._epoch), 0)

    @property
    def failed(self) -> int:
        """How many of this rank's rows have failed so far in the latest pass, over all DataLoader workers."""
        return int(self._failed.sum())

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which selects the order of the next pass. Give every rank the same number."""
        check_whole("epoch", epoch, 0)
        self._epoch.fill_(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the place just after the last item that was delivered. Each rank has its own."""
        if self._is_in_workers and get_worker_info() is None:
            raise UsageError(
                "the stream is read by a DataLoader's workers, so only they know its place; "
                "use torchdata's StatefulDataLoader and its state_dict, or num_workers=0"
            )
        progress = self._progress
        if progress is None or (not self._is_resuming and progress.epoch != self.epoch):
            progress = self._start(self.epoch)
        return save_state(progress, self._plan.settings)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a state that `state_dict` returned."""
        self._progress, self._is_resuming = load_state(state, self._plan.settings), True
        self._is_in_workers.fill_(get_worker_info() is not None)

    def __iter__(self) -> Iterator[Any]:
        self._progress = progress = self._resumed() or self._start(self._chosen_epoch())
        self._is_resuming = False
        self._is_in_workers.fill_(get_worker_info() is not None)
        self._failed[progress.worker], self._failed[progress.workers :] = progress.failed, 0
        return self._items(progress, self._share(progress.worker, progress.workers), self._plan.shuffler)

    def top_examples(
        self, column: str | None = None, *, latents: Iterable[int] | None = None, k: int = 16
    ) -> dict[int, Examples]:
        """Run the whole corpus, and return each latent's strongest examples, as `Store.top_examples` does."""
        chosen = stream_column(self, column)
        top = TopExamples(chosen, latents, k)
        for record in scan_records(self):
            top.add(token_rows(record, chosen))
        first, *others = gather_from_ranks(self, top)
        for other in others:
            first.merge(other)
        return first.result()

    def __repr__(self) -> str:
        return f"<vlmtap stream of {self.rows:,} rows: {', '.join(self.columns)}>"

    def _chosen_epoch(self) -> int:
        return self.epoch if self._epoch == _UNSET else int(self._epoch)

    def _resumed(self) -> Progress | None:
        """Return the loaded state, if the next pass continues it."""
        if not self._is_resuming or (saved := self._progress) is None:
            return None
        if saved.epoch != (epoch := self._chosen_epoch()):
            if saved.is_midway:
                raise UsageError(
                    f"the state was saved during epoch {saved.epoch}, but set_epoch chose {epoch}; "
                    f"continue with set_epoch({saved.epoch})"
                )
            return None
        if (saved.worker, saved.workers) != _this_worker():
            raise UsageError(
                f"the state is that of worker {saved.worker} of {saved.workers}; resume with the same "
                "num_workers, and with workers use torchdata's StatefulDataLoader"
            )
        return replace(saved)

    def _share(self, worker: int, workers: int) -> Share:
        return self._plan.partition.share(worker, workers, self._plan.steps)

    def _start(self, epoch: int) -> Progress:
        share = self._share(*_this_worker())
        return Progress(epoch, *_this_worker(), share.steps, is_finished=not (share.steps or share.rows))

    def _items(self, progress: Progress, share: Share, shuffler: TokenShuffler | None) -> Iterator[Any]:
        plan, seen = self._plan, progress.row

        def counted(result: Record | Failure) -> Record | Failure:
            nonlocal seen
            seen += 1
            return result

        def count_failure(failure: Failure) -> None:
            progress.failed += 1
            self._failed[progress.worker] = progress.failed
            report_failure(failure, progress.failed, seen, plan.max_failed_share)

        rows = plan.rows.shuffled(plan.seed, progress.epoch, share.rows, progress.row)
        sharers = progress.workers * (plan.partition.world_size if plan.runner.engine.is_shared else 1)
        with closing(plan.runner.results(rows, sharers)) as running:
            results = map(counted, running)
            if shuffler is None:
                yield from padded_records(results, len(share.rows), plan.sample, progress, count_failure)
            else:
                seed = [plan.seed, progress.epoch, share.rows.stop]
                yield from shuffler.batches(results, len(share.rows), seed, progress, count_failure)


def _this_worker() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def stream_column(stream: Stream, name: str | None) -> Column:
    """Return the named column, or the only one."""
    return ColumnResolver("the stream", stream.columns).one(name)


def scan_records(stream: Stream) -> Iterator[Record]:
    """Run the corpus once, without moving the stream's place in its epoch.

    The ranks of torch.distributed divide the rows, so join their results with `gather_from_ranks`.
    """
    plan = stream._plan
    partition = plan.partition if plan.uses_process_group else Partition(plan.rows.count, 0, 1)
    share = partition.share(0, 1, None)
    stream._failed.zero_()
    return stream._items(Progress(0, 0, 1, None, is_finished=not share.rows), share, None)


def gather_from_ranks(stream: Stream, value: _Value) -> list[_Value]:
    """Return the value of each rank that shared in `scan_records`."""
    if not stream._plan.uses_process_group:
        return [value]
    values = [value] * stream._plan.partition.world_size
    torch.distributed.all_gather_object(values, value)
    return values
