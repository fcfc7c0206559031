"""What a person needs to read a record: the text of its tokens, and where its patches lie."""

from functools import cached_property
from typing import Any

from vlmtap.actors.model.plan import EnginePlan
from vlmtap.errors import BadRequestError
from vlmtap.service import ImageView


class Legend:
    """Loads its own processor when first asked, so that it shares no tokenizer with the engine's threads."""

    def __init__(self, plan: EnginePlan) -> None:
        self._plan = plan

    def detokenize(self, token_ids: list[int]) -> list[str]:
        tokenizer = getattr(self._processor, "tokenizer", self._processor)
        known = len(tokenizer)  # A model's vocabulary may be padded past its tokenizer's.
        return [tokenizer.decode([token]) if token < known else "" for token in token_ids]

    def image_view(self) -> ImageView:
        if not hasattr(self._processor, "image_processor"):
            raise BadRequestError("this is a text model; it sees no images")
        return view_of(self._processor.image_processor, self._plan.settings.processor_args)

    @cached_property
    def _processor(self) -> Any:
        return self._plan.load_processor(self._plan.load_family())


def view_of(image_processor: Any, processor_args: dict[str, Any]) -> ImageView:
    options = image_processor.to_dict() | processor_args
    if options.get("image_grid_pinpoints"):
        return ImageView("first", "stretch")
    # Other processors pad a batch, not the picture.
    if options.get("do_pad") and type(image_processor).__name__.startswith("LlavaImageProcessor"):
        return ImageView("last", "pad")
    crops = options.get("do_center_crop") and dict(options["size"]).get("shortest_edge")
    return ImageView("last", "crop" if crops else "stretch")
