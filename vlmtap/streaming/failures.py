"""Counts and reports the rows of a stream that failed."""

import logging

from vlmtap.errors import VlmtapError
from vlmtap.types.record import Failure

_ROWS_BEFORE_JUDGING = 64
_FAILURES_AS_WARNINGS = 10

logger = logging.getLogger(__name__)


def report_failure(failure: Failure, failed: int, seen: int, max_failed_share: float) -> None:
    """Log the `failed`th failure among `seen` rows. Raise if there are too many."""
    level = logging.WARNING if failed <= _FAILURES_AS_WARNINGS else logging.INFO
    more = " (further failures are logged at the level INFO)" * (failed == _FAILURES_AS_WARNINGS)
    logger.log(level, "The stream leaves out the row %r: %s%s", failure.id, failure.cause, more)
    if seen >= _ROWS_BEFORE_JUDGING and failed > max_failed_share * seen:
        raise VlmtapError(
            f"stopped because {failed:,} of {seen:,} rows failed, such as {failure.id!r}: {failure.cause}; "
            "fix that, or raise max_failed_share"
        )
