"""PyTorch versions of the Triton kernels of vLLM's sampler, for the settings that vlmtap's requests have.

Each takes the arguments of the function or kernel that it replaces. `logits` are `[requests, vocabulary]`,
and `states` has each request's row in the sampler's tables.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

_SAMPLER = "vllm.v1.worker.gpu.sample"


def register() -> None:
    register_kernels(
        {
            "vllm.v1.worker.gpu.metrics.logits.get_num_nans": _count_nans,
            "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": _keep_likeliest,
            f"{_SAMPLER}.logit_bias.apply_logit_bias": _apply_bias,
            f"{_SAMPLER}.penalties.bincount": _note_seen_tokens,
            f"{_SAMPLER}.penalties.apply_penalties": _penalise_repeats,
            f"{_SAMPLER}.gumbel.apply_temperature": _apply_temperature,
            f"{_SAMPLER}.gumbel.gumbel_sample": _sample,
            f"{_SAMPLER}.logprob.compute_token_logprobs": _logprobs,
            f"{_SAMPLER}.logprob._ranks_kernel": _ranks,
        }
    )


def _count_nans(logits: Tensor) -> Tensor:
    return logits.isnan().sum(1, dtype=torch.int32)


def _keep_likeliest(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    return apply_top_k_top_p_pytorch(logits, top_k, top_p, allow_cpu_sync=True)


def _apply_bias(
    logits: Tensor,
    states: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed: Tensor,
    bias_counts: Tensor,
    biased: Tensor,
    biases: Tensor,
    least_lengths: Tensor,
    stop_counts: Tensor,
    _: Tensor,
    stops: Tensor,
    *options: Any,
) -> None:
    for row, state, position in zip(logits, states.tolist(), positions.tolist(), strict=True):
        if allowed_counts[state]:
            tokens = allowed[state, : allowed_counts[state]]
            kept = row[tokens]
            row.fill_(-torch.inf)[tokens] = kept
        row[biased[state, : bias_counts[state]]] += biases[state, : bias_counts[state]]
        if position + 1 < least_lengths[state]:
            row[stops[state, : stop_counts[state]]] = -torch.inf


def _note_seen_tokens(
    states: Tensor, tokens: Tensor, _: Tensor, lengths: Tensor, in_prompt: Tensor, counts: Tensor, *more: Any
) -> None:
    """A repetition penalty treats the prompt and the output alike, so one table serves both."""
    for state in states.tolist():
        counts[state] = torch.bincount(tokens[state, : lengths[state]], minlength=counts.shape[1])[
            : counts.shape[1]
        ]


def _penalise_repeats(
    logits: Tensor,
    states: Tensor,
    tokens: Tensor,
    places: Tensor,
    penalties: Tensor,
    frequency: Tensor,
    presence: Tensor,
    in_prompt: Tensor,
    counts: Tensor,
) -> None:
    assert not (frequency.any() or presence.any()), "vlmtap's requests have only a repetition penalty"
    penalty = torch.where(counts[states] > 0, penalties[states, None], 1)
    logits.copy_(torch.where(logits > 0, logits / penalty, logits * penalty))


def _apply_temperature(logits: Tensor, states: Tensor, temperatures: Tensor) -> None:
    logits /= torch.where(temperatures[states] > 0, temperatures[states], 1)[:, None]


def _sample(
    logits: Tensor, states: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, **_: Any
) -> Tensor:
    """The largest logit after Gumbel noise, which depends only on the request's seed and the position."""
    tokens = logits.argmax(1)
    for place in temperatures[states].nonzero().flatten().tolist():
        key = int(seeds[states[place]]) % 2**64, int(positions[place])
        noise = np.random.default_rng(key).gumbel(size=logits.shape[1])
        tokens[place] = (logits[place] + torch.from_numpy(noise)).argmax()
    return tokens


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(1).gather(1, tokens.long())


def _ranks(ranks: Tensor, logits: Tensor, stride: int, tokens: Tensor, *_: Any, **options: Any) -> None:
    ranks.copy_((logits >= logits.gather(1, tokens[:, None])).sum(1))
