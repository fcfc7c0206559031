"""Loads the heads of `+head[NAME]`: linear layers and sparse autoencoders.

It reads the files of SAELens, sparsify, Gemma Scope and sentence-transformers, and plain safetensors.
"""

import hashlib
import json
import re
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from vlmtap.errors import UsageError
from vlmtap.taps.head_points import ANY_POINT
from vlmtap.taps.shapes import HeadShape

_WEIGHT_FILES = ("sae_weights.safetensors", "sae.safetensors", "params.safetensors", "params.npz")
_SAE_LENS_KINDS = (
    *("standard", "jumprelu", "topk", "gated"),
    *("transcoder", "skip_transcoder", "jumprelu_transcoder", "jumprelu_skip_transcoder"),
)
_SAE_LENS_SCALINGS = ("none", "layer_norm", "constant_norm_rescale")
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_SAE_LENS_HOOK_KEYS = ("hf_hook_name", "hook_name", "hook_point")
_GEMMA_SCOPE_HOOKS = {"res": "hook_resid_post", "mlp": "hook_mlp_out", "att": "attn.hook_z"}
_Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Head:
    """A head in one form for all libraries. Calling it maps `[rows, inputs]` to `[rows, outputs]`."""

    weight: torch.Tensor
    """`[outputs, inputs]`. All tensors are float32."""
    bias: torch.Tensor
    centre: torch.Tensor | None = None
    """`[inputs]`, subtracted from each row after `scaling`."""
    threshold: torch.Tensor | None = None
    """`[outputs]`. A latent becomes zero unless it is positive and above its threshold."""
    scaling: str = "none"
    """How each input row is normalised first, as in SAELens's `normalize_activations`."""
    top: int | None = None
    """For a top-k autoencoder, how many latents of a row are kept."""
    grouped: bool = False
    """Split the latents into `top` equal groups, and keep the largest of each."""
    activation: str | None = None
    """The activation of a sentence-transformers dense module, as a class name in `torch.nn`."""
    trained_on: str | None = None
    """The hook or module path whose rows an autoencoder was trained on, if its files say."""
    decoder: torch.Tensor | None = None
    """`[outputs, inputs]`: each latent's direction. Only `clamp` reads it, so it stays on the host."""

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if self.scaling == "layer_norm":
            rows = (rows - rows.mean(-1, keepdim=True)) / (rows.std(-1, keepdim=True) + 1e-5)
        elif self.scaling == "constant_norm_rescale":
            rows = torch.nn.functional.normalize(rows, dim=-1) * rows.shape[-1] ** 0.5
        rows = torch.nn.functional.linear(
            rows if self.centre is None else rows - self.centre, self.weight, self.bias
        )
        if self.activation:
            rows = getattr(torch.nn, self.activation)()(rows)
        if self.threshold is not None:
            rows.mul_(rows > self.threshold.clamp(min=0)).abs_()  # A product, so that NaN stays NaN.
        if self.top is None:
            return rows
        groups = rows.unflatten(-1, (self.top if self.grouped else 1, -1))
        values, places = groups.topk(1 if self.grouped else self.top, sorted=False)
        return groups.zero_().scatter_(-1, places, values).flatten(-2)

    def clamp(self, rows: torch.Tensor, latent: int, value: float) -> torch.Tensor:
        """Move each row as its reconstruction would move if this latent had this value."""
        assert self.decoder is not None, "this head has no decoder"
        own = slice(latent, latent + 1)
        if self.top is None:  # The other latents have no effect on this one.
            threshold = None if self.threshold is None else self.threshold[own]
            current = replace(self, weight=self.weight[own], bias=self.bias[own], threshold=threshold)(rows)
        else:
            current = self(rows)[:, own]
        step = value - current
        # Decoding undoes the scaling of the input.
        if self.scaling == "layer_norm":
            step = step * rows.std(-1, keepdim=True)
        elif self.scaling == "constant_norm_rescale":
            scale = rows.norm(dim=-1, keepdim=True) / rows.shape[-1] ** 0.5
            step = step * scale.masked_fill(scale == 0, 1)
        return rows + step * self.decoder[latent].to(rows.device, non_blocking=True)

    def to(self, device: torch.device) -> "Head":
        moved: dict[str, Any] = {
            name: value.to(device)
            for name, value in vars(self).items()
            if torch.is_tensor(value) and name != "decoder"
        }
        return replace(self, **moved)

    def shape(self) -> HeadShape:
        """Return the head's sizes and digest. Stores record the digest, so its formula must never change."""
        digest = hashlib.sha256(
            repr((self.scaling, self.top, self.grouped)).encode() + (self.activation or "").encode()
        )
        for tensor in (self.weight, self.bias, self.centre, self.threshold):
            digest.update(repr(None if tensor is None else list(tensor.shape)).encode())
            digest.update(b"" if tensor is None else tensor.contiguous().numpy().data)
        shape = HeadShape(self.weight.shape[1], len(self.weight), digest.hexdigest()[:32], self.trained_on)
        if self.decoder is None:
            return shape
        decoder_digest = hashlib.sha256(self.decoder.contiguous().numpy().data).hexdigest()[:32]
        return replace(shape, decoder_digest=decoder_digest)


