"""Parses edits, `POINT[:TOKENS]+CHANGE`, and loads the tensors that they name."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import PROMPT_SELECTIONS, Sample, Slice, Tap, parse_tap

Tensors = Mapping[str, np.ndarray]
"""The tensors that edits refer to, by name. Each is float32 `[rows, width]`."""

_EDIT = re.compile(
    r"(?P<place>[^+=\[]+)\+(?P<change>add|ablate|set|scale)"
    r"\[\s*(?:(?P<tensor>[A-Za-z]\w*)\s*(?:,|(?=\])))?(?P<factor>[^\]]*)\]",
    re.ASCII,
)
_ATTENTION_WEIGHTS = re.compile(r"layer\.[-0-9.*,]+\.attention\b")
_FORMS = "write it as POINT[:TOKENS] and one of +add[T], +add[T,S], +ablate[T], +set[T] and +scale[S]"


@dataclass(frozen=True)
class Edit:
    """A parsed edit, such as `layer.8:image+add[T,4]`."""

    place: Tap
    """The point and the selections, as a tap without operations."""
    change: str
    """`add`, `ablate`, `set` or `scale`."""
    tensor: str | None
    factor: float

    def __str__(self) -> str:
        factor = repr(self.factor) if self.change in ("add", "scale") else None
        return f"{self.place}+{self.change}[{','.join(filter(None, (self.tensor, factor)))}]"

    @property
    def needs_the_end(self) -> bool:
        """Whether the tokens that it selects depend on where generation ends."""
        for one in self.place.selections:
            if one in PROMPT_SELECTIONS:
                return False
            from_the_end = isinstance(one, Slice) and min(one.start or 0, one.stop or 0) < 0
            if from_the_end or isinstance(one, Sample) or one in ("last_step", "before"):
                return True
        return False

    def values(self, tensors: Tensors, width: int) -> np.ndarray:
        """Return its tensor as `[rows, width]`, after checking the shape. `scale` gets one row of zeros."""
        if self.tensor is None:
            return np.zeros((1, width), np.float32)
        if (values := tensors.get(self.tensor)) is None:
            problem = (
                f"no tensor {self.tensor!r} was given; add it to tensors, or as --tensor {self.tensor}=FILE"
            )
        elif values.shape[1] != width or (len(values) > 1 and self.change != "set"):
            rows = " or [rows, width]" * (self.change == "set")
            problem = (
                f"{self.tensor} is {list(values.shape)}; it must be [width]{rows}, with a width of {width}"
            )
        elif self.change == "ablate" and not values.any():
            problem = f"{self.tensor} is zero, and so has no direction"
        else:
            return values
        raise BadRequestError(f"edit '{self}': {problem}")


def parse_edit(text: str) -> Edit:
    if _ATTENTION_WEIGHTS.match(text.strip()):
        raise BadRequestError(
            f"edit {text!r}: attention weights cannot be edited, since vLLM's kernel never stores them; "
            "edit the attention's output instead, which is layer.N.attn"
        )
    wrong = BadRequestError(f"edit {text!r}: {_FORMS}")
    if not (match := _EDIT.fullmatch(text.strip())):
        raise wrong
    change, tensor, number = match["change"], match["tensor"], match["factor"].strip()
    takes_number = change == "scale" or (change == "add" and bool(number))
    try:
        place, factor = parse_tap(match["place"]), float(number) if takes_number else 1.0
    except BadRequestError as error:
        raise BadRequestError(f"edit {text!r}: {str(error).partition(': ')[2]}") from None
    except ValueError:
        raise wrong from None
    if place.ops or (change == "scale") != (tensor is None) or bool(number) != takes_number:
        raise wrong
    if not abs(factor) <= float(np.finfo(np.float32).max):
        raise BadRequestError(f"edit {text!r}: its factor must be finite in float32")
    return Edit(place, change, tensor, factor)


def named_tensors(edits: Iterable[str] | None, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Load the tensors that the edits name, or all of them if `edits` is None.

    Each value in `given` is a tensor, an array or the path of a file. The unused ones are not read.
    """
    names = given.keys() if edits is None else {parse_edit(edit).tensor for edit in edits}
    return {name: _as_rows(name, value) for name, value in given.items() if name in names}


def tensor_digest(values: np.ndarray) -> str:
    return hashlib.sha256(repr(values.shape).encode() + values.tobytes()).hexdigest()[:32]


def _as_rows(name: str, value: Any) -> np.ndarray:
    import torch

    try:
        loaded = _read(name, os.fspath(value)) if isinstance(value, str | os.PathLike) else value
        rows = torch.as_tensor(loaded if torch.is_tensor(loaded) else np.array(loaded, np.float32))
    except (OSError, ValueError, TypeError, OverflowError, EOFError) as error:
        raise BadRequestError(f"cannot read the tensor {name}: {error}") from None
    rows = torch.atleast_2d(rows.detach().to("cpu", torch.float32, copy=True))
    if rows.ndim != 2 or not rows.numel() or not rows.isfinite().all():
        raise BadRequestError(f"the tensor {name} must be finite, and [width] or [rows, width]")
    return rows.contiguous().numpy()


def _read(name: str, path: str) -> Any:
    import safetensors.torch

    path = os.path.expanduser(path)
    if path.lower().endswith(".npy"):
        return np.load(path, allow_pickle=False)
    try:
        found = safetensors.torch.load_file(path)
    except safetensors.SafetensorError:
        raise ValueError(f"{path} is no .npy or safetensors file, and a pickle is never read") from None
    if name not in found and len(found) != 1:
        raise ValueError(f"{path} holds {', '.join(found)}; give the tensor one of those names")
    return found[name] if name in found else next(iter(found.values()))
