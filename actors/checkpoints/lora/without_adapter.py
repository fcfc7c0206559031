"""Copies a model without the adapter that is in its folder.

In the original folder, vLLM would read the adapter's weights as the model's, and transformers would apply the
adapter.
"""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmtap.actors.checkpoints.fingerprint import (
    PROCESSOR_FILES,
    QUANTISATION_FILES,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
)
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.checkpoints.weight_files import WeightShard, read_shards

_CONFIG_FILES = ("config.json", "generation_config.json", *QUANTISATION_FILES)


@dataclass(frozen=True)
class WithoutAdapter:
    model: ModelSource

    def write_metadata(self, folder: Path) -> None:
        for name in (*_CONFIG_FILES, *PROCESSOR_FILES, *TEMPLATE_FILES, *TOKENIZER_FILES):
            if path := self.model.file(name):
                shutil.copyfile(path, folder / name)

    def shards(self, config: dict[str, Any]) -> Iterator[WeightShard]:
        return read_shards(self.model)
