"""Finds the modules of vLLM's model that operations need: the final norm and the output head."""

import copy
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank, tensor_model_parallel_all_gather
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from vlmtap.actors.worker.operations import Operations, OutputHead
from vlmtap.errors import UsageError
from vlmtap.taps.heads import read_head


def find_operations(model: Any, norm: Any, heads: dict[str, list[str]], config: Any) -> Operations:
    """Build this rank's `Operations`. `heads` maps each head's name to its path and digest.

    Call this before any hook is installed on the norm, because the norm is copied.
    """
    device, loaded = config.device_config.device, {}
    for name, (path, digest) in heads.items():
        if (head := read_head(name, path)).shape().digest != digest:
            raise UsageError(f"the head {name} in {path} has changed since it was first read; start again")
        loaded[name] = head.to(device)
    if not get_pp_group().is_last_rank:
        return Operations(loaded, join=_join)
    norm = copy.deepcopy(norm).float()
    output = _find_output_head(model)
    if output is not None and not _agrees(output, model, config.model_config.dtype):
        output = None
    return Operations(loaded, getattr(norm, "forward_native", norm.forward), output, _join)


def _join(columns: torch.Tensor) -> torch.Tensor:
    return tensor_model_parallel_all_gather(columns.contiguous())


def _find_output_head(model: Any) -> OutputHead | None:
    for owner in model.modules():
        if isinstance(scaling := getattr(owner, "logits_processor", None), LogitsProcessor):
            layer = getattr(owner, "lm_head", None) or getattr(
                getattr(owner, "model", None), "embed_tokens", None
            )
            weight = getattr(layer, "weight", None)
            if weight is None or weight.ndim != 2 or weight.itemsize < 2 or not weight.is_floating_point():
                return None
            share = weight.data, getattr(layer, "bias", None), get_tensor_model_parallel_rank() * len(weight)
            return OutputHead(*share, scaling.org_vocab_size, scaling.scale, scaling.soft_cap, _join)
    return None


@torch.inference_mode()
def _agrees(output: OutputHead, model: Any, dtype: torch.dtype) -> bool:
    """Whether `output` reproduces the model's own logits. A model may process them in some further way."""
    row = torch.randn(1, output.weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    row = row.to(output.weight.device, dtype)
    ours, own = output.logits(row.float()), model.compute_logits(row)
    differs = torch.zeros_like(ours[:, :1])
    if own is not None:  # Only the first rank may get them.
        differs += own.shape != ours.shape or (own - ours).norm() > 16 * torch.finfo(dtype).eps * ours.norm()
    return not _join(differs).any()
