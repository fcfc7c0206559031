"""What every contender is asked to do. Imports nothing that a peer's own environment may lack."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

NEW_TOKENS = 32
_DESCRIBE = ("Describe this image in great detail.",)
_QUESTIONS = (
    "What is the main subject?",
    "Which colours stand out?",
    "Is it day or night?",
    "Are there any people?",
    "Where was this taken?",
    "What is in the background?",
    "Is there any text?",
    "What happens next?",
)


@dataclass(frozen=True)
class Model:
    name: str
    path: str
    dtype: str
    ranks: int
    layers: int
    processor_args: dict[str, Any]

    @property
    def middle_layer(self) -> int:
        """The block whose output is half way through the decoder."""
        return self.layers // 2 - 1


@dataclass(frozen=True)
class Workload:
    letter: str
    point: str
    """`final`, `projector`, `layer.*` or `middle`."""
    rows: str
    prompts: tuple[str, ...] = _DESCRIBE
    new_tokens: int = 0
    edits: tuple[str, ...] = ()

    def tap(self, model: Model) -> str:
        return f"{f'layer.{model.middle_layer}' if self.point == 'middle' else self.point}:{self.rows}"

    def layers(self, model: Model) -> list[int]:
        """The decoder blocks whose output gives the point."""
        by_point = {
            "layer.*": range(model.layers),
            "middle": [model.middle_layer],
            "final": [model.layers - 1],
        }
        return list(by_point.get(self.point, ()))


WORKLOADS = {
    workload.letter: workload
    for workload in (
        Workload("a", "final", "last"),
        Workload("b", "layer.*", "all"),
        Workload("c", "final", "generated", new_tokens=NEW_TOKENS),
        Workload("d", "final", "last", prompts=_QUESTIONS),
        Workload("e", "middle", "all"),
        Workload("f", "projector", "all"),
    )
}


class Output(NamedTuple):
    """Of one prompt on one image."""

    prompt_length: int
    generated: list[int]
    features: list[torch.Tensor]
    """`[rows, width]` on the host, for each layer."""


def chat_text(processor: Any, prompt: str) -> str:
    content = [{"type": "image"}, {"type": "text", "text": prompt}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
