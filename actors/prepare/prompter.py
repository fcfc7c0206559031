"""Turns a request into tokens and image inputs with the checkpoint's own processor, as transformers would."""

import hashlib
import secrets
import threading
from dataclasses import dataclass, replace
from typing import Any

import cachetools
import jinja2
import numpy as np
import PIL.Image
import torch

from vlmtap.actors.families import ImageInput, VisionFamily
from vlmtap.actors.model.plan import EnginePlan
from vlmtap.actors.prepare.layout import PromptLayout
from vlmtap.errors import BadRequestError
from vlmtap.images import check_padding, check_thinness, decode_image
from vlmtap.request import Embeddings, Image, ImageSlot, Message, Prefill, Request

Span = tuple[int, int]

_RECENT_IMAGE_BYTES = 128 << 20


@dataclass(frozen=True)
class PreparedPrompt:
    layout: PromptLayout
    images: tuple[ImageInput, ...]


class Prompter:
    def __init__(self, plan: EnginePlan) -> None:
        self._family = plan.load_family()
        self._processor, self._processor_args = (
            plan.load_processor(self._family),
            plan.settings.processor_args,
        )
        self._dtype: torch.dtype = getattr(torch, plan.info.catalog.dtype)
        self.tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._special_ids = {
            *self.tokenizer.all_special_ids,
            *(number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special),
        }
        # Several prompts on one image, even at the same moment, process it once.
        recent: Any = cachetools.LRUCache(_RECENT_IMAGE_BYTES, lambda images: sum(x.nbytes for x in images))
        self._process_once = cachetools.cached(
            recent, key=lambda _, images: _digest(images), condition=threading.Condition()
        )(self._process)

    def prepare(self, request: Request) -> PreparedPrompt:
        """Without a vision family, images are left to the engine and their placeholders stay."""
        if request.images and not self._family.takes_images:
            raise BadRequestError("this is a text model; send no images, or join a vision tower to it")
        check_thinness(request.images)
        family = self._family
        images = self._images(family, request.images) if isinstance(family, VisionFamily) else []
        answers: list[int] = []
        if isinstance(request.prompt, list):
            token_ids = self._expand_ids(request.prompt, images)
        elif isinstance(request.prompt, str):
            token_ids = self.tokenizer(self._expand(request.prompt, images))["input_ids"]
        else:
            token_ids, answers = self._chat(request.prompt, images, len(request.images))
        if not token_ids:
            raise BadRequestError("the prompt is empty")

        layouts = tuple(image.layout for image in images)
        positions = np.flatnonzero(np.array(token_ids) == self._image_token_id)
        if len(positions) != (rows := sum(layout.count("image_embeds") for layout in layouts)):
            raise BadRequestError(
                f"the prompt has {len(positions)} image tokens, but its {len(images)} images fill {rows}; "
                "give one placeholder for each image"
            )
        return PreparedPrompt(
            PromptLayout(token_ids, layouts, positions, np.array(answers, np.int64)), tuple(images)
        )

    @property
    def _image_token_id(self) -> int:
        if not isinstance(self._family, VisionFamily):
            return -1
        return self.tokenizer.convert_tokens_to_ids(self._processor.image_token)

    def _images(self, family: VisionFamily, images: tuple[Image, ...]) -> list[ImageInput]:
        pictures = [image for image in images if not isinstance(image, Embeddings)]
        processed = iter(self._process_once(family, pictures) if pictures else ())
        return [
            family.from_embeddings(self._processor, self._checked(image))
            if isinstance(image, Embeddings)
            else next(processed)
            for image in images
        ]

    def _process(self, family: VisionFamily, images: list[np.ndarray | bytes]) -> list[ImageInput]:
        pictures = [family.before_processor(to_picture(image)) for image in images]
        if self._pads_to_squares(len(pictures)):
            check_padding(pictures)
        try:
            batch = self._processor(
                text=[self._processor.image_token * len(pictures)],
                images=[pictures],
                return_tensors="pt",
                return_text_replacement_offsets=True,
                **self._processor_args,
            )
        except (ValueError, RuntimeError, ArithmeticError) as error:
            sizes = ", ".join(f"{picture.width}x{picture.height}" for picture in pictures)
            raise BadRequestError(
                f"the model's processor cannot take an image of {sizes}: {error}"
            ) from error
        batch["pixel_values"] = batch["pixel_values"].to(self._dtype)
        texts = [entry["replacement"] for entry in batch["text_replacement_offsets"][0]]
        return family.split(self._processor, batch, texts)

    def _pads_to_squares(self, count: int) -> bool:
        scaler = self._processor.image_processor
        if not hasattr(scaler, "pad_to_square"):
            return False
        if hasattr(scaler, "image_grid_pinpoints"):  # OneVision tiles a lone image, and pads several.
            return count > 1
        return bool(self._processor_args.get("do_pad", scaler.do_pad))

    def _checked(self, image: Embeddings) -> Embeddings:
        values = torch.as_tensor(image.values)
        if values.ndim != 2 or not values.numel() or not values.is_floating_point():
            raise BadRequestError(
                f"embeddings must be floats of shape [rows, width], not {values.dtype} {list(values.shape)}"
            )
        values = values.detach().to("cpu", self._dtype).contiguous()
        if not values.isfinite().all():
            raise BadRequestError(f"the embeddings hold values that are not finite in {self._dtype}")
        return replace(image, values=values)

    def _expand(self, text: str, images: list[ImageInput]) -> str:
        if not isinstance(self._family, VisionFamily):
            return text
        first, *rest = text.split(token := self._processor.image_token)
        if len(rest) != len(images):
            raise BadRequestError(
                f"the prompt has {len(rest)} {token} placeholders for {len(images)} images; a raw prompt "
                "needs one for each image, and the chat template adds its own"
            )
        return first + "".join(image.text + after for image, after in zip(images, rest, strict=True))

    def _expand_ids(self, token_ids: list[int], images: list[ImageInput]) -> list[int]:
        vocabulary = self._family.text_config.vocab_size
        placeholder = self._image_token_id
        if wrong := [
            token for token in token_ids if token < 0 or (token >= vocabulary and token != placeholder)
        ]:
            raise BadRequestError(f"token id {wrong[0]} is outside the model's vocabulary of {vocabulary}")
        if token_ids.count(placeholder) != len(images):  # Already expanded, as a store holds them.
            return list(token_ids)
        fills = (self.tokenizer(image.text, add_special_tokens=False)["input_ids"] for image in images)
        return [token for old in token_ids for token in (next(fills) if old == placeholder else [old])]

    def _chat(
        self, turns: tuple[Message, ...], images: list[ImageInput], count: int
    ) -> tuple[list[int], list[int]]:
        slots = sum(isinstance(part, ImageSlot) for turn in turns for part in turn.content)
        if not turns or slots != count:
            raise BadRequestError(f"the {len(turns)} messages have places for {slots} images, not {count}")
        text = self._expand(self._render(turns), images)
        starts_itself = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        # A plain tokenizer's chat template is the whole prompt; a processor's may leave the start token out.
        add_start = self._processor is not self.tokenizer and not starts_itself
        encoded = self.tokenizer(text, add_special_tokens=add_start, return_offsets_mapping=True)
        token_ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        answers: set[int] = set()
        for start, end in self._answer_spans(turns, images, text):
            answers.update(n for n, (left, right) in enumerate(offsets) if left < end and right > start)
            after = next(
                (
                    n
                    for n, (left, right) in enumerate(offsets)
                    if right > end and text[max(left, end) : right].strip()
                ),
                None,
            )
            if after is not None and token_ids[after] in self._special_ids:
                answers.update(n for n in range(after + 1) if offsets[n][1] > end)
        return token_ids, sorted(answers)

    def _answer_spans(self, turns: tuple[Message, ...], images: list[ImageInput], text: str) -> list[Span]:
        """Where each assistant turn is in `text`, found by rendering again with a marker in its place."""
        spans = []
        for index, turn in enumerate(turns):
            if turn.role == "assistant" and not isinstance(turn, Prefill):
                marker = secrets.token_hex(16)
                slots = [part for part in turn.content if isinstance(part, ImageSlot)]
                marked = (*turns[:index], Message("assistant", (*slots, marker)), *turns[index + 1 :])
                before, found, after = self._expand(self._render(marked), images).partition(marker)
                if not (found and text.startswith(before) and text.endswith(after)):
                    raise BadRequestError(
                        f"the chat template rewrites turn {index + 1}, so it cannot be traced"
                    )
                spans.append((len(before), len(text) - len(after)))
        return spans

    def _render(self, turns: tuple[Message, ...]) -> str:
        if not self._processor.chat_template:
            raise BadRequestError("this model has no chat template; send a raw prompt")
        messages = [{"role": turn.role, "content": self._content(turn)} for turn in turns]
        try:
            return self._processor.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=turns[-1].role != "assistant",
                continue_final_message=isinstance(turns[-1], Prefill),
            )
        except (jinja2.TemplateError, ValueError) as error:
            raise BadRequestError(f"the model's chat template refuses these messages: {error}") from error

    def _content(self, turn: Message) -> object:
        if self._processor is self.tokenizer:
            return "".join(map(str, turn.content))
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in turn.content
        ]


def _digest(images: list[np.ndarray | bytes]) -> bytes:
    digest = hashlib.sha256()
    for image in images:
        digest.update(repr(len(image) if isinstance(image, bytes) else (image.dtype, image.shape)).encode())
        digest.update(image if isinstance(image, bytes) else image.tobytes())
    return digest.digest()


def to_picture(image: np.ndarray | bytes) -> PIL.Image.Image:
    """A PIL image, since a processor may mistake the rows of a thin array for its channels."""
    pixels = decode_image(image) if isinstance(image, bytes) else image
    if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.dtype != np.uint8 or not pixels.size:
        raise BadRequestError(
            f"pixels must be uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}"
        )
    return PIL.Image.fromarray(pixels)
