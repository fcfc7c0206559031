"""`Site` and `DecoderTable`, which say where each point is in vLLM's model and how to read it.

The catalog, the hooks, the buffers of a compiled engine and early exit are all derived from them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from vlmtap.actors.families.tower_attention import ReadTowerAttention
from vlmtap.types.settings import DType

Terms = Sequence[torch.Tensor]
"""Tensors of shape `[rows, width]` whose sum is a point's value."""


def stream(output: Any) -> Terms:
    """Return the terms of the residual stream from a block's output.

    A vLLM block may return `(hidden, residual)` and leave their addition to the next norm.
    """
    terms = output if isinstance(output, tuple | list) else (output,)
    return [term for term in terms if term is not None]


def first(output: Any) -> Terms:
    return stream(output)[:1]


def _hidden_input(args: Terms) -> Terms:
    return [tensor for tensor in args if tensor.is_floating_point()][:1]


@dataclass(frozen=True)
class Site:
    """Where one point is in vLLM's model, and how to read it."""

    module: str | None
    """The path of the module to hook, or None if no single module gives the point."""
    width: int
    read: Callable[[Any], Terms] = first
    """Extracts the point from the module's output, or from its tensor arguments if `reads_input`."""
    reads_input: bool = False
    fused: int | None = None
    """The point's index among the outputs of a fused projection, such as 1 for k in `qkv_proj`."""
    units: int = 1
    """The number of units, such as heads, in which tensor parallelism splits the point's columns.

    With 1, every rank holds all columns.
    """
    paths: tuple[str, ...] = ()
    """The module paths by which a tap may also name it."""
    engine_paths: tuple[str, ...] = ()
    """Paths that name this point in vLLM's model, but a different point in transformers' model."""
    listed: bool = True
    """False for a decoder point that a tap can name only by a module path. The tower's are all listed."""
    editable: bool = False
    """Whether edits work here: `read` returns the model's own tensors, and all that follows uses them."""
    attends: bool = False
    """Whether the point is attention weights, with one column for each unit.

    `module` is then vLLM's attention layer, and `read` returns its queries.
    """
    skips_hooks: bool = False
    """Whether the model calls `module.forward` directly, which bypasses forward hooks."""
    head_size: int | None = None
    """If the point's columns are attention heads side by side, the number of columns that each head has."""
    tower_attention: ReadTowerAttention | None = None
    """For a tower's attention weights, gets the queries and keys from a call of `module`."""

    def under(self, parent: str) -> "Site":
        def joined(paths: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(f"{parent}.{path}" for path in paths)

        module = f"{parent}.{self.module}"
        return replace(self, module=module, paths=joined(self.paths), engine_paths=joined(self.engine_paths))


class DecoderTable:
    """Lists a decoder's points. This base class is used for decoders with no table of their own.

    A subclass guarantees that its blocks return the residual stream. The engine may then stop after any
    block, spread the blocks over pipeline stages and compile them.
    """

    model_types: ClassVar[tuple[str, ...]] = ()
    """The `model_type` values of the text configs that this table describes."""
    rowwise_mlp: ClassVar[bool] = False
    """Whether the MLP module takes one tensor and computes each of its rows independently."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def known(self) -> bool:
        return bool(self.model_types)

    @property
    def splits_into_stages(self) -> bool:
        return self.known

    @property
    def kv_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.config.num_attention_heads

    @property
    def head_size(self) -> int:
        config = self.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def dtypes(self, gpu: bool) -> tuple[DType, ...]:
        """Return the dtypes in which vLLM can run this decoder."""
        return "float32", "bfloat16", "float16"

    def key_shape(self, index: int) -> tuple[int, int]:
        """Return the number of KV heads in block `index`, and the size of a head."""
        return self.kv_heads, self.head_size

    def block(self, index: int) -> dict[str, Site]:
        """Return the points inside a block, keyed by suffix, such as `mlp`. Paths are relative to it."""
        return {}

    def sites(self) -> dict[str, Site]:
        """Return all of the decoder's points, by name.

        Paths are relative to the decoder, whose blocks are called `layers` and whose final norm is `norm`.
        """
        width = self.config.hidden_size
        sites = {"embed": Site("layers.0", width, _hidden_input, reads_input=True, editable=True)}
        for index in range(self.config.num_hidden_layers):
            name, path = f"layer.{index}", f"layers.{index}"
            sites[name] = Site(path, width, stream, paths=(path,), editable=self.known)
            sites |= {f"{name}.{part}": site.under(path) for part, site in self.block(index).items()}
        return sites | {"final": Site("norm", width, paths=("", "norm"), editable=True)}
