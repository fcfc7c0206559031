"""Turns a request into tokens and image inputs with the checkpoint's own processor, as transformers would."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
import torch

from vlmtap.actors.families import ImageInput, VisionFamily
from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.preprocess.chat_template import needs_special_tokens, render_chat, tokenizer_of
from vlmtap.actors.preprocess.files import fetch_media, to_picture
from vlmtap.actors.preprocess.images import ImagePreprocessor
from vlmtap.actors.preprocess.layout import PromptLayout
from vlmtap.actors.preprocess.media import Media, video_media
from vlmtap.actors.preprocess.selections import with_matches, with_tile_regions
from vlmtap.actors.preprocess.tokenizer_cache import CachingTokenizer
from vlmtap.actors.protocol import Span
from vlmtap.errors import BadRequestError, TooLargeError, failing_at
from vlmtap.io.images import check_thinness
from vlmtap.types.recipe import Recipe, accepted_args
from vlmtap.types.request import Embeddings, ImageSlot, Message, Page, Prefill, Request, Video
from vlmtap.types.score import refuse_pair


@dataclass(frozen=True)
class PreparedPrompt:
    layout: PromptLayout
    images: tuple[ImageInput, ...]


class PromptProcessor:
    def __init__(self, plan: EnginePlan, for_engine: bool = False) -> None:
        self._plan, self._for_engine = plan, for_engine
        self._family = plan.load_family()
        self._processor = plan.load_processor(self._family)
        self._dtype: torch.dtype = getattr(torch, plan.info.catalog.dtype)
        self.tokenizer = tokenizer_of(self._processor)
        self._tokenize_chat = CachingTokenizer(self.tokenizer)
        self._special_ids = {
            *self.tokenizer.all_special_ids,
            *(number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special),
        }
        self._pixels = self._recipe_pixels = self._image_preprocessor(None)
        if (recipe := plan.info.catalog.recipe) and recipe.processor_args:
            self._recipe_pixels = self._image_preprocessor(recipe)

    def prepare(self, request: Request) -> PreparedPrompt:
        """Tokenises a request and processes its images. Without a family file, vLLM expands the images."""
        if request.images and not self._family.takes_images:
            raise BadRequestError("this is a text model; send no images, or join a vision tower to it")
        prompt, recipe, template_args = request.prompt, self._plan.info.catalog.recipe, {}
        if recipe and (role := recipe.role(request)):
            prompt, template_args = recipe.prompt(request, role, self.tokenizer), recipe.template_args(role)
        else:
            recipe = None
            refuse_pair(prompt)
        media = self._media(request, self._recipe_pixels if recipe else self._pixels)
        answers: list[int] = []
        if isinstance(prompt, list):
            token_ids = self._expand_ids(prompt, media)
        elif isinstance(prompt, str):
            token_ids = self.tokenizer(self._expand(prompt, media))["input_ids"]
        else:
            token_ids, answers = self._chat(prompt, media, len(request.images), template_args)
        if not token_ids:
            raise BadRequestError("the prompt is empty")
        if recipe and len(token_ids) > (most := recipe.most_tokens or self.tokenizer.model_max_length):
            raise TooLargeError(f"this model takes at most {most} tokens, not {len(token_ids)}; send fewer")
        if recipe:
            token_ids = token_ids[: recipe.unpadded_length(token_ids)]
            answers = [position for position in answers if position < len(token_ids)]
        layout = self._layout(token_ids, answers, media, bool(recipe and recipe.flat_positions))
        arguments = (recipe.processor_args if recipe else {}) | self._plan.settings.processor_args
        layout = with_tile_regions(layout, request, media.inputs, self._family, self._processor, arguments)
        layout = with_matches(layout, request, self.tokenizer)
        return PreparedPrompt(layout, tuple(media.inputs))

    def picture(self, image: np.ndarray | bytes | Page) -> PIL.Image.Image:
        """Decodes an image, for a model whose images vLLM processes."""
        return to_picture(image, self._plan.settings.white_level)

    def _layout(self, token_ids: list[int], answers: list[int], media: Media, flat: bool) -> PromptLayout:
        layouts = tuple(image.layout for image in media.inputs)
        positions = np.flatnonzero(np.isin(token_ids, self._ids_of(media.filled)))
        if len(positions) != (rows := sum(layout.count("image_embeds") for layout in layouts)):
            raise BadRequestError(
                f"the prompt has {len(positions)} image tokens, but its {len(media.fills)} images "
                f"fill {rows}; give one placeholder for each image"
            )
        rotary = np.tile(np.arange(len(token_ids)), (3, 1)) if flat or media.offsets is not None else None
        if rotary is not None and media.offsets is not None and not flat:
            start, stop = positions[0], positions[-1] + 1
            rotary[:, start:stop] = start + media.offsets
            rotary[:, stop:] += start + media.offsets[1:].max() + 1 - stop
        spans = self._two_way_spans(positions)
        return PromptLayout(
            token_ids, layouts, positions, np.array(answers, np.int64), spans, media.frame_times, rotary
        )

    def _two_way_spans(self, positions: np.ndarray) -> list[Span]:
        if not (self._family.two_way_blocks and len(positions)):
            return []
        runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
        step = self._plan.step_tokens
        window = getattr(self._family.text_config, "sliding_window", None) or step
        if (longest := max(map(len, runs))) > min(window, step):
            raise BadRequestError(
                f"an image's {longest} tokens attend to each other both ways, so they must fit the "
                f"model's window of {window} and a step of {step}; "
                "use fewer, or raise max_num_batched_tokens"
            )
        return [(int(run[0]), int(run[-1]) + 1) for run in runs]

    def _image_preprocessor(self, recipe: Recipe | None) -> ImagePreprocessor | None:
        if not isinstance(self._family, VisionFamily):
            return None
        given, white_level = self._plan.settings.processor_args, self._plan.settings.white_level
        arguments = recipe.processor_args | given if recipe else given
        resize = partial(recipe.resized, processor_args=given) if recipe else None
        pixels = ImagePreprocessor(self._family, self._processor, arguments, self._dtype, white_level, resize)
        if self._for_engine:
            pixels.leave_scaling_to_the_device()
        return pixels

    def _ids_of(self, tokens: Sequence[str]) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(list(tokens))

    def _media(self, request: Request, pixels: ImagePreprocessor | None) -> Media:
        family, processor, files = (
            self._family,
            self._processor,
            [fetch_media(image) for image in request.images],
        )
        for video in (file for file in files if isinstance(file, Video)):
            return video_media(
                video, family, processor, self._plan.settings, self._dtype, self._plan.info.max_tokens
            )
        with failing_at("decode"):
            check_thinness(files)
        if not (pixels and isinstance(family, VisionFamily)):
            return Media()
        pictures = [file for file in files if isinstance(file, np.ndarray | bytes | Page)]
        processed = iter(pixels.make(pictures) if pictures else ())
        images = [
            family.from_embeddings(processor, self._checked_embeddings(file))
            if isinstance(file, Embeddings)
            else next(processed)
            for file in files
        ]
        return Media(
            images, [image.text for image in images], processor.image_token, (family.filled_token(processor),)
        )

    def _checked_embeddings(self, image: Embeddings) -> Embeddings:
        values = torch.as_tensor(image.values)
        if values.ndim != 2 or not values.numel() or not values.is_floating_point():
            raise BadRequestError(
                f"embeddings must be floats of shape [rows, width], not {values.dtype} {list(values.shape)}"
            )
        values = values.detach().to("cpu", self._dtype).contiguous()
        if not values.isfinite().all():
            raise BadRequestError(f"the embeddings hold values that are not finite in {self._dtype}")
        return replace(image, values=values)

    def _expand(self, text: str, media: Media) -> str:
        if (token := media.placeholder) is None:
            return text
        first, *rest = text.split(token)
        if len(rest) != len(media.fills):
            raise BadRequestError(
                f"the prompt has {len(rest)} {token} placeholders for {len(media.fills)} images; "
                "a raw prompt needs one for each image, and the chat template adds its own"
            )
        return first + "".join(fill + after for fill, after in zip(media.fills, rest, strict=True))

    def _expand_ids(self, token_ids: list[int], media: Media) -> list[int]:
        vocabulary = self._family.text_config.vocab_size
        placeholder, *filled = self._ids_of([media.placeholder, *media.filled]) if media.placeholder else [-1]
        own = {placeholder, *filled}
        if wrong := [token for token in token_ids if token < 0 or (token >= vocabulary and token not in own)]:
            raise BadRequestError(f"token id {wrong[0]} is outside the model's vocabulary of {vocabulary}")
        if token_ids.count(placeholder) != len(media.fills) or (own - {placeholder}) & set(token_ids):
            return list(token_ids)  # Already expanded, as a store holds them.
        fills = (self.tokenizer(fill, add_special_tokens=False)["input_ids"] for fill in media.fills)
        return [token for old in token_ids for token in (next(fills) if old == placeholder else [old])]

    def _chat(
        self, turns: tuple[Message, ...], media: Media, count: int, template_args: dict[str, Any]
    ) -> tuple[list[int], list[int]]:
        slots = sum(isinstance(part, ImageSlot) for turn in turns for part in turn.content)
        if not turns or slots != count:
            raise BadRequestError(f"the {len(turns)} messages have places for {slots} images, not {count}")
        text = self._expand(self._render(turns, media, template_args), media)
        add_start = needs_special_tokens(self._processor, text)
        encoded = self._tokenize_chat(text, add_special_tokens=add_start, return_offsets_mapping=True)
        token_ids, offsets = list(encoded["input_ids"]), encoded["offset_mapping"]
        answers: set[int] = set()
        for start, end in self._answer_spans(turns, media, text):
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

    def _answer_spans(self, turns: tuple[Message, ...], media: Media, text: str) -> list[Span]:
        """Finds each assistant turn in `text`, by rendering the chat again with a marker in its place."""
        spans = []
        for index, turn in enumerate(turns):
            if turn.role == "assistant" and not isinstance(turn, Prefill):
                marker = secrets.token_hex(16)
                slots = [part for part in turn.content if isinstance(part, ImageSlot)]
                marked = (*turns[:index], Message("assistant", (*slots, marker)), *turns[index + 1 :])
                before, found, after = self._expand(self._render(marked, media, {}), media).partition(marker)
                if not (found and text.startswith(before) and text.endswith(after)):
                    raise BadRequestError(
                        f"the chat template rewrites turn {index + 1}, so it cannot be traced"
                    )
                spans.append((len(before), len(text) - len(after)))
        return spans

    def _render(self, turns: tuple[Message, ...], media: Media, template_args: dict[str, Any]) -> str:
        options = {"add_generation_prompt": turns[-1].role != "assistant"}
        options |= accepted_args(template_args, self._processor.chat_template)
        return render_chat(
            self._processor,
            turns,
            "video" if media.frame_times else "image",
            continue_final_message=isinstance(turns[-1], Prefill),
            **options,
        )
