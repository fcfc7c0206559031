"""Requests for the reference, bound without an engine."""

from tests.tiny.tokenizer import byte_tokenizer
from vlmtap.taps.shapes import OpSizes
from vlmtap.types.catalog import Catalog, Point
from vlmtap.types.messages import build_prompt
from vlmtap.types.request import Request
from vlmtap.types.settings import PromptSettings, SamplingSettings

_DECODER_PARTS = "attn mlp mid mlp_act q k v input_layernorm post_attention_layernorm gate up gate_act"
_TOKEN_POINTS = ["embed", "final"] + [
    f"layer.{block}{part}" for block in range(4) for part in ["", *(f".{p}" for p in _DECODER_PARTS.split())]
]
_IMAGE_POINTS = ["projector", "image_embeds"] + [
    f"vision.{block}{part}" for block in range(4) for part in ["", ".norm1", ".attn", ".norm2", ".mlp"]
]
CATALOG = Catalog(
    "tiny",
    None,
    "float32",
    {name: Point(name, 256, name in _TOKEN_POINTS) for name in _TOKEN_POINTS + _IMAGE_POINTS},
    {"layer": 4, "vision": 4},
    op_sizes=OpSizes(256, len(byte_tokenizer(image_token="<image>"))),
)


def ask(reference, *taps, images=(), prompt=None, forced=None, id="row", **sampling):
    prompt = build_prompt(PromptSettings(), len(images)) if prompt is None else prompt
    request = Request(id, prompt, tuple(images), taps, SamplingSettings(**sampling))
    return reference.extract(request, CATALOG.bind(taps), forced)
