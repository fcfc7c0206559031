"""Turns a request into tokens and image inputs with the checkpoint's own processor, as transformers would."""

import secrets
from dataclasses import dataclass, replace

import jinja2
import numpy as np
import torch

from vlmtap.actors.families import ImageInput, VisionFamily
from vlmtap.actors.model.plan import EnginePlan
from vlmtap.actors.prepare.files import fetched
from vlmtap.actors.prepare.layout import PromptLayout
from vlmtap.actors.prepare.pixels import PixelMaker
from vlmtap.actors.prepare.recall import RecallingTokenizer
from vlmtap.actors.protocol import Span
from vlmtap.errors import BadRequestError, failing_at
from vlmtap.images import check_thinness
from vlmtap.request import Embeddings, ImageSlot, Message, Prefill, Request


@dataclass(frozen=True)
class PreparedPrompt:
    layout: PromptLayout
    images: tuple[ImageInput, ...]


class Prompter:
    def __init__(self, plan: EnginePlan, for_engine: bool = False) -> None:
        self._family = plan.load_family()
        self._processor = plan.load_processor(self._family)
        self._dtype: torch.dtype = getattr(torch, plan.info.catalog.dtype)
        self.tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._tokenize_chat = RecallingTokenizer(self.tokenizer)
        self._special_ids = {
            *self.tokenizer.all_special_ids,
            *(number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special),
        }
        self._placeholder_id = self._filled_id = -1
        self._step_tokens = plan.step_tokens
        if isinstance(self._family, VisionFamily):
            tokens = [self._processor.image_token, self._family.filled_token(self._processor)]
            self._placeholder_id, self._filled_id = self.tokenizer.convert_tokens_to_ids(tokens)
            self._pixels = PixelMaker(
                self._family, self._processor, plan.settings.processor_args, self._dtype
            )
            if for_engine:
                self._pixels.leave_scaling_to_the_device()

    def prepare(self, request: Request) -> PreparedPrompt:
        """Without a vision family, images are left to the engine and their placeholders stay."""
        if request.images and not self._family.takes_images:
            raise BadRequestError("this is a text model; send no images, or join a vision tower to it")
        files = [fetched(image) for image in request.images]
        with failing_at("decode"):
            check_thinness(files)
        family = self._family
        images = self._images(family, files) if isinstance(family, VisionFamily) else []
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
        positions = np.flatnonzero(np.array(token_ids) == self._filled_id)
        if len(positions) != (rows := sum(layout.count("image_embeds") for layout in layouts)):
            raise BadRequestError(
                f"the prompt has {len(positions)} image tokens, but its {len(images)} images fill {rows}; "
                "give one placeholder for each image"
            )
        layout = PromptLayout(
            token_ids, layouts, positions, np.array(answers, np.int64), self._two_way(positions)
        )
        return PreparedPrompt(layout, tuple(images))

    def _two_way(self, positions: np.ndarray) -> list[Span]:
        if not (self._family.two_way_blocks and len(positions)):
            return []
        runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
        window = getattr(self._family.text_config, "sliding_window", None) or self._step_tokens
        if (longest := max(map(len, runs))) > min(window, self._step_tokens):
            raise BadRequestError(
                f"an image's {longest} tokens attend to each other both ways, so they must fit the "
                f"model's window of {window} and a step of {self._step_tokens}; "
                "use fewer, or raise max_num_batched_tokens"
            )
        return [(int(run[0]), int(run[-1]) + 1) for run in runs]

    def _images(
        self, family: VisionFamily, images: list[np.ndarray | bytes | Embeddings]
    ) -> list[ImageInput]:
        pictures = [image for image in images if not isinstance(image, Embeddings)]
        processed = iter(self._pixels.make(pictures) if pictures else ())
        return [
            family.from_embeddings(self._processor, self._checked(image))
            if isinstance(image, Embeddings)
            else next(processed)
            for image in images
        ]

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
        placeholder, filled = self._placeholder_id, self._filled_id
        if wrong := [
            token
            for token in token_ids
            if token < 0 or (token >= vocabulary and token not in (placeholder, filled))
        ]:
            raise BadRequestError(f"token id {wrong[0]} is outside the model's vocabulary of {vocabulary}")
        if token_ids.count(placeholder) != len(images) or (filled != placeholder and filled in token_ids):
            # Already expanded, as a store holds them.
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
        encoded = self._tokenize_chat(text, add_special_tokens=add_start, return_offsets_mapping=True)
        token_ids, offsets = list(encoded["input_ids"]), encoded["offset_mapping"]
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
