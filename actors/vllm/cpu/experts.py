"""A mixture of experts in plain PyTorch: each expert runs once, on the tokens that chose it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import gelu, linear, silu
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from vlmtap.errors import UsageError

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}
_ROUTING = (
    *("top_k", "global_num_experts", "renormalize", "scoring_func", "routed_scaling_factor"),
    *("use_grouped_topk", "num_expert_group", "topk_group", "e_score_correction_bias"),
    "custom_routing_function",
)


class TorchExperts(UnquantizedFusedMoEMethod):
    is_monolithic = True
    """It also does the routing, for which vLLM would call a GPU kernel."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if (
            layer.activation.value not in _ACTIVATIONS
            or self.moe.has_bias
            or layer.apply_router_weight_on_input
        ):
            raise UsageError("this kind of mixture of experts has no CPU kernel; run the model on a GPU")
        self._activate = _ACTIVATIONS[layer.activation.value]
        self._router = CPURouter(**{name: getattr(layer, name) for name in _ROUTING})

    def apply_monolithic(
        self, layer: Any, x: torch.Tensor, router_logits: torch.Tensor, input_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        weights, experts = self._router.select_experts(hidden_states=x, router_logits=router_logits.float())
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in experts.unique().tolist():
            tokens, choices = (experts == expert).nonzero(as_tuple=True)
            gate, up = linear(x[tokens], layer.w13_weight[expert]).chunk(2, dim=-1)
            output = linear(self._activate(gate) * up, layer.w2_weight[expert])
            total.index_add_(0, tokens, output.float() * weights[tokens, choices, None])
        return total.to(x.dtype)
