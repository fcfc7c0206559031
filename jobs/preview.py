"""`--dry-run`: estimates what a job would store, from its first rows and without weights."""

from dataclasses import dataclass
from statistics import fmean

from tqdm import tqdm

from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.corpus.readers.sample import HEAD_ROWS
from vlmtap.errors import UsageError
from vlmtap.jobs.extraction import planned
from vlmtap.jobs.job import Job
from vlmtap.jobs.listing import first_rows
from vlmtap.jobs.resume.backlog import count_corpus_rows
from vlmtap.jobs.startup_report import DryRun, default_tap_note, describe_corpus
from vlmtap.jobs.summary import count_rows
from vlmtap.taps.compact import packed_row_bytes
from vlmtap.types.record import Column


@dataclass(frozen=True)
class ColumnSize:
    column: Column
    row_counts: list[int] | None
    """The number of feature rows in each sampled request. None if only the engine can count them."""

    @property
    def shape(self) -> str:
        if self.column.one_row:
            return f"[{self.column.width}]"
        if self.row_counts is None:
            return f"[unknown, {self.column.width}]"
        fewest, most = min(self.row_counts), max(self.row_counts)
        return f"[{most if fewest == most else f'{fewest} to {most}'}, {self.column.width}]"

    @property
    def mean_bytes(self) -> float | None:
        counts = [1] if self.column.one_row else self.row_counts
        if counts is None:
            return None
        if self.column.compact:
            return fmean(counts) * packed_row_bytes(self.column.compact, self.column.width)
        return fmean(counts) * self.column.width * (4 if self.column.dtype == "float32" else 2)


@dataclass(frozen=True)
class Preview:
    startup_report: str
    rows: int
    sampled: int
    sizes: list[ColumnSize]
    failures: list[str]

    def table(self) -> list[tuple[str, ...]]:
        cells = [
            (
                size.column.name,
                size.shape,
                size.column.compact or size.column.dtype,
                _format_bytes(size.mean_bytes, self.rows),
            )
            for size in self.sizes
        ]
        return [("column", "shape", "dtype", "size"), *cells]

    def __str__(self) -> str:
        known = [size.mean_bytes for size in self.sizes if size.mean_bytes is not None]
        total = (
            f"about {_format_bytes(sum(known), self.rows)}"
            if len(known) == len(self.sizes)
            else "an unknown size"
        )
        text = f"{count_rows(self.rows)}, {total} of features, going by the first {self.sampled}"
        return text + (
            f"\n{len(self.failures)} of those would fail, such as {self.failures[0]}" if self.failures else ""
        )


def preview_job(job: Job, verbose: bool) -> Preview:
    if job.settings.service:
        raise UsageError("--dry-run reads the model's own processor; give --model in place of --service")
    with planned(job, verbose) as (job, plan, info):
        rows = count_corpus_rows(job.corpus, job.settings.limit)
        if not rows:
            raise UsageError("the corpus has no rows")
        corpus = "\n".join([describe_corpus(job, rows), *default_tap_note(job, info)])
        sampled = min(rows, HEAD_ROWS)
        head = first_rows(job.corpus.dataset(), sampled).take_batch(sampled, batch_format="pyarrow")
    dry_run, taps = DryRun(job, plan), info.catalog.bind(job.taps)
    tried = list(dry_run.run(head))
    if not tried:
        raise UsageError(f"every sampled row would fail, such as {dry_run.failures[0]}")
    counts = [
        RecordBuilder(0, row.request, taps, row.layout).most_rows()
        for row in tried
        if row.layout and row.is_counted
    ]
    known = len(counts) == len(tried)
    sizes = [
        ColumnSize(column, [count[column.name] for count in counts] if known else None)
        for column in job.columns(info)
    ]
    return Preview(f"{corpus}\n{dry_run.describe(tried[0])}", rows, sampled, sizes, dry_run.failures)


def _format_bytes(size: float | None, times: int = 1) -> str:
    return "unknown" if size is None else tqdm.format_sizeof(size * times, "B")
