"""Gives the page what it needs to show a record: each token's text, and where the patches lie."""

import re
from functools import cached_property
from typing import Any

from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.errors import BadRequestError
from vlmtap.types.engine_info import ImageView

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Detokenizer:
    """Loads its own processor when first asked, so that it shares no tokenizer with the engine's threads."""

    def __init__(self, plan: EnginePlan) -> None:
        self._plan = plan

    def detokenize(self, token_ids: list[int]) -> list[str]:
        return token_texts(getattr(self._processor, "tokenizer", self._processor), token_ids)

    def image_view(self) -> ImageView:
        if not hasattr(self._processor, "image_processor"):
            raise BadRequestError("this is a text model; it sees no images")
        return view_of(self._processor.image_processor, self._plan.settings.processor_args)

    @cached_property
    def _processor(self) -> Any:
        return self._plan.load_processor(self._plan.load_family())


def token_texts(tokenizer: Any, token_ids: list[int]) -> list[str]:
    """Returns the text that each token adds. Bytes of an incomplete character are surrogate escapes."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    known = len(tokenizer)  # A model's vocabulary may be padded past its tokenizer's.
    anchor = tokenizer.encode("a", add_special_tokens=False)  # SentencePiece drops a first token's space.
    skipped = len(tokenizer.decode(anchor))

    def text_of(token: int) -> str:
        text = tokenizer.decode([*anchor, token], clean_up_tokenization_spaces=False)[skipped:]
        if "\ufffd" not in text:
            return text
        piece = tokenizer.convert_ids_to_tokens(token)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1]).decode(errors="surrogateescape")
        if set(piece) <= byte_of.keys():
            return bytes(byte_of[letter] for letter in piece).decode(errors="surrogateescape")
        return text

    texts = {token: text_of(token) for token in set(token_ids) if token < known}
    return [texts.get(token, "") for token in token_ids]


def view_of(image_processor: Any, processor_args: dict[str, Any]) -> ImageView:
    options = image_processor.to_dict() | processor_args
    if options.get("image_grid_pinpoints") or options.get("do_pan_and_scan"):
        return ImageView("first", "stretch")
    if options.get("do_center_crop") and _sizes_differ(options):
        raise BadRequestError(
            "this processor's size and crop_size differ, so its patches cannot be laid over the picture"
        )
    # Other processors pad a batch, not the picture.
    if options.get("do_pad") and type(image_processor).__name__.startswith("LlavaImageProcessor"):
        return ImageView("last", "pad")
    crops = options.get("do_center_crop") and dict(options["size"]).get("shortest_edge")
    return ImageView("last", "crop" if crops else "stretch")


def _sizes_differ(options: dict[str, Any]) -> bool:
    sides = {side for name in ("size", "crop_size") for side in dict(options[name]).values() if side}
    return len(sides) > 1
