"""The report that a job prints at its start: its rows, columns and guesses, and its first prompt."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import pyarrow as pa

from vlmtap.corpus.detect.description import column_parts, guesses
from vlmtap.errors import RequestError
from vlmtap.jobs.job import Job
from vlmtap.jobs.summary import count_rows
from vlmtap.types.engine_info import EngineInfo, check_token_limit
from vlmtap.types.request import Request

if TYPE_CHECKING:
    from vlmtap.actors.planning.plan import EnginePlan
    from vlmtap.actors.preprocess.layout import PromptLayout

_LONGEST_SHOWN = 1200
_LONGEST_RUN = 3


@dataclass(frozen=True)
class DryRunRow:
    request: Request
    layout: "PromptLayout | None"
    """The prompt's tokens. None for a job on a service, since the job does not load its processor."""

    @property
    def is_counted(self) -> bool:
        """Whether the tokens are counted. For a model with no family file, only the engine can count."""
        return self.layout is not None and len(self.layout.images) >= len(self.request.images)


class DryRun:
    """Loads and preprocesses a job's rows, without loading the model's weights."""

    def __init__(self, job: Job, plan: "EnginePlan | None") -> None:
        self._load, self._plan = job.loader(), plan
        self.failures: list[str] = []
        if plan is not None:
            from vlmtap.actors.preprocess.prompt_processor import PromptProcessor

            self._prompt_processor = PromptProcessor(plan)

    def run(self, rows: pa.Table) -> Iterator[DryRunRow]:
        """Yields the rows that would reach the model, and adds the others to `failures`."""
        requests, unreadable = self._load(rows)
        self.failures += [f"{failure.id!r}: {failure.cause}" for failure in unreadable]
        for request in requests:
            try:
                yield DryRunRow(request, self._layout(request))
            except RequestError as error:
                self.failures.append(f"{request.id!r}: {error}")

    def describe(self, row: DryRunRow) -> str:
        if self._plan is None or row.layout is None:
            size, text = "before the service's chat template", _untemplated_prompt(row.request)
        else:
            count, text = len(row.layout.token_ids), _decoded_prompt(self._plan, row.layout.token_ids)
            size = f"{count:,} tokens" + ("" if row.is_counted else ", and an unknown number for its images")
        if len(text) > _LONGEST_SHOWN:
            text = f"{text[: _LONGEST_SHOWN // 2]} [...] {text[-_LONGEST_SHOWN // 2 :]}"
        # A corpus's text must not reach the terminal as control codes.
        lines = (
            "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
            for line in text.removesuffix("\n").split("\n")
        )
        return "\n  ".join([f"First prompt, of {row.request.id!r} ({size}):", *lines])

    def _layout(self, request: Request) -> "PromptLayout | None":
        if self._plan is None:
            return None
        layout, most = self._prompt_processor.prepare(request).layout, self._plan.info.max_tokens
        check_token_limit(
            len(layout.token_ids), len(layout.image_positions), request.sampling.max_new_tokens, most
        )
        if DryRunRow(request, layout).is_counted:
            from vlmtap.actors.engine.record_builder import RecordBuilder

            # This refuses what depends on the row's tokens, such as an index that is out of range.
            RecordBuilder(0, request, self._plan.info.catalog.bind(request.taps), layout)
        return layout


def describe_corpus(job: Job, rows: int) -> str:
    limit = job.settings.limit
    parts = column_parts(job.corpus)
    width = max(map(len, parts))
    lines = [count_rows(rows), *(f"  {part:{width}}  {source}" for part, source in parts.items())]
    lines += job.corpus.skipped(None if rows == limit else rows).describe()
    if job.corpus.layout.skips_undownloaded and rows == limit:  # Counting them would read the whole corpus.
        lines.append("Rows whose download failed in img2dataset are skipped")
    return "\n".join([*lines, *guesses(job.corpus)])


def default_tap_note(job: Job, info: EngineInfo) -> list[str]:
    if job.named_taps or not (recipe := info.catalog.recipe):
        return []
    return [f"The tap is {recipe.point}, with the prompt that this checkpoint's authors define"]


def describe_first_prompt(job: Job, plan: "EnginePlan | None") -> str:
    dry_run, head = DryRun(job, plan), job.corpus.head[: job.settings.limit]
    # Only if the first row fails are more images fetched.
    for rows in (head[:1], head[1:]):
        if row := next(dry_run.run(rows), None):
            return dry_run.describe(row)
    return "".join(f"The first rows will fail, such as {failure}" for failure in dry_run.failures[:1])


def _decoded_prompt(plan: "EnginePlan", token_ids: list[int]) -> str:
    """Decodes the tokens. A run of one token, such as an image's, is shown once with its length."""
    processor = plan.load_processor(plan.load_family())
    text, plain = "", []
    for token, run in groupby(token_ids):
        length = len(list(run))
        plain += [token] * (length if length <= _LONGEST_RUN else 1)
        if length > _LONGEST_RUN:
            text, plain = f"{text}{processor.decode(plain)}[x{length}]", []
    return text + processor.decode(plain)


def _untemplated_prompt(request: Request) -> str:
    if not isinstance(request.prompt, tuple):
        return str(request.prompt)
    return "\n".join(
        f"{turn.role}: " + "".join(part if isinstance(part, str) else "<image>" for part in turn.content)
        for turn in request.prompt
    )
