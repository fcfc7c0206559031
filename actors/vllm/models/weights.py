"""Translates a checkpoint's tensor names for vLLM's model, and refuses tensors that vLLM would drop."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import starmap
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from vlmtap.actors.families import Family
from vlmtap.errors import UsageError
from vlmtap.patching import replaced

Weights = Iterable[tuple[str, torch.Tensor]]


@contextmanager
def translating_weight_names(family: Family) -> Iterator[None]:
    create = BaseModelLoader.create_model

    def create_and_prepare(*args: Any, **kwargs: Any) -> Any:
        model = create(*args, **kwargs)
        for path, module in model.named_modules():
            if isinstance(module, ParallelLMHead) and hasattr(module, "weight"):
                module.weight.data.zero_()  # A checkpoint may lack it, and every request samples a token.
            elif isinstance(module, LinearBase) and module.bias is None and hasattr(module, "load_weights"):
                module.load_weights = partial(_without_bias, path, module.load_weights)
        load = model.load_weights
        model.load_weights = lambda weights: load(starmap(family.engine_weight, weights))
        return model

    with replaced(BaseModelLoader, "create_model", create_and_prepare):
        yield


def _without_bias(path: str, load: Any, weights: Weights) -> Any:
    """Load a layer that has no bias, and refuse a nonzero one, which vLLM would silently skip."""

    def checked(name: str, weight: torch.Tensor) -> tuple[str, torch.Tensor]:
        if name == "bias" and weight.any():
            raise UsageError(
                f"the checkpoint has a bias for {path}, which vLLM would drop; "
                "set attention_bias or mlp_bias in its config.json"
            )
        return name, weight

    return load(starmap(checked, weights))
