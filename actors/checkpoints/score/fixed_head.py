"""Small heads whose weights follow from a recipe, such as the difference of two logits."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from vlmtap.actors.checkpoints.cache import cache_folder, write_metadata
from vlmtap.actors.checkpoints.checkpoint import Pooler
from vlmtap.actors.checkpoints.convert.own_head import write_linear

_FILE = "head.safetensors"


@dataclass(frozen=True)
class FixedHead:
    """A linear layer without a bias. Each node writes it to its own cache."""

    weight: list[list[float]]
    activation: str
    folder: Path

    def write_metadata(self, folder: Path) -> None:
        write_linear(folder / _FILE, {"weight": torch.tensor(self.weight)}, self.activation)

    def write(self) -> None:
        write_metadata(self, self.folder, lambda: None)


def with_fixed_head(pooler: Pooler, weight: list[list[float]], activation: str) -> Pooler:
    """Append a linear layer and an activation of `torch.nn` to the pooler's tap."""
    assert pooler.recipe is not None
    head = FixedHead(weight, activation, cache_folder("fixed head", weight, activation))
    head.write()
    name = f"score_{len(pooler.heads) + 1}"
    return replace(
        pooler,
        recipe=replace(pooler.recipe, tap=f"{pooler.recipe.tap}+head[{name}]"),
        heads=pooler.heads | {name: str(head.folder / _FILE)},
        writers=(*pooler.writers, head.write),
    )


def with_activation(pooler: Pooler, labels: int, activation: str) -> Pooler:
    """Apply an activation to each of the pooler's scores."""
    return (
        pooler
        if activation == "Identity"
        else with_fixed_head(pooler, torch.eye(labels).tolist(), activation)
    )


def with_token_logits(pooler: Pooler, positive: int, negative: int | None, activation: str) -> Pooler:
    """Score with the next token's logit of `positive`, less that of `negative` if there is one."""
    assert pooler.recipe is not None
    tokens = [positive] if negative is None else [positive, negative]
    recipe = replace(pooler.recipe, tap=f"final:last+logits+cols[{','.join(map(str, tokens))}]")
    return with_fixed_head(replace(pooler, recipe=recipe), [[1.0, -1.0][: len(tokens)]], activation)