def read_head(name: str, location: str) -> Head:
    """Load a head from a weights file or from the folder that holds it. `location` may end in `@any`."""
    try:
        any_point = location.endswith(ANY_POINT) and not Path(location).exists()
        path = _weight_file(Path(location.removesuffix(ANY_POINT) if any_point else location).absolute())
        head = _recognise(_read_weights(path), path)
        _check(head)
        if head.decoder is not None and head.decoder.shape != head.weight.shape:
            head = replace(head, decoder=None)  # It writes to another point, as a transcoder's does.
        return replace(head, trained_on=None) if any_point else head
    except (safetensors.SafetensorError, zipfile.BadZipFile):
        problem = "it is damaged or no safetensors file, and a pickle is never read; save it with safetensors"
    except KeyError as error:
        problem = f"it has no {error.args[0]}"
    except (OSError, ValueError, RuntimeError) as error:
        problem = str(error)
    raise UsageError(f"cannot read the head {name} from {location}: {problem}")


def _weight_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    named = [path / name for name in _WEIGHT_FILES if (path / name).exists()]
    files = named or list(path.glob("*.safetensors"))
    if len(files) != 1:
        raise ValueError(f"the folder has {len(files)} files of weights; name one file, or its own folder")
    return files[0]


def _read_weights(path: Path) -> _Weights:
    if path.suffix == ".npz":
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            # Gemma Scope 1 and 2 use the same names, apart from their case.
            return {key.lower(): torch.from_numpy(np.asarray(arrays[key], np.float32)) for key in arrays}
    # Copy the tensors. If the mapped file were rewritten, the head would stop matching its digest.
    weights = safetensors.torch.load_file(path)
    return {key: value.to(torch.float32, copy=True) for key, value in weights.items()}


def _read_config(weights: Path) -> dict[str, Any]:
    try:
        config = json.loads(weights.with_name("cfg.json").read_bytes())
    except FileNotFoundError:
        raise KeyError("cfg.json beside it, which says how to encode") from None
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise ValueError("its cfg.json is not a JSON object")
    return config


def _check(head: Head) -> None:
    if head.weight.ndim != 2 or not head.weight.numel():
        raise ValueError(f"its weight is {list(head.weight.shape)}, not [outputs, inputs]")
    outputs, inputs = head.weight.shape
    for part, size in ((head.bias, outputs), (head.centre, inputs), (head.threshold, outputs)):
        if part is not None and part.shape != (size,):
            raise ValueError(f"a vector of {list(part.shape)} does not fit its {inputs} by {outputs} weight")
    # An infinite threshold only switches its latent off.
    threshold = None if head.threshold is None else head.threshold.clamp(0, 1)
    if not all(
        part is None or part.isfinite().all() for part in (head.weight, head.bias, head.centre, threshold)
    ):
        raise ValueError("its weights are not all finite")
    top = 1 if head.top is None else head.top
    if type(top) is not int or not 0 < top <= outputs or (head.grouped and outputs % top):
        raise ValueError(f"its k of {top!r} does not fit its {outputs} latents")


