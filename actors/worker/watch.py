"""Whether a hook saw the batch that was announced."""

from dataclasses import dataclass


@dataclass
class RowCounter:
    """One point during one batch. A tower may show its rows over several calls."""

    expected: int
    per_token: bool
    seen: int = 0
    calls: int = 0

    def saw(self, rows: int) -> None:
        self.seen += rows
        self.calls += 1

    def miscount(self, point: str) -> str | None:
        padded = self.per_token and self.calls == 1 and self.seen > self.expected
        if self.seen == self.expected or padded:
            return None
        return f"{point} showed {self.seen} rows for a batch of {self.expected}"
