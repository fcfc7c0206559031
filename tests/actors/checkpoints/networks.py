"""Towers and decoders in plain torch, over weights under their published names."""

import torch
from torch.nn import functional

from tests.actors.checkpoints.builders import DECODER, PATCH, TOWER


def under(prefix, weights):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def linear(weights, name, x):
    return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def layer_norm(weights, name, x, epsilon):
    return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], epsilon)


def mlp(weights, first, second, x, activation=functional.gelu):
    return linear(weights, second, activation(linear(weights, first, x)))


def contrastive_tower(weights, pixels):
    """CLIP's or SigLIP's hidden states: the first block's input, then each block's output."""
    weights = under("vision_model.", weights)
    clip = "embeddings.class_embedding" in weights
    x = _patches(weights, pixels) + weights["embeddings.position_embedding.weight"]
    epsilon = 1e-5 if clip else 1e-6
    activation = (lambda x: x * (1.702 * x).sigmoid()) if clip else torch.nn.GELU("tanh")
    states = [layer_norm(weights, "pre_layrnorm", x, epsilon) if clip else x]
    for index in range(TOWER["num_hidden_layers"]):
        block, x = under(f"encoder.layers.{index}.", weights), states[-1]
        normed = layer_norm(block, "layer_norm1", x, epsilon)
        attended = _attend(*(linear(block, f"self_attn.{part}_proj", normed) for part in "qkv"))
        x = x + linear(block, "self_attn.out_proj", attended)
        states.append(
            x + mlp(block, "mlp.fc1", "mlp.fc2", layer_norm(block, "layer_norm2", x, epsilon), activation)
        )
    return states


def internvit(weights, pixels):
    weights = under("vision_model.", weights)
    states = [_patches(weights, pixels) + weights["embeddings.position_embedding"]]
    for index in range(TOWER["num_hidden_layers"]):
        block, x = under(f"encoder.layers.{index}.", weights), states[-1]
        attended = _attend(*linear(block, "attn.qkv", layer_norm(block, "norm1", x, 1e-6)).chunk(3, dim=-1))
        x = x + block["ls1"] * linear(block, "attn.proj", attended)
        states.append(
            x + block["ls2"] * mlp(block, "mlp.fc1", "mlp.fc2", layer_norm(block, "norm2", x, 1e-6))
        )
    return states


def decoder(weights, x):
    """Each block's output, then the final norm's, for a Llama or an InternLM2."""
    kv_heads = DECODER["num_key_value_heads"]
    group = DECODER["num_attention_heads"] // kv_heads
    outputs = []
    for index in range(DECODER["num_hidden_layers"]):
        block = under(f"model.layers.{index}.", weights)
        if "ffn_norm.weight" in block:
            norms, out = ("attention_norm", "ffn_norm"), "attention.wo"
            gate, up, down = (f"feed_forward.w{n}" for n in (1, 3, 2))
            fused = linear(block, "attention.wqkv", _rms_norm(block, norms[0], x))
            q, k, v = fused.view(len(x), kv_heads, group + 2, -1).split([group, 1, 1], dim=2)
        else:
            norms, out = ("input_layernorm", "post_attention_layernorm"), "self_attn.o_proj"
            gate, up, down = (f"mlp.{part}_proj" for part in ("gate", "up", "down"))
            q, k, v = (linear(block, f"self_attn.{p}_proj", _rms_norm(block, norms[0], x)) for p in "qkv")
        q = _rotate(q.reshape(len(x), kv_heads * group, -1))
        k = _rotate(k.reshape(len(x), kv_heads, -1)).repeat_interleave(group, dim=1)
        v = v.reshape(len(x), kv_heads, -1).repeat_interleave(group, dim=1)
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        scores += torch.full(scores.shape[1:], -torch.inf).triu(1)
        x = x + linear(block, out, torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))
        normed = _rms_norm(block, norms[1], x)
        x = x + linear(block, down, functional.silu(linear(block, gate, normed)) * linear(block, up, normed))
        outputs.append(x)
    return [*outputs, _rms_norm(weights, "model.norm", x)]


def _patches(weights, pixels):
    kernel, bias = (
        weights["embeddings.patch_embedding.weight"],
        weights.get("embeddings.patch_embedding.bias"),
    )
    rows = functional.conv2d(pixels, kernel, bias, stride=PATCH).flatten(2).transpose(1, 2)
    if "embeddings.class_embedding" not in weights:
        return rows
    return torch.cat([weights["embeddings.class_embedding"].expand(len(rows), 1, -1), rows], dim=1)


def _attend(q, k, v):
    q, k, v = (x.unflatten(-1, (TOWER["num_attention_heads"], -1)) for x in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(2)


def _rms_norm(weights, name, x):
    return (
        weights[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + DECODER["rms_norm_eps"]).sqrt()
    )


def _rotate(x):
    half = x.shape[-1] // 2
    angles = torch.arange(len(x))[:, None, None] / DECODER["rope_theta"] ** (torch.arange(half) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)