def _recognise(weights: _Weights, path: Path) -> Head:
    """Tell from the tensor names which library saved the head, and convert it."""
    if "w_enc" in weights:  # Gemma Scope
        head = Head(weights["w_enc"].t().contiguous(), weights["b_enc"], threshold=weights["threshold"])
        decoder = None if _is_gemma_scope_transcoder(weights, path) else weights.get("w_dec")
        return replace(head, trained_on=_gemma_scope_hook(path), decoder=decoder)
    if "W_enc" in weights or path.name == "sae_weights.safetensors":
        config = _read_config(path)
        head = _from_sae_lens(weights, config)
        return replace(head, trained_on=_sae_lens_hook(config), decoder=_sae_lens_decoder(weights, config))
    if "encoder.weight" in weights and "b_dec" in weights:
        config = _read_config(path)
        head, decoder = (
            _from_sparsify(weights, config),
            None if config.get("transcode") else weights.get("W_dec"),
        )
        return replace(head, trained_on=_sparsify_hook(path, config), decoder=decoder)
    layer = next((key.removesuffix("weight") for key in weights if key.rpartition(".")[2] == "weight"), None)
    if layer is None or weights.keys() - {f"{layer}weight", f"{layer}bias"}:
        raise ValueError(
            f"it holds {', '.join(sorted(weights)[:6]) or 'nothing'}; a head is one linear layer's weight "
            "and bias, or an autoencoder of SAELens, sparsify or Gemma Scope"
        )
    weight = torch.atleast_2d(weights[f"{layer}weight"])
    bias = torch.atleast_1d(weights.get(f"{layer}bias", torch.zeros(len(weight))))
    return Head(weight, bias, activation=_dense_activation(path) if layer == "linear." else None)


def _optional_config(weights: Path) -> dict[str, Any]:
    file = weights.with_name("config.json")
    config = json.loads(file.read_bytes()) if file.exists() else {}
    if not isinstance(config, dict):
        raise ValueError("its config.json is not a JSON object")
    return config


def _sae_lens_hook(config: dict[str, Any]) -> str | None:
    """Return the hook that it was trained on. Since version 6, SAELens keeps that under `metadata`."""
    metadata = config.get("metadata")
    settings = config | metadata if isinstance(metadata, dict) else config
    return next((str(settings[key]) for key in _SAE_LENS_HOOK_KEYS if settings.get(key)), None)


def _sparsify_hook(weights: Path, config: dict[str, Any]) -> str | None:
    """Return the module that it was trained on, which sparsify uses as the folder's name. None if renamed."""
    folder = weights.parent.parent if re.fullmatch(r"seed\d+", weights.parent.name) else weights.parent
    if not re.fullmatch(r"(\w+\.)*((layers?|blocks|h)\.\d+(\.\w+)*|embed_tokens)", folder.name):
        return None
    return f"{folder.name}.input" if config.get("transcode") else folder.name


def _gemma_scope_hook(weights: Path) -> str | None:
    """Return the hook that it was trained on.

    Gemma Scope 1 has no config, so the block comes from the folder names and the hook from the repository's.
    """
    if hook := _optional_config(weights).get("hf_hook_point_in"):
        return str(hook)
    if not (blocks := re.findall(r"/layer_(\d+)[/_]width_", str(weights))):
        return "hook_embed" if "/embedding/width_" in str(weights) else None
    site = re.search(r"gemma-scope-\w+-(?:pt|it)-(res|mlp|att)\b", str(weights))
    return f"blocks.{blocks[-1]}.{_GEMMA_SCOPE_HOOKS[site[1]]}" if site else f"layer_{blocks[-1]}"


def _is_gemma_scope_transcoder(weights: _Weights, path: Path) -> bool:
    """Gemma Scope 1 says so only in its repository's name."""
    config = _optional_config(path)
    reads, writes = config.get("hf_hook_point_in"), config.get("hf_hook_point_out")
    return "affine_skip_connection" in weights or (reads != writes if writes else "transcoder" in str(path))


