"""A stream's place in its epoch, which `state_dict` saves."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from vlmtap.errors import UsageError

_ADVICE = {
    "corpus": "its ids or their order have changed",
    "model": "the engine runs other weights, settings, heads or default edits",
    "requests": "its taps, prompt, columns or edits differ",
}


@dataclass
class Progress:
    """How far one DataLoader worker has got. It holds no features, which are computed again on resuming."""

    epoch: int
    worker: int
    workers: int
    steps_left: int | None
    """The number of items to come, or None if it is not fixed. It does not count down `batches`."""
    row: int = 0
    """The first of the worker's rows that has not been delivered in full, or that is in the buffer."""
    offset: int = 0
    """How many tokens of that row earlier fillings of the buffer delivered."""
    counts: tuple[int, ...] = ()
    """The number of tokens of each row in the buffer, from `row` on."""
    batches: int = 0
    """How many batches have been drawn from this filling of the buffer."""
    tokens_before: int = 0
    """The number of tokens of all rows before `row`."""
    failed: int = 0
    is_finished: bool = False

    @property
    def is_midway(self) -> bool:
        return not self.is_finished and bool(self.row or self.offset or self.batches)


def save_state(progress: Progress, settings: Mapping[str, Any]) -> dict[str, Any]:
    return vars(progress) | {"settings": dict(settings)}


def load_state(state: Mapping[str, Any], settings: Mapping[str, Any]) -> Progress:
    """Return the saved progress. Refuse that of another stream, since rows would be lost or repeated."""
    names = [field.name for field in fields(Progress)]
    if not isinstance(state, Mapping) or not {*names, "settings"} <= state.keys():
        raise UsageError("this is not the state_dict of a stream; give a DataLoader's to the DataLoader")
    for name, value in settings.items():
        if (saved := state["settings"].get(name)) == value:
            continue
        if name in _ADVICE:
            raise UsageError(f"the state is that of a stream with other {name!r}: {_ADVICE[name]}")
        fix = "save and load one state for each rank" if name == "rank" else "resume with the same value"
        raise UsageError(f"the state was saved with {name}={saved!r}, not {value!r}; {fix}")
    progress = Progress(**{name: state[name] for name in names})
    progress.counts = tuple(progress.counts)  # JSON turns it into a list.
    return progress
