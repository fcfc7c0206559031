"""Delivers whole records, and as many of them on every rank."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass

from vlmtap.streaming.state import Progress
from vlmtap.types.record import Failure, Record


@dataclass(repr=False)
class StreamedRecord(Record):
    """A `Record` from a stream. Its `meta` holds the corpus's own columns, such as labels."""

    is_padding: bool = False
    """Whether this repeats an earlier record, only so that this rank takes as many steps as the others."""


def padded_records(
    results: Iterator[Record | Failure],
    rows: int,
    sample: Record,
    progress: Progress,
    count_failure: Callable[[Failure], None],
) -> Iterator[StreamedRecord]:
    """Yield the records of a worker's `rows` rows. `results` starts at the row `progress.row`.

    If the number of steps is fixed, the latest record, or else `sample`, stands in for each missing one.
    """
    latest = sample
    while not progress.is_finished:
        result = next(results, None)
        if isinstance(result, Failure):
            count_failure(result)
        elif result is not None:
            latest = result
        progress.row = min(progress.row + 1, rows)
        if progress.steps_left is not None:
            progress.steps_left -= 1
        progress.is_finished = progress.row == rows and not progress.steps_left
        if result is latest or progress.steps_left is not None:
            # The caller may replace a record's tensors, for example to move them to a device.
            fields = {name: copy(value) for name, value in vars(latest).items()}
            yield StreamedRecord(**fields, is_padding=result is not latest)
