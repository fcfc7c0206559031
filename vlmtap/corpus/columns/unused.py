"""Finds unused columns that may belong to the model's input, so that the job can stop and ask."""

import re
from typing import Any

from vlmtap.corpus.columns.roles import Columns, FirstRows, plain_name, quoted
from vlmtap.corpus.settings import NO_COLUMN, CorpusSettings
from vlmtap.errors import UsageError

_PART_OF_PROMPT = re.compile(
    r"[a-j]|input|hint|context|passage|history|(answer)?(choice|option|candidate)s?([a-j]|\d\d?)?"
)
_UNIT = r"(time|timestamp|sec|secs|second|seconds|s|ms|frame)?"
_START = re.compile(rf"(video|clip|segment|time)?(start|begin){_UNIT}|timestamps?|segment|span")
_END = re.compile(rf"(video|clip|segment|time)?(end|stop){_UNIT}")

_USUAL_PARTS = ("input", "hint", "context", "choices", "options", "candidates")


def is_filled(value: Any) -> bool:
    if isinstance(value, float):
        return value == value  # NaN is how pandas writes an empty cell
    return bool(value) if isinstance(value, str | bytes | list | dict) else value is not None


def prompt_parts(names: list[str]) -> list[str]:
    """The columns whose names suggest that they continue the question, such as its choices."""
    found = [name for name in names if _PART_OF_PROMPT.fullmatch(plain_name(name))]
    # Single letters count as choices only if there is an A. Otherwise they are more likely a height or a
    # class.
    has_letters = "a" in map(plain_name, found)
    return [name for name in found if has_letters or len(plain_name(name)) > 1]


def check_unused_columns(sample: FirstRows, columns: Columns, settings: CorpusSettings) -> None:
    unused = [name for name in sample if name not in columns.read and any(map(is_filled, sample[name]))]
    questions = []
    if columns.prompt and not settings.prompt_column:
        parts = prompt_parts(unused)
        if parts := [name for name in parts if plain_name(name) != "history" or not settings.history_column]:
            template = " ".join(f"{{{name}}}" for name in (columns.prompt, *parts))
            questions.append(
                f"{quoted(parts)} may be part of each row's prompt; join the columns with "
                f"--prompt-template {template!r}, or ask only the question with "
                f"--prompt-column {columns.prompt!r}"
            )
    asks_start, asks_end = _open_bounds(columns, settings)
    starts = [name for name in unused if asks_start and _START.fullmatch(plain_name(name))]
    ends = [name for name in unused if asks_end and _END.fullmatch(plain_name(name))]
    if bounds := {role: names[0] for role, names in (("start", starts), ("end", ends)) if names}:
        flags = " ".join(f"--{role}-column {name!r}" for role, name in bounds.items())
        questions.append(
            f"{quoted([*starts, *ends])} may bound each row's clip; if they are seconds, cut the clips with "
            f"{flags}, or pass them over with --{next(iter(bounds))}-column none"
        )
    if questions:
        raise UsageError(". Also, ".join(questions))


def names_to_watch(sample: FirstRows, columns: Columns, settings: CorpusSettings) -> set[str]:
    """Return the columns that would have stopped the job if a row of the sample had filled them."""
    names = set()
    if columns.prompt and not settings.prompt_column:
        names |= {*_USUAL_PARTS, *prompt_parts(list(sample))} - {"history"}
    for is_open, usual, pattern in zip(
        _open_bounds(columns, settings), ("start", "end"), (_START, _END), strict=True
    ):
        if is_open:
            names |= {usual, *(name for name in sample if pattern.fullmatch(plain_name(name)))}
    return {name for name in names - set(columns.read) if not any(map(is_filled, sample.get(name, ())))}


def _open_bounds(columns: Columns, settings: CorpusSettings) -> tuple[bool, bool]:
    """Return whether the start column and the end column of video clips are still undecided."""
    given = settings.start_column, settings.end_column
    is_open = columns.are_videos and NO_COLUMN not in given
    return is_open and given[0] is None, is_open and given[1] is None
