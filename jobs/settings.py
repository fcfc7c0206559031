"""The settings of a job itself, as opposed to those of its corpus, prompt or model."""

from pydantic import Field

from vlmtap.types.settings import Settings


class JobSettings(Settings):
    limit: int | None = Field(None, ge=1, description="use only the corpus's first N rows")
    service: str | None = Field(
        None, min_length=1, description="feed this running Serve application instead of starting engines"
    )
    batch_size: int | None = Field(None, ge=1, description="the most rows in a shard (default: about 256 MB)")
    redo_changed: bool = Field(False, description="extract again the stored rows whose text or image changed")
    add_taps: bool = Field(False, description="run only these new taps, for the rows that the store has")
    max_failed_share: float = Field(
        0.5, ge=0, le=1, description="stop when more than this share of rows fail"
    )
