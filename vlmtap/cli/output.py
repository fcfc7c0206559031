"""Where a command's text goes: results in columns, and libraries' logs into a file."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


@contextmanager
def logs_to_file() -> Iterator[tuple[TextIO, str]]:
    """Send this process's output, and its children's, to a file. Yields the real stderr and the path."""
    log, path = tempfile.mkstemp(prefix=time.strftime("vlmtap-%Y%m%d-%H%M%S-"), suffix=".log")
    with open(os.dup(1), "w") as stdout, open(os.dup(2), "w", buffering=1, errors="replace") as stderr:
        _point_at(log, log)
        os.close(log)
        own_warnings = logging.StreamHandler(stderr)
        own_warnings.setLevel(logging.WARNING)
        logging.getLogger("vlmtap").addHandler(own_warnings)
        try:
            yield stderr, path
        finally:
            logging.getLogger("vlmtap").removeHandler(own_warnings)
            _point_at(stdout.fileno(), stderr.fileno())


def _point_at(stdout: int, stderr: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
