"""Finds the rows that crash an engine, by halving a batch. Jobs and `transform` both use this."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from vlmtap.deployments.batch import EngineCrashError

CRASHES_TO_BLAME = 2
"""A row is blamed after this many crashes. A single crash may only mean that its node was preempted."""

_Row = TypeVar("_Row")


def bisect_crashes(
    rows: tuple[_Row, ...],
    run: Callable[[tuple[_Row, ...], int], None],
    is_finished: Callable[[_Row], bool] = lambda _: False,
) -> Iterator[tuple[_Row, str]]:
    """Runs all the rows, and yields each one that crashes the engine, with the cause.

    `run(rows, most_crashes)` raises `EngineCrashError` once the engine has crashed that many times.
    `is_finished` tells which rows were done before a crash. Nothing else may use the engine meanwhile.
    """
    if not rows:
        return
    try:
        run(rows, CRASHES_TO_BLAME if len(rows) == 1 else 1)
        return
    except EngineCrashError as error:
        cause = f"the engine died each time it ran this row: {error}"
    left = tuple(row for row in rows if not is_finished(row))
    if len(rows) == 1:
        yield from ((row, cause) for row in left)
        return
    middle = len(left) // 2
    for half in (left[:middle], left[middle:]):
        yield from bisect_crashes(half, run, is_finished)
