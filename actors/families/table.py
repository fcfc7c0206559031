"""The point table. The catalog, the hooks, the compiled buffers and early exit all follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from vlmtap.types.settings import DType

Terms = Sequence[torch.Tensor]
"""Tensors whose sum is a point's rows."""


def stream(output: Any) -> Terms:
    """A vLLM block may leave its last addition to the next norm, and return both terms."""
    terms = output if isinstance(output, tuple) else (output,)
    return [term for term in terms if term is not None]


def first(output: Any) -> Terms:
    return stream(output)[:1]


def _hidden_input(args: Terms) -> Terms:
    return [tensor for tensor in args if tensor.is_floating_point()][:1]


@dataclass(frozen=True)
class Site:
    """Where one point is in vLLM's model, and how to read it."""

    module: str | None
    """None for a point that no one module gives."""
    width: int
    read: Callable[[Any], Terms] = first
    """Gets the module's output, or its tensor arguments if `reads_input`."""
    reads_input: bool = False
    fused: int | None = None
    """The point's place among the outputs of a fused projection."""
    units: int = 1
    """Ranks share out its columns in so many units, such as heads. With one, every rank holds them all."""
    paths: tuple[str, ...] = ()
    """The module paths by which a tap may also name it."""
    engine_paths: tuple[str, ...] = ()
    """Paths that name it in vLLM's model, and another point in transformers'."""
    listed: bool = True
    """False for a point that is reached only through a path."""
    editable: bool = False
    """What `read` gives are the model's own tensors, and all that follows is computed from them."""
    attends: bool = False
    """`module` is vLLM's attention layer, and `read` gives its queries. The point has a column a unit."""
    skips_hooks: bool = False
    """The model calls the module's `forward`, not the module."""

    def under(self, parent: str) -> "Site":
        def joined(paths: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(f"{parent}.{path}" for path in paths)

        module = f"{parent}.{self.module}"
        return replace(self, module=module, paths=joined(self.paths), engine_paths=joined(self.engine_paths))


class DecoderTable:
    """A decoder's points. This class serves the decoders that have no table of their own.

    A subclass vouches that its blocks return the residual stream. The engine may then stop after any
    block, spread the blocks over stages and compile them.
    """

    model_types: ClassVar[tuple[str, ...]] = ()
    """Those of the text configs that it describes."""
    rowwise_mlp: ClassVar[bool] = False
    """The module of the point `mlp` takes one tensor, and treats each of its rows alone."""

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
        """Those that vLLM has kernels for."""
        return "float32", "bfloat16", "float16"

    def key_shape(self, index: int) -> tuple[int, int]:
        """One block's KV heads, and their size."""
        return self.kv_heads, self.head_size

    def block(self, index: int) -> dict[str, Site]:
        """The points inside one block, by the last part of their name. Paths start at the block."""
        return {}

    def sites(self) -> dict[str, Site]:
        """Paths start at the decoder, whose blocks are called `layers` and whose final norm `norm`."""
        width = self.config.hidden_size
        sites = {"embed": Site("layers.0", width, _hidden_input, reads_input=True, editable=True)}
        for index in range(self.config.num_hidden_layers):
            name, path = f"layer.{index}", f"layers.{index}"
            sites[name] = Site(path, width, stream, paths=(path,), editable=self.known)
            sites |= {f"{name}.{part}": site.under(path) for part, site in self.block(index).items()}
        return sites | {"final": Site("norm", width, paths=("", "norm"), editable=True)}
