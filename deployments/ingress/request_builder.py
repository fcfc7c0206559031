"""Applies the service's limits to validated requests, and downloads and decodes their images."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from vlmtap.deployments.ingress.downloads import Downloader
from vlmtap.deployments.ingress.guards import request_capacity
from vlmtap.deployments.ingress.local_files import is_file_url
from vlmtap.deployments.ingress.schema import FeaturesBody, ImageEmbeddings, MessageBody
from vlmtap.deployments.service_settings import MEGABYTE, ServiceSettings
from vlmtap.deployments.threads import in_thread
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.io.documents import has_pages
from vlmtap.io.images import check_thinness, pixel_count
from vlmtap.types import wire
from vlmtap.types.engine_info import EngineInfo, Limits
from vlmtap.types.request import Embeddings, Image, Page, Prompt, Request, Video

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_CHARACTERS_PER_TOKEN = 32
"""More characters than any real token has, so that a huge text is refused without being tokenised."""
_MOST_TOKENS_TO_CUT = 50_000
"""The limit on a prompt that will be truncated, since it is tokenised whole first."""
_MOST_MESSAGES, _MOST_PARTS = 1024, 4096
"""Limits on a conversation. The work grows with their square, since each answer renders it again."""
_MOST_TAP_COST = 2
"""A request's operations, such as logits, may be as much work as this many of the longest prompts."""

_Source = str | bytes | ImageEmbeddings | Video | Page


