"""Linear layers and sparse autoencoders' encoders, read from safetensors as their libraries save them."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vlmtap.errors import UsageError
from vlmtap.shapes import HeadShape

_WEIGHT_FILES = ("sae_weights.safetensors", "sae.safetensors", "params.safetensors")
_Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Head:
    weight: torch.Tensor
    """`[outputs, inputs]`, in float32 like the rest."""
    bias: torch.Tensor
    centre: torch.Tensor | None = None
    """Taken from each row, once it is scaled."""
    threshold: torch.Tensor | None = None
    """An autoencoder's latents are zero unless they are positive and above this."""
    scaling: str = "none"
    top: int | None = None
    """How many latents of a row are kept."""
    grouped: bool = False
    """They are the largest of each of so many equal groups."""

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if self.scaling == "layer_norm":
            rows = (rows - rows.mean(-1, keepdim=True)) / (rows.std(-1, keepdim=True) + 1e-5)
        elif self.scaling == "constant_norm_rescale":
            rows = torch.nn.functional.normalize(rows, dim=-1) * rows.shape[-1] ** 0.5
        rows = torch.nn.functional.linear(
            rows if self.centre is None else rows - self.centre, self.weight, self.bias
        )
        if self.threshold is not None:
            rows.mul_(rows > self.threshold.clamp(min=0)).abs_()  # A product, so that NaN stays NaN.
        if self.top is None:
            return rows
        groups = rows.unflatten(-1, (self.top if self.grouped else 1, -1))
        values, places = groups.topk(1 if self.grouped else self.top, sorted=False)
        return groups.zero_().scatter_(-1, places, values).flatten(-2)

    def to(self, device: torch.device) -> "Head":
        moved: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return replace(self, **moved)

    def shape(self) -> HeadShape:
        """Stores keep the digest, so how it is made must never change."""
        digest = hashlib.sha256(repr((self.scaling, self.top, self.grouped)).encode())
        for tensor in (self.weight, self.bias, self.centre, self.threshold):
            digest.update(repr(None if tensor is None else list(tensor.shape)).encode())
            digest.update(b"" if tensor is None else tensor.contiguous().numpy().data)
        return HeadShape(self.weight.shape[1], len(self.weight), digest.hexdigest()[:32])


def read_head(name: str, location: str) -> Head:
    """`location` is a safetensors file, or the folder that holds it."""
    try:
        path = _weight_file(Path(location))
        head = _recognise(
            {key: value.float() for key, value in safetensors.torch.load_file(path).items()}, path
        )
        outputs, inputs = head.weight.shape
        for part, size in ((head.bias, outputs), (head.centre, inputs), (head.threshold, outputs)):
            if part is not None and part.shape != (size,):
                raise ValueError(
                    f"a vector of {list(part.shape)} does not fit its {inputs} by {outputs} weight"
                )
        if head.top is not None and not (
            0 < head.top <= outputs and not (head.grouped and outputs % head.top)
        ):
            raise ValueError(f"its k of {head.top} does not fit its {outputs} latents")
        return head
    except safetensors.SafetensorError:
        problem = "it is no safetensors file, and a pickle is never read; save it with safetensors"
    except KeyError as error:
        problem = f"it has no {error.args[0]}"
    except (OSError, ValueError, RuntimeError) as error:
        problem = str(error)
    raise UsageError(f"cannot read the head {name} from {location}: {problem}")


def _weight_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    files = [path / name for name in _WEIGHT_FILES if (path / name).exists()] or list(
        path.glob("*.safetensors")
    )
    if len(files) != 1:
        raise ValueError(f"the folder has {len(files)} safetensors files; name one file, or its own folder")
    return files[0]


def _recognise(weights: _Weights, path: Path) -> Head:
    if "w_enc" in weights:  # Gemma Scope
        return Head(weights["w_enc"].T.contiguous(), weights["b_enc"], threshold=weights["threshold"])
    if "W_enc" in weights:
        return _from_sae_lens(weights, json.loads(path.with_name("cfg.json").read_bytes()))
    if "encoder.weight" in weights and "b_dec" in weights:
        return _from_sparsify(weights, json.loads(path.with_name("cfg.json").read_bytes()))
    parts = {key.rpartition(".")[2]: value for key, value in weights.items()}
    if len(parts) != len(weights) or not {"weight"} <= parts.keys() <= {"weight", "bias"}:
        raise ValueError(
            f"it holds {', '.join(sorted(weights)[:6])}; a head is one linear layer's weight and bias, or an "
            "autoencoder of SAELens, sparsify or Gemma Scope"
        )
    weight = torch.atleast_2d(parts["weight"])
    return Head(weight, torch.atleast_1d(parts.get("bias", torch.zeros(len(weight)))))


def _from_sae_lens(weights: _Weights, config: dict[str, Any]) -> Head:
    kind, scaling = config.get("architecture", "standard"), config.get("normalize_activations") or "none"
    # Before its version 6, top-k was an activation of the standard kind.
    activation = config.get("activation_fn_str", config.get("activation_fn", "relu"))
    if kind not in ("standard", "jumprelu", "topk", "gated") or activation not in ("relu", "topk"):
        raise ValueError(f"it is {kind} with {activation}; standard, jumprelu, topk and gated can be read")
    if scaling not in ("none", "layer_norm", "constant_norm_rescale"):
        raise ValueError(
            f"its normalize_activations is {scaling}, whose factor is not in its files; "
            "call fold_activation_norm_scaling_factor and save it again"
        )
    weight = weights["W_enc"].T.contiguous()
    centre = weights["b_dec"] if config.get("apply_b_dec_to_input", True) else None
    if kind == "gated":  # Its gate and its magnitude share their directions, so the gate is a threshold.
        scale, bias = weights["r_mag"].exp(), weights["b_mag"]
        return Head(weight * scale[:, None], bias, centre, bias - scale * weights["b_gate"], scaling)
    bias, top = weights["b_enc"], None
    if "topk" in (kind, activation):
        top = config.get("activation_fn_kwargs", {}).get("k") or config["k"]
        if config.get("rescale_acts_by_decoder_norm"):
            scale = weights["W_dec"].norm(dim=-1)
            weight, bias = weight * scale[:, None], bias * scale
    threshold = weights["threshold"] if kind == "jumprelu" else torch.zeros_like(bias)
    return Head(weight, bias, centre, threshold, scaling, top)


def _from_sparsify(weights: _Weights, config: dict[str, Any]) -> Head:
    bias, activation = weights["encoder.bias"], config.get("activation", "topk")
    if activation not in ("topk", "groupmax"):
        raise ValueError(f"its activation is {activation}; topk and groupmax can be read")
    centre = None if config.get("transcode") else weights["b_dec"]
    return Head(
        weights["encoder.weight"],
        bias,
        centre,
        torch.zeros_like(bias),
        "none",
        config["k"],
        activation != "topk",
    )
