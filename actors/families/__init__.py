"""The supported architectures: one file for each vision family and each kind of decoder.

Other packages can add their own under the entry point group `vlmtap.families`.
"""

from importlib.metadata import entry_points
from typing import Any

from vlmtap.actors.families.base import Family, ImageInput, Paths, VisionFamily
from vlmtap.actors.families.gemma3 import Gemma3, Gemma3Decoder
from vlmtap.actors.families.gemma4 import Gemma4, Gemma4Decoder
from vlmtap.actors.families.glm4v import Glm4, Glm4V
from vlmtap.actors.families.idefics3 import Idefics3
from vlmtap.actors.families.internvl import InternVL
from vlmtap.actors.families.layout import ImageLayout, tiled
from vlmtap.actors.families.llama import Llama
from vlmtap.actors.families.llava import Llava
from vlmtap.actors.families.llava_next import LlavaNext, LlavaOnevision
from vlmtap.actors.families.mistral3 import Mistral3
from vlmtap.actors.families.qwen3_5 import Qwen35, Qwen35Decoder, Qwen35MoeDecoder
from vlmtap.actors.families.qwen_moe import Qwen3Moe, Qwen3VLMoe
from vlmtap.actors.families.qwen_vl import Qwen2VL, Qwen3VL, Qwen25VL
from vlmtap.actors.families.table import DecoderTable, Site
from vlmtap.actors.families.tarsier import Tarsier

__all__ = [
    "DecoderTable",
    "Family",
    "ImageInput",
    "ImageLayout",
    "Paths",
    "Site",
    "VisionFamily",
    "find_family",
    "tiled",
]

_FAMILIES = (
    *(Llava, LlavaNext, LlavaOnevision, Tarsier, InternVL, Idefics3),
    *(Qwen2VL, Qwen25VL, Qwen3VL, Qwen3VLMoe, Qwen35, Gemma3, Gemma4, Mistral3, Glm4V),
)
_DECODERS = (Llama, Qwen3Moe, Qwen35Decoder, Qwen35MoeDecoder, Gemma3Decoder, Gemma4Decoder, Glm4)


def find_family(config: Any) -> Family:
    """Return the family of a transformers config, with its decoder table set.

    An unknown architecture gets the base `Family`, and an unknown decoder the base `DecoderTable`.
    """
    added = [entry.load() for entry in entry_points(group="vlmtap.families")]
    families = [kind for kind in (*added, *_FAMILIES) if issubclass(kind, Family)]
    tables = [kind for kind in (*added, *_DECODERS) if issubclass(kind, DecoderTable)]
    named = set(config.architectures or ())
    family = next((kind for kind in families if named & set(kind.architectures)), Family)(config)
    text = family.text_config
    family.table = next((kind for kind in tables if text.model_type in kind.model_types), DecoderTable)(text)
    return family
