"""Refuses to resume a store whose rows were read from the corpus by different rules."""

from vlmtap.corpus import Corpus
from vlmtap.corpus.columns.roles import KEY
from vlmtap.corpus.detect.description import has_numbered_rows
from vlmtap.corpus.redaction import redacted_array
from vlmtap.corpus.rows.layout import CorpusLayout
from vlmtap.errors import UsageError
from vlmtap.store import Manifest, open_location, read_shard_ids
from vlmtap.store.format.parquet import list_parquet
from vlmtap.store.format.shards import SHARDS

ID_RULES = {"row_ids": "2"}
"""The version of the id rules, which a store records. Without it, ids may hold URLs' credentials."""


def check_resumable(url: str, stored: Manifest, corpus: Corpus) -> None:
    if "corpus" not in stored.settings:  # a service wrote the store
        return
    if reason := _other_input(stored.settings["corpus"], corpus.layout):
        raise UsageError(f"cannot resume {url}: {reason}, or use a new output")
    if stored.versions.keys().isdisjoint(ID_RULES) and _has_signed_ids(url, corpus):
        raise UsageError(
            f"cannot resume {url}: its ids were made from URLs with their passwords or signatures, and "
            "this job's ids leave those out, so each row would be stored twice; use a new output"
        )


def _other_input(stored: dict[str, str], layout: CorpusLayout) -> str | None:
    """Explain a difference in how the corpus is read that arises even with an unchanged command.

    Other differences are reported when the manifests are compared.
    """
    current, settings = layout.reading(), layout.settings
    if (name := stored.get("answer_column")) and not (layout.columns.answer or settings.answer_column):
        return (
            f"its rows had the column {name!r} appended as the answer, and this job would keep it as a "
            f"label; to append it, add --answer-column {name!r}"
        )
    has_own_text = layout.columns.prompt or layout.columns.messages or layout.columns.prompt_template
    for role in ("prompt", "messages"):
        flag = f"{role}_column"
        if (name := stored.get(flag)) and not (has_own_text or getattr(settings, flag)):
            return (
                f"its rows took their text from the column {name!r}, and this job would not; "
                f"to use the column, add --{role}-column {name!r}"
            )
    if "history_column" in current and "history_column" not in stored:
        return (
            f"its rows were run without the earlier turns in {layout.columns.history!r}; "
            "to leave them out, add --history-column none"
        )
    if "closing_answer" in current and "closing_answer" not in stored:
        return (
            "its rows were run with each conversation's closing assistant turn; "
            "to keep that turn, drop --answer-column none and name the store's taps"
        )
    return None


def _has_signed_ids(url: str, corpus: Corpus) -> bool:
    columns = corpus.layout.columns
    if columns.id == KEY or (not columns.id and has_numbered_rows(corpus)):
        return False
    has_digests = not columns.id and (columns.texts or not columns.by_path)
    if has_digests and columns.has_credentials:  # A digest does not show what it was made from.
        return True
    shards = (file.name for file in list_parquet(open_location(url), SHARDS))
    return any(redacted_array(ids) != ids for ids in (read_shard_ids(url, name) for name in shards))
