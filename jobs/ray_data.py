"""How a job runs its Ray Data pipelines: quietly, and with errors that read as one line."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ray.data import Dataset
from ray.exceptions import OutOfMemoryError

from vlmtap.errors import VlmtapError


def configured(dataset: Dataset, ordered: bool = False) -> Dataset:
    """Returns a copy with the job's execution settings, and leaves the caller's dataset unchanged."""
    dataset = Dataset.copy(dataset, _deep_copy=True)
    context = dataset.context
    context.enable_progress_bars = False
    context.execution_options.preserve_order = ordered
    context.max_errored_blocks = 0  # a dropped block would be lost rows
    context.execution_no_progress_timeout_s = -1  # feeders have their own, which allows for restarts
    return dataset


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise a worker's VlmtapError as itself, without the wrappers and tracebacks that Ray adds."""
    try:
        yield
    except Exception as error:
        link: BaseException | None = error
        while link is not None:
            if isinstance(link, VlmtapError) and not hasattr(link, "traceback_str"):
                if link is error:
                    raise
                raise link from None
            if isinstance(link, OutOfMemoryError):
                raise VlmtapError(
                    "Ray killed one of the job's workers because its node ran out of memory; "
                    "free some, or lower --batch-size, then run the same command to resume"
                ) from error
            link = getattr(link, "cause", None) or link.__cause__
        raise


@contextmanager
def ray_logs(verbose: bool) -> Iterator[None]:
    """Silences Ray Data and Serve unless `verbose`. They ignore the level that `ray.init` was given."""
    loggers = [] if verbose else [logging.getLogger(name) for name in ("ray.data", "ray.serve")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