class RequestBuilder:
    def __init__(self, info: EngineInfo, settings: ServiceSettings) -> None:
        self._info, self._settings = info, settings
        self._bind = lru_cache(info.catalog.bind)
        self._downloader = Downloader(settings, request_capacity(info, settings))
        self.max_tokens = min(info.max_tokens, settings.max_tokens or info.max_tokens)
        self.engine_limits = Limits(self.max_tokens, settings.max_reply_mb * MEGABYTE, _MOST_TAP_COST)

    async def build(
        self, bodies: Sequence[FeaturesBody], uploads: Sequence[bytes] = (), *, to_be_cut: bool = False
    ) -> list[Request]:
        """Builds the requests of one HTTP call, which share its limits on images and pixels."""
        longest = max(self.max_tokens, _MOST_TOKENS_TO_CUT * to_be_cut)
        unloaded = await in_thread(lambda: [self._without_images(body, uploads, longest) for body in bodies])
        sources = [source for _, own in unloaded for source in own]
        if len(sources) > (most := self._settings.max_images):
            raise TooLargeError(f"the request has {len(sources)} images, more than {most} (max_images)")
        wholes = [source.source if isinstance(source, Page) else source for source in sources]
        named = [one for whole in wholes for one in (whole.files if isinstance(whole, Video) else [whole])]
        urls = [source for source in named if isinstance(source, str) and self._downloader.handles(source)]
        if len(urls) > most:
            raise TooLargeError(f"the request has {len(urls)} URLs, more than {most} (max_images)")
        files = await self._downloader.fetch(urls)
        sources = [_downloaded(source, files) for source in sources]
        images = iter(await in_thread(self._images, sources))
        return [replace(request, images=tuple(islice(images, len(own)))) for request, own in unloaded]

    def _without_images(
        self, body: FeaturesBody, uploads: Sequence[bytes], longest: int
    ) -> tuple[Request, list[_Source]]:
        _check_length(body.messages or ())
        request, sources = body.to_request(self._info, uploads)
        most, has_taps = self._settings.max_taps, request.taps or body.needs_taps
        if len(request.taps) > most or (has_taps and len(self._bind(request.taps)) > most):
            raise TooLargeError(f"the request has more than {most} taps (max_taps); split it")
        if (
            len(self._info.catalog.bind_edits(request.edit_settings.edits, request.edit_settings.tensors))
            > most
        ):
            raise TooLargeError(f"the request has more than {most} edits (max_taps)")
        if _fewest_tokens(request.prompt) + body.max_new_tokens > longest:
            limit = "max_tokens" if longest == self.max_tokens else "the most that can be truncated"
            raise TooLargeError(f"the prompt and max_new_tokens come to more than {longest} tokens ({limit})")
        sources = [self._with_pixel_limit(one) if isinstance(one, Video) else one for one in sources]
        return request, [ImageEmbeddings(**one) if isinstance(one, dict) else one for one in sources]

    def _with_pixel_limit(self, video: Video) -> Video:
        """Adds the pixel limit to a video, since only the preparer that opens it can count its pixels."""
        return replace(video.mapped(str), max_pixels=self._settings.max_pixels)

    def _images(self, sources: Sequence[_Source]) -> list[Image]:
        """Decodes base64 and checks the images' sizes from their headers. The files stay compressed."""
        images, pixels = [], 0
        for number, source in enumerate(sources, 1):
            try:
                images.append(image := _page_or_image(source))
                stills = (
                    image.source if isinstance(image, Video) and isinstance(image.source, tuple) else [image]
                )
                pixels += sum(pixel_count(one) for one in stills if isinstance(one, bytes))
            except BadRequestError as error:
                name = "the video" if isinstance(source, Video) else f"image {number}"
                raise type(error)(f"{name}: {error}") from None
        if pixels > (most := self._settings.max_pixels):
            raise TooLargeError(
                f"the images have {pixels:,} pixels, more than {most:,} (max_pixels); scale them down"
            )
        check_thinness(images)
        # Only a preparer opens a document, so its pages get equal shares of the pixels that are left.
        share = max(1, (most - pixels) // max(1, sum(isinstance(one, Page) for one in images)))
        return [replace(one, max_pixels=share) if isinstance(one, Page) else one for one in images]


def _fewest_tokens(prompt: Prompt) -> int:
    if isinstance(prompt, list):
        return len(prompt)
    if isinstance(prompt, str):
        return len(prompt) // _CHARACTERS_PER_TOKEN
    characters = sum(len(part) for turn in prompt for part in turn.content if isinstance(part, str))
    return len(prompt) + characters // _CHARACTERS_PER_TOKEN


def _check_length(messages: Sequence[MessageBody]) -> None:
    parts = sum(len(message.content) for message in messages if isinstance(message.content, list))
    if len(messages) > _MOST_MESSAGES or parts > _MOST_PARTS:
        raise TooLargeError(
            f"the request has {len(messages):,} messages with {parts:,} parts, more than "
            f"{_MOST_MESSAGES:,} messages or {_MOST_PARTS:,} parts; join some"
        )


def _downloaded(source: _Source, files: Mapping[str, bytes]) -> _Source:
    if isinstance(source, Video | Page):
        return source.mapped(lambda one: _downloaded(one, files))
    return files.get(source, source) if isinstance(source, str) else source


def _page_or_image(source: _Source) -> Image:
    page = (source if isinstance(source, Page) else Page(source)).mapped(_image)
    is_page = isinstance(page.source, bytes) and (page.number not in (None, 1) or has_pages(page.source))
    return page if is_page else page.source


def _image(source: str | bytes | ImageEmbeddings | Video) -> Image:
    if isinstance(source, Video):
        return source.mapped(_image)
    if isinstance(source, bytes):
        return source
    if isinstance(source, ImageEmbeddings):
        values = wire.decode_tensor(list(source.shape), source.dtype, source.data)
        if not values.isfinite().all():
            raise BadRequestError("the embeddings hold NaN or infinity")
        return Embeddings(values, source.stage, source.grid)
    if prefix := _DATA_URL.match(source):
        return wire.decode_base64(source[prefix.end() :], "the data URL")
    try:
        return wire.decode_base64(source, "it")
    except BadRequestError as error:
        other_way = ", or start it with --image-root" if is_file_url(source) else ""
        raise BadRequestError(
            f"{error}; the service opens no path, so send the file's bytes as base64 or a data URL{other_way}"
        ) from None
