"""What a job reports: a progress bar while it runs, and a summary when it ends."""

from dataclasses import dataclass
from typing import TextIO

from tqdm import tqdm

from vlmtap.record import Failure


@dataclass(frozen=True)
class Summary:
    output: str
    stored: int
    """Rows that this run stored."""
    skipped: int
    """Rows that were stored already."""
    failed: int
    """Rows listed under `_errors/`. The next run tries them again."""
    seconds: float
    """From the first row sent to the last row stored, without the engine's start."""
    example_failure: Failure | None = None
    errors: str = "_errors"
    """The folder, within `output`, that lists the failed rows."""

    def __str__(self) -> str:
        if not self.stored and not self.failed:
            return f"Nothing to do: {count_rows(self.skipped)} already stored in {self.output}"
        rate = self.stored / self.seconds if self.stored else 0
        lines = [
            f"Stored {count_rows(self.stored)} in {self.output} "
            f"({tqdm.format_interval(self.seconds)}, {rate:,.2f} rows/s)"
        ]
        if self.skipped:
            lines.append(f"Skipped {count_rows(self.skipped)} already stored")
        if failure := self.example_failure:
            lines.append(f"{count_rows(self.failed)} failed, such as {failure.id!r}: {failure.cause}")
            lines.append(
                f"Failed rows are listed in {self.output}/{self.errors}; the same command tries them again"
            )
        return "\n".join(lines)


def count_rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


class _LoggedBar(tqdm):
    """One line per update, for logs such as `ray job logs` that cannot redraw a line."""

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
