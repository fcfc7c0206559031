"""What a job would store, worked out from a few rows and no weights."""

from dataclasses import dataclass
from statistics import fmean

from tqdm import tqdm

from vlmtap.actors.engine.assembly import Assembly
from vlmtap.actors.prepare.prompter import Prompter
from vlmtap.errors import RequestError, UsageError
from vlmtap.jobs.extraction import planned
from vlmtap.jobs.job import Job
from vlmtap.jobs.resume import find_backlog, first_rows
from vlmtap.jobs.summary import count_rows
from vlmtap.record import Column

_SAMPLE_ROWS = 16


@dataclass(frozen=True)
class ColumnSize:
    column: Column
    row_counts: list[int]
    """Feature rows in each sampled request."""

    @property
    def shape(self) -> str:
        fewest, most = min(self.row_counts), max(self.row_counts)
        rows = f"{most}" if fewest == most else f"{fewest} to {most}"
        return f"[{self.column.width}]" if self.column.one_row else f"[{rows}, {self.column.width}]"

    @property
    def mean_bytes(self) -> float:
        rows = 1 if self.column.one_row else fmean(self.row_counts)
        return rows * self.column.width * (4 if self.column.dtype == "float32" else 2)


@dataclass(frozen=True)
class Preview:
    rows: int
    sampled: int
    sizes: list[ColumnSize]
    failures: list[str]

    def table(self) -> list[tuple[str, ...]]:
        cells = [
            (size.column.name, size.shape, size.column.dtype, _format_bytes(size.mean_bytes * self.rows))
            for size in self.sizes
        ]
        return [("column", "shape", "dtype", "size"), *cells]

    def __str__(self) -> str:
        total = _format_bytes(self.rows * sum(size.mean_bytes for size in self.sizes))
        text = f"{count_rows(self.rows)}, about {total} of features, going by the first {self.sampled}"
        return text + (
            f"\n{len(self.failures)} of those would fail, such as {self.failures[0]}" if self.failures else ""
        )


def preview_job(job: Job, verbose: bool) -> Preview:
    if job.settings.service:
        raise UsageError("--dry-run reads the model's own processor; give --model in place of --service")
    with planned(job, verbose) as (plan, _):
        assert plan is not None
        rows = find_backlog(job.corpus.ids(), job.settings.limit, job.output, shards=[]).rows
        if not rows:
            raise UsageError("the corpus has no rows")
        sampled = min(rows, _SAMPLE_ROWS)
        sample = first_rows(job.corpus.dataset(), sampled).take_batch(sampled, batch_format="pyarrow")
        requests, unreadable = job.loader()(sample)
    failures = [f"{failure.id!r}: {failure.cause}" for failure in unreadable]
    counts, prompter, taps = [], Prompter(plan), plan.info.catalog.bind(job.taps)
    for request in requests:
        try:
            counts.append(Assembly(0, request, taps, prompter.prepare(request).layout).most_rows())
        except RequestError as error:
            failures.append(f"{request.id!r}: {error}")
    if not counts:
        raise UsageError(f"every sampled row would fail, such as {failures[0]}")
    sizes = [
        ColumnSize(column, [count[column.name] for count in counts]) for column in job.columns(plan.info)
    ]
    return Preview(rows, sampled, sizes, failures)


def _format_bytes(size: float) -> str:
    return tqdm.format_sizeof(size, "B")
