"""Converts a request into transformers' model inputs, with the checkpoint's own processor."""

from dataclasses import replace
from typing import Any

import PIL.Image
import torch

from vlmtap.errors import BadRequestError
from vlmtap.io.images import decode_image
from vlmtap.types.recipe import Recipe, Role, accepted_args
from vlmtap.types.request import Embeddings, Image, ImageFile, Message, Page, Prefill, Prompt, Video
from vlmtap.verify.video import open_video, with_sampling

_MARK = "\ue000"  # a private-use character, which no template writes
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def open_image(image: Image) -> Any:
    """Return a PIL image, or for a video the result of `open_video`."""
    if isinstance(image, Video):
        return open_video(image)
    if isinstance(image, Page):
        raise BadRequestError("the transformers reference takes pixels; render the page first")
    if isinstance(image, Embeddings | ImageFile):
        raise BadRequestError("the transformers reference takes pixels, not embeddings")
    # Given an array, a processor guesses which axis holds the colours, wrongly for thin images.
    return PIL.Image.fromarray(decode_image(image) if isinstance(image, bytes) else image)


class PromptEncoder:
    def __init__(self, processor: Any, processor_args: dict[str, Any]) -> None:
        self._processor = processor
        self._processor_args = processor_args
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._text_only = self.tokenizer is processor
        self._slot = "image"
        self.follow(None, None)

    def follow(self, recipe: Recipe | None, role: Role | None) -> None:
        """Encode the following prompts by this recipe, or in the ordinary way if it is None."""
        self.recipe = recipe
        self._template_args = recipe.template_args(role) if recipe and role else {}

    def encode(self, prompt: Prompt, images: list[Any]) -> tuple[dict[str, Any], set[int]]:
        """The model's inputs, and the positions of the supplied answers."""
        inputs, answer = self._encode(prompt, images)
        if self.recipe is None:
            return inputs, answer
        length = self.recipe.unpadded_length(inputs["input_ids"][0].tolist())
        inputs |= {name: inputs[name][:, :length] for name in _TOKEN_INPUTS if name in inputs}
        return inputs, {position for position in answer if position < length}

    def _encode(self, prompt: Prompt, images: list[Any]) -> tuple[dict[str, Any], set[int]]:
        self._slot = "video" if images and isinstance(images[0], dict) else "image"
        if images and self._text_only:
            raise BadRequestError("this model takes no images")
        if self.recipe and self._slot == "image":
            images = [self.recipe.resized(image, self._processor_args) for image in images]
        if isinstance(prompt, list):
            return self._from_ids(prompt, images), set()
        if isinstance(prompt, str):
            return self._process(prompt, images), set()

        text = self._render(prompt)
        bos = self.tokenizer.bos_token
        options = {"add_special_tokens": False} if self._text_only or (bos and text.startswith(bos)) else {}
        inputs = self._process(text, images, return_offsets_mapping=True, **options)
        offsets = torch.as_tensor(inputs.pop("offset_mapping")).reshape(-1, 2).tolist()
        closed = prompt[:-1] if isinstance(prompt[-1], Prefill) else prompt
        turns = [turn for turn, message in enumerate(closed) if message.role == "assistant"]
        expansions = self._expansions(text, images) if turns else []
        answer: set[int] = set()
        for turn in turns:
            start, end = (_after_expansion(at, expansions) for at in self._answer_span(prompt, turn, text))
            answer |= {at for at, (first, last) in enumerate(offsets) if first < end and last > start}
        return inputs, answer

    def _process(self, text: str, images: list[Any], **options: Any) -> dict[str, Any]:
        if images and self._slot == "image":
            options |= (self.recipe.processor_args if self.recipe else {}) | self._processor_args
            options["images"] = [images]
        elif images:  # A recipe's sizes are those of a still image.
            options |= self._processor_args
            options |= with_sampling(images[0], self._processor, options)
        inputs = dict(self._processor(text=[text], return_tensors="pt", **options))
        if self.recipe and self.recipe.flat_positions and "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"].zero_()
        return inputs

    def _expansions(self, text: str, images: list[PIL.Image.Image]) -> list[dict[str, Any]]:
        """Return each image placeholder's span in `text`, and what the processor expands it to."""
        if not images:
            return []
        inputs = self._process(text, images, return_text_replacement_offsets=True)
        return inputs["text_replacement_offsets"][0]

    def _from_ids(self, ids: list[int], images: list[PIL.Image.Image]) -> dict[str, Any]:
        inputs = {}
        if images:
            placeholder = self._processor.image_token_id
            if ids.count(placeholder) != len(images):
                raise BadRequestError(f"give one placeholder (token {placeholder}) for each image")
            text = self._processor.image_token * len(images)
            inputs = self._process(text, images)
            expanded = (
                self.tokenizer.encode(expansion["replacement"], add_special_tokens=False)
                for expansion in self._expansions(text, images)
            )
            ids = [new for old in ids for new in (next(expanded) if old == placeholder else [old])]
            for name in {"mm_token_type_ids", "token_type_ids"} & inputs.keys():
                inputs[name] = torch.tensor(self._processor.create_mm_token_type_ids([ids]))
        input_ids = torch.tensor([ids])
        return inputs | {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}

    def _render(self, messages: tuple[Message, ...]) -> str:
        turns = [{"role": message.role, "content": self._content(message)} for message in messages]
        if isinstance(messages[-1], Prefill):
            return self._processor.apply_chat_template(turns, tokenize=False, continue_final_message=True)
        options = {"add_generation_prompt": messages[-1].role != "assistant"}
        options |= accepted_args(self._template_args, self._processor.chat_template)
        return self._processor.apply_chat_template(turns, tokenize=False, **options)

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        if self._text_only:
            return "".join(part for part in message.content if isinstance(part, str))
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": self._slot}
            for part in message.content
        ]

    def _answer_span(self, messages: tuple[Message, ...], turn: int, text: str) -> tuple[int, int]:
        """Return the character span of a turn's content, including the special token that ends it."""
        marked = (*messages[:turn], replace(messages[turn], content=(_MARK,)), *messages[turn + 1 :])
        before, _, after = self._render(marked).partition(_MARK)
        if not (text.startswith(before) and text.endswith(after)):
            raise BadRequestError(
                "the chat template rewrites the text around an answer, which hides its span"
            )
        end = len(text) - len(after)
        following = after.lstrip()
        for token in self.tokenizer.added_tokens_decoder.values():
            if token.special and following.startswith(token.content):
                end = max(end, len(text) - len(following) + len(token.content))
        return len(before), end


def _after_expansion(character: int, expansions: list[dict[str, Any]]) -> int:
    """Convert a character offset in the prompt into one in the prompt with its placeholders expanded."""
    earlier = [one for one in expansions if one["span"][1] <= character]
    return character + sum(len(one["replacement"]) - len(one["text"]) for one in earlier)
