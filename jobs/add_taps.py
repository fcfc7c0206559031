"""Helps a job with `--add-taps`, which runs a store's rows again and stores more taps beside them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from vlmtap.corpus.answer_use import IMAGE_POINTS
from vlmtap.jobs.resume.redo import apply_replacements
from vlmtap.jobs.summary import ALREADY_STORED, Summary
from vlmtap.store import Manifest, WriteSession, open_location
from vlmtap.store.format.manifest import read_manifest
from vlmtap.store.write.additions import AdditionSession
from vlmtap.taps.parser import IMAGE_SELECTIONS, Selection, parse_tap

_IN_THE_PROMPT = ("last", "prompt", "image", "text", "answer", *IMAGE_SELECTIONS)


def see_only_the_prompt(taps: Sequence[str]) -> bool:
    """Whether the taps read only the prompt, so that generating tokens cannot change them."""

    def in_prompt(selections: Sequence[Selection]) -> bool:
        return any(first in _IN_THE_PROMPT for first in selections[:1])

    return all(
        tap.point.startswith(IMAGE_POINTS)
        or (in_prompt(tap.selections) and in_prompt(tap.queries or ["last"]))
        for tap in map(parse_tap, taps)
    )


@contextmanager
def write_session(url: str, manifest: Manifest, adding: bool) -> Iterator[WriteSession]:
    stored = read_manifest(open_location(url)) if adding else None
    with WriteSession(url, stored or manifest) as session:
        apply_replacements(session)  # A job that was killed may have left some.
        if stored is None:
            yield session
            return
        with AdditionSession(session, manifest) as addition:
            yield addition


def summary_of_addition(summary: Summary, session: AdditionSession) -> Summary:
    """Counts the rows that the session rejected as failed. An earlier run may have stored some of them."""
    rejected = len(session.rejected)
    of_this_run = min(rejected, summary.stored)
    skipped = Counter(summary.skipped_rows) - Counter({ALREADY_STORED: rejected - of_this_run})
    return replace(
        summary,
        stored=summary.stored - of_this_run,
        skipped_rows=dict(skipped),
        failed=summary.failed + rejected,
        example_failure=summary.example_failure or next(iter(session.rejected), None),
        errors=f"{session.folder}/{summary.errors}",
    )
