"""Parses edits, `POINT[:TOKENS][+COLUMNS]+CHANGE`, and loads the tensors that they name."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vlmtap.errors import BadRequestError
from vlmtap.taps.parser import (
    Op,
    Selection,
    Tap,
    counts_from_the_end,
    keeps_only_prompt,
    parse_tap,
    split_outside_brackets,
)

Tensors = Mapping[str, np.ndarray]
"""The tensors that edits refer to, by name. Each is float32 `[rows, width]`."""

MOST_DIRECTIONS = 1024
"""The most rows of a subspace. Making them orthonormal takes time that grows with their cube."""

_NAME, _NUMBER = r"\s*(?P<name>[A-Za-z]\w*)\s*", r"(?P<number>[^,\]]+)"
_CHANGES = {
    "add": rf"\[{_NAME}(,{_NUMBER})?\]",
    "ablate": rf"\[{_NAME}\]",
    "set": rf"\[{_NAME}\]",
    "scale": rf"\[{_NUMBER}\]",
    "clamp": rf"\[{_NAME},\s*(?P<latent>[0-9]{{1,9}})\s*,{_NUMBER}\]",
    "block": "",
}
"""The pattern of each change's arguments."""
_FORMS = (
    "write it as POINT[:TOKENS], then +heads[...] or +cols[...] to change only those, and then one of "
    "+add[T], +add[T,S], +ablate[T], +set[T], +scale[S], +clamp[HEAD,LATENT,VALUE] and +block"
)
_BLOCK_FORM = "layer.N.attention[QUERIES]:KEYS+block"


@dataclass(frozen=True)
class Edit:
    """A parsed edit, such as `layer.8:image+add[T,4]`."""

    place: Tap
    """The point and the selections, as a tap without operations."""
    change: str
    """`add`, `ablate`, `set`, `scale`, `clamp` or `block`."""
    tensor: str | None = None
    factor: float = 1.0
    """The S of `add` and `scale`, or the value that `clamp` gives its latent."""
    columns: tuple[Op, ...] = ()
    """The `+heads` and `+cols` that choose the columns to change. Without any, all columns change."""
    head: str | None = None
    """For `clamp`, the autoencoder's name."""
    latent: int | None = None

    def __str__(self) -> str:
        factor = self.factor if self.change in ("add", "scale", "clamp") else None
        listed = ",".join(
            str(one) for one in (self.tensor, self.head, self.latent, factor) if one is not None
        )
        return f"{replace(self.place, ops=self.columns)}+{self.change}" + (f"[{listed}]" if listed else "")

    @property
    def needs_the_end(self) -> bool:
        """Whether the tokens that it selects depend on where generation ends."""
        return _needs_the_end(self.place.selections) or _needs_the_end(self.place.queries)

    def values(self, tensors: Tensors, width: int, columns: np.ndarray | None = None) -> np.ndarray:
        """Return its tensor as `[rows, changed columns]`, after checking the shape.

        `columns` are those that it changes, or None for all. A change with no tensor gets one row of zeros.
        """
        count = width if columns is None else len(columns)
        if self.tensor is None:
            return np.zeros((1, count), np.float32)
        values = tensors.get(self.tensor)
        if values is not None and columns is not None and values.shape[1] == width != count:
            values = values[:, columns]
        if values is None:
            problem = (
                f"no tensor {self.tensor!r} was given; add it to tensors, or as --tensor {self.tensor}=FILE"
            )
        elif values.shape[1] != count:
            widths = width if count == width else f"{count} for the chosen columns, or {width} for all"
            problem = (
                f"{self.tensor} is {list(values.shape)}; it must be [width] or [rows, width], "
                f"with a width of {widths}"
            )
        elif self.change == "ablate" and not values.any():
            problem = f"{self.tensor} is zero, and so has no direction"
        elif self.change == "ablate" and len(values) > MOST_DIRECTIONS:
            problem = f"{self.tensor} has {len(values)} directions; at most {MOST_DIRECTIONS} can be removed"
        else:
            return values
        raise BadRequestError(f"edit '{self}': {problem}")


def _needs_the_end(chain: Iterable[Selection]) -> bool:
    for selection in chain:
        if keeps_only_prompt(selection):
            return False
        if counts_from_the_end(selection):
            return True
    return False


def parse_edit(text: str) -> Edit:
    def refuse(reason: str) -> BadRequestError:
        return BadRequestError(f"edit {text!r}: {reason}")

    *parts, last = split_outside_brackets(text.strip(), "+")
    change, where = last.partition("[")[0], "+".join(parts)
    if change != "block" and re.match(r"(layer|vision)\.[-0-9.*,]+\.attention\b", text.strip()):
        raise refuse(
            f"attention weights can only be blocked, as in {_BLOCK_FORM}; "
            "to change what a decoder's heads return, edit layer.N.z"
        )
    if not parts or change not in _CHANGES or any(part.partition("[")[0] in _CHANGES for part in parts[1:]):
        raise refuse(_FORMS)
    if not (match := re.fullmatch(change + _CHANGES[change], last, re.ASCII)):
        raise refuse(_FORMS)
    arguments = match.groupdict()
    try:
        place, factor = parse_tap(where), float(arguments.get("number") or 1)
    except BadRequestError as error:
        raise refuse(str(error).removeprefix(f"tap {where!r}: ")) from None
    except ValueError:
        raise refuse(_FORMS) from None
    if place.name or place.each_query or any(op.name not in ("heads", "cols") for op in place.ops):
        raise refuse(_FORMS)
    if not abs(factor) <= float(np.finfo(np.float32).max):
        raise refuse("its number must be finite in float32")
    if change == "block" and not (re.fullmatch(r"layer\..+\.attention", place.point) and place.selections):
        raise refuse(f"+block takes the decoder's attention and the keys to hide; write it as {_BLOCK_FORM}")
    edit = Edit(replace(place, ops=()), change, arguments.get("name"), factor, place.ops)
    if change != "clamp":
        return edit
    if place.ops:
        raise refuse(f"an autoencoder reads and writes whole rows; drop {place.ops[0]}")
    return replace(edit, tensor=None, head=edit.tensor, latent=int(arguments["latent"]))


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
