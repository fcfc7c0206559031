"""What a job reports: a progress bar while it runs, and a summary when it ends."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TextIO

from tqdm import tqdm

from vlmtap.types.record import Failure

ALREADY_STORED = "already stored"


@dataclass(frozen=True)
class Summary:
    """What a job did. `stored`, `failed` and `skipped` add up to the input's rows, within its limit."""

    output: str
    stored: int
    """Rows that this run stored."""
    failed: int
    """Rows listed under `_errors/`. The next run tries them again."""
    skipped_rows: dict[str, int]
    """The other rows, counted by the reason why they did not run."""
    seconds: float
    """The time from the first row sent to the last row stored, without the engine's start."""
    example_failure: Failure | None = None
    errors: str = "_errors"
    """The folder, within `output`, that lists the failed rows."""
    relabelled: int = 0
    """The number of skipped rows whose stored labels were updated."""
    skipped_files: dict[str, int] = field(default_factory=dict)
    """The input's files that are no part of a row, counted by extension."""

    @property
    def skipped(self) -> int:
        return sum(self.skipped_rows.values())

    def describe_failures(self) -> str:
        example = self.example_failure
        such_as = f", such as {example.id!r}: {example.cause}" if example else ""
        return (
            f"{count_rows(self.failed)} failed{such_as}\n"
            f"Failed rows are listed in {self.output}/{self.errors}; the same command tries them again"
        )

    def __str__(self) -> str:
        skipped, lines = dict(self.skipped_rows), []
        if self.stored or self.failed:
            rate = self.stored / self.seconds if self.stored else 0
            lines.append(
                f"Stored {count_rows(self.stored)} in {self.output} "
                f"({tqdm.format_interval(self.seconds)}, {rate:,.2f} rows/s)"
            )
        elif not self.relabelled:
            done = skipped.pop(ALREADY_STORED, 0)
            lines.append(
                "Nothing to do"
                + (f": {count_rows(done)} {ALREADY_STORED}" if done else "")
                + f" in {self.output}"
            )
        if self.relabelled:
            lines.append(f"Updated the labels of {count_rows(self.relabelled)} in {self.output}")
        for reason, count in skipped.items():
            lines.append(f"Skipped {count_rows(count)}{' ' if reason == ALREADY_STORED else ': '}{reason}")
        if self.skipped_files:
            counts = Counter(self.skipped_files).most_common()
            kinds = ", ".join(f"{count:,} {extension or 'with no extension'}" for extension, count in counts)
            lines.append(f"Files passed over: {kinds}")
        if self.failed:
            lines.append(self.describe_failures())
        return "\n".join(lines)


def count_rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


class _LoggedBar(tqdm):
    """A progress bar that prints a line for each update, for logs that cannot redraw a line."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg != "":
            print(self, file=self.fp, flush=True)
        return True


def progress_bar(total: int, console: TextIO) -> tqdm:
    # Shards finish in bursts, so only the average since the start gives a steady time left.
    layout = "{percentage:3.0f}% {bar} {n:,}/{total:,} rows, {rate_noinv_fmt}, {remaining} left{postfix}"
    options = {
        "total": total,
        "file": console,
        "unit": " rows",
        "smoothing": 0,
        "miniters": 1,
        "leave": False,
    }
    if console.isatty():
        return tqdm(bar_format=layout, dynamic_ncols=True, **options)
    return _LoggedBar(bar_format=layout.replace(" {bar}", ""), mininterval=10, **options)