def _sae_lens_decoder(weights: _Weights, config: dict[str, Any]) -> torch.Tensor | None:
    kind, decoder = _sae_lens_kind(config), weights.get("W_dec")
    if decoder is None or "transcoder" in kind:
        return None
    if kind == "topk" and config.get("rescale_acts_by_decoder_norm"):
        return decoder / torch.linalg.vector_norm(decoder, dim=-1, keepdim=True, dtype=torch.float64).float()
    return decoder


def _dense_activation(weights: Path) -> str | None:
    """Return a dense module's activation, from the config.json that sentence-transformers saves beside it."""
    config = _optional_config(weights)
    if "in_features" not in config:
        return None
    name = config.get("activation_function", "torch.nn.Tanh")
    activation = name.rpartition(".")[2] if name.startswith("torch.") else name
    if activation not in _ACTIVATIONS or config.get("use_residual"):
        raise ValueError(f"a dense module needs one of {', '.join(_ACTIVATIONS)}, and no residual")
    return activation


def _from_sae_lens(weights: _Weights, config: dict[str, Any]) -> Head:
    """Convert an SAELens encoder. Scales are computed in float64, so the digest is the same on every CPU."""
    kind, scaling = _sae_lens_kind(config), config.get("normalize_activations") or "none"
    if scaling not in _SAE_LENS_SCALINGS:
        fold = "whitening" if scaling == "covariance_whitening" else "norm_scaling_factor"
        raise ValueError(
            f"its normalize_activations is {scaling}, whose statistics are not in its files; "
            f"call fold_activation_{fold} and save it again"
        )
    weight = weights["W_enc"].t().contiguous()
    centred = config.get("apply_b_dec_to_input", True) and "transcoder" not in kind
    centre = weights["b_dec"] if centred else None
    if kind == "gated":  # Its gate and its magnitude share their directions, so the gate is a threshold.
        scale, bias = _exp(weights["r_mag"]), weights["b_mag"]
        return Head(weight * scale[:, None], bias, centre, bias - scale * weights["b_gate"], scaling)
    bias = weights["b_enc"]
    if "jumprelu" in kind:
        threshold = _exp(weights["log_threshold"]) if "log_threshold" in weights else weights["threshold"]
        return Head(weight, bias, centre, threshold, scaling)
    if kind != "topk":
        return Head(weight, bias, centre, torch.zeros_like(bias), scaling)
    if config.get("rescale_acts_by_decoder_norm"):
        scale = torch.linalg.vector_norm(weights["W_dec"], dim=-1, dtype=torch.float64).float()
        weight, bias = weight * scale[:, None], bias * scale
    top = (config.get("activation_fn_kwargs") or {}).get("k") or config["k"] or 0
    return Head(weight, bias, centre, torch.zeros_like(bias), scaling, top)


def _exp(values: torch.Tensor) -> torch.Tensor:
    return values.double().exp().float()


def _sae_lens_kind(config: dict[str, Any]) -> str:
    kind = str(config.get("architecture", "standard"))
    # Before its version 6, top-k was an activation of the standard kind.
    activation = config.get("activation_fn_str", config.get("activation_fn", "relu"))
    if "batchtopk" in kind:
        raise ValueError(f"it is {kind}, whose rows depend on their batch; save it with save_inference_model")
    if kind not in _SAE_LENS_KINDS or activation not in ("relu", "topk"):
        named = activation if kind in _SAE_LENS_KINDS else kind
        raise ValueError(f"it is {named}; standard, jumprelu, topk, gated and transcoders can be read")
    return "topk" if activation == "topk" else kind


def _from_sparsify(weights: _Weights, config: dict[str, Any]) -> Head:
    activation = "signed" if config.get("signed") else config.get("activation", "topk")
    if activation not in ("topk", "groupmax"):
        raise ValueError(f"its activation is {activation}; topk and groupmax can be read")
    weight, bias = weights["encoder.weight"], weights["encoder.bias"]
    centre = None if config.get("transcode") else weights["b_dec"]
    top, grouped = config["k"] or 0, activation == "groupmax"
    return Head(weight, bias, centre, torch.zeros_like(bias), top=top, grouped=grouped)
