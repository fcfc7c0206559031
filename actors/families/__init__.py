"""One file per model family. Other packages add theirs under the `vlmtap.families` entry point."""

from importlib.metadata import entry_points
from typing import Any

from vlmtap.actors.capture.layout import ImageLayout, tiled
from vlmtap.actors.families.base import Family, ImageInput, Paths, VisionFamily
from vlmtap.actors.families.idefics3 import Idefics3
from vlmtap.actors.families.internvl import InternVL
from vlmtap.actors.families.llava import Llava
from vlmtap.actors.families.llava_next import LlavaNext, LlavaOnevision
from vlmtap.actors.families.qwen_vl import Qwen2VL, Qwen3VL, Qwen25VL
from vlmtap.actors.families.tarsier import Tarsier

__all__ = ["Family", "ImageInput", "ImageLayout", "Paths", "VisionFamily", "find_family", "tiled"]

_BUILT_IN = (Llava, LlavaNext, LlavaOnevision, Tarsier, InternVL, Idefics3, Qwen2VL, Qwen25VL, Qwen3VL)


def find_family(config: Any) -> Family:
    """The family of a transformers config, or the generic one."""
    added = [entry.load() for entry in entry_points(group="vlmtap.families")]
    for family in (*added, *_BUILT_IN):
        if set(family.architectures) & set(config.architectures or ()):
            return family(config)
    return Family(config)
