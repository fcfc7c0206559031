"""Counts of the rows and files in a corpus that do not become requests."""

import posixpath
from collections import Counter
from dataclasses import dataclass, field

from vlmtap.corpus.schema import unicode_text

_MOST_NAMED = 8


@dataclass(frozen=True)
class Skipped:
    rows: Counter[str] = field(default_factory=Counter)
    """The number of skipped rows by reason, such as "comment"."""
    files: Counter[str] = field(default_factory=Counter)
    """The number of skipped files by extension, such as ".txt", or "" for none."""

    def __add__(self, other: "Skipped") -> "Skipped":
        return Skipped(self.rows + other.rows, self.files + other.files)

    def add_file(self, name: str) -> None:
        self.files[unicode_text(posixpath.splitext(name)[1].lower())] += 1

    def describe(self) -> list[str]:
        kinds = {"Rows that are skipped": self.rows, "Files that are passed over": self.files}
        return [f"{title}: {_listed(counts)}" for title, counts in kinds.items() if counts]


def _listed(counts: Counter[str]) -> str:
    most = counts.most_common(_MOST_NAMED)
    if rest := counts.total() - sum(count for _, count in most):
        most.append(("other", rest))
    return ", ".join(f"{kind or 'no extension'} ({count:,})" for kind, count in most)
