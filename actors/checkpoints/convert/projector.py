"""Reads a LLaVA projector's weights: one linear layer, or two with an activation between them."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vlmtap.actors.checkpoints.weight_files import Tensors, read_tensors
from vlmtap.errors import UsageError

_NAME = re.compile(
    r"(?:(?:.*\.)?(?:mm_projector|multi_modal_projector)\.)?(?:(0|2|linear_1|linear_2)\.)?(weight|bias)"
)


def layer_name(name: str) -> str | None:
    """Return a projector tensor's standard name, such as `linear_1.weight`, or None for other tensors."""
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    return f"linear_{2 if match[1] in ('2', 'linear_2') else 1}.{match[2]}"


def two_layers(layers: Tensors) -> Tensors:
    """The four tensors that LLaVA expects. A linear projector gets the identity as its second layer."""
    first = layers["linear_1.weight"]
    defaults = {f"linear_{n}.bias": first.new_zeros(len(first)) for n in (1, 2)}
    defaults["linear_2.weight"] = torch.eye(len(first), dtype=first.dtype)
    return {f"multi_modal_projector.{name}": tensor for name, tensor in (defaults | layers).items()}


@dataclass(frozen=True)
class ProjectorFile:
    """The file given as --projector, with its SHA-256 digest."""

    path: Path
    digest: str

    @classmethod
    def find(cls, name: str) -> "ProjectorFile":
        path = Path(name).expanduser().absolute()
        if not path.is_file():
            raise UsageError(f"projector {name!r} is not a file; give a .safetensors, .bin or .pth file")
        return cls(path, _digest(path))

    def layers(self) -> Tensors:
        layers: Tensors = {}
        for name, tensor in read_tensors(self.path).items():
            layer = layer_name(name)
            if layer is None or layer in layers:
                raise UsageError(
                    f"projector {self.path} holds {name!r}; keep only a linear or two-layer projector in it"
                )
            layers[layer] = tensor.detach()
        return layers

    def settings(self, features: int, width: int, activation: str = "gelu") -> dict[str, Any]:
        """The config's entries for this projector, which must map `features` to `width`."""
        shapes = {name: list(tensor.shape) for name, tensor in self.layers().items()}
        linear = not any(name.startswith("linear_2") for name in shapes)
        expected = {"linear_1.weight": [width, features], "linear_1.bias": [width]}
        if not linear:
            expected |= {"linear_2.weight": [width, width], "linear_2.bias": [width]}
        for name, shape in expected.items():
            if shapes.get(name) != shape and (name in shapes or name.endswith("weight")):
                raise UsageError(
                    f"projector {self.path} does not fit this tower and model: "
                    f"{name} is {shapes.get(name, 'missing')}, and must be {shape}"
                )
        return {"projector_hidden_act": "linear" if linear else activation, "multimodal_projector_bias": True}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
