"""Translates OpenAI's embeddings protocol, with vLLM's additions, to and from feature requests."""

import json
import re
from collections.abc import Sequence
from typing import Any

import torch

from vlmtap.deployments.ingress.downloads import is_web_url
from vlmtap.deployments.ingress.schema import EmbeddingsBody, FeaturesBody, MessageBody, MixedInput
from vlmtap.deployments.service_settings import MEGABYTE, ServiceSettings
from vlmtap.deployments.tokenizer_options import TokenizerOptions
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.taps.parser import parse_tap
from vlmtap.types import wire
from vlmtap.types.catalog import BoundTap
from vlmtap.types.embedding import is_embedding
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.record import Record
from vlmtap.types.score import is_score
from vlmtap.types.settings import validate

WARNING_HEADER = "X-Vlmtap-Warning"

_VIDEO_DATA_URL = re.compile(r"data:video/[\w.+-]{1,200};base64,", re.IGNORECASE)
_IMAGE_DATA_URL = re.compile(r"data:(image/[\w.+-]{1,200}|application/pdf);base64,", re.IGNORECASE)


def embedding_tap(body: EmbeddingsBody, info: EngineInfo) -> str:
    """Returns the tap for /v1/embeddings, which must give one vector."""
    if body.tap is None and is_score(info.default_taps[0]):
        raise BadRequestError(
            "this model gives scores, not embeddings; use /v1/rerank or /pooling, or set tap"
        )
    tap, bound = choose_tap(body, info, info.default_taps[0])
    if not bound.column.one_row:
        raise BadRequestError(
            f"tap {tap!r} does not give one vector, and OpenAI's clients would join its rows into one; "
            "use /pooling for token vectors, or set tap to one such as final:last+l2"
        )
    return tap


def choose_tap(body: EmbeddingsBody, info: EngineInfo, default: str) -> tuple[str, BoundTap]:
    """Returns the request's tap, or else `default` scaled to length 1, cut to the request's dimensions."""
    scaled = "+l2" * (body.use_activation is not False)
    tap = body.tap or (default if is_score(default) else _extended(default, scaled, drop="+l2"))
    bound, *others = info.catalog.bind([tap])
    if is_score(tap) and not scaled:
        raise BadRequestError(
            "the tap score is the authors' number, with its activation; drop use_activation"
        )
    if is_embedding(tap) and body.dimensions and body.dimensions < bound.column.width:
        tap = _extended(tap, f"+cols[..{body.dimensions}]{scaled}")
        (bound,) = info.catalog.bind([tap])
    if others:
        raise BadRequestError(f"tap {tap!r} does not give one vector; set tap to one such as final:last+l2")
    if bound.column.has_indices:
        raise BadRequestError(f"tap {tap!r} has indices, which an embedding cannot hold; use /v1/features")
    if body.dimensions not in (None, width := bound.column.width):
        raise BadRequestError(
            f"tap {tap!r} has {width} dimensions; drop dimensions, or cut it with "
            f"+cols[..{body.dimensions}]+l2 if the model was trained for that"
        )
    return tap, bound


def as_features(
    body: EmbeddingsBody, tap: str, info: EngineInfo, settings: ServiceSettings
) -> list[FeaturesBody]:
    """Returns a feature request for each input."""
    if len(body.inputs) * info.catalog.bind([tap])[0].column.width * 4 > settings.max_reply_mb * MEGABYTE:
        raise TooLargeError(f"the vectors come to more than {settings.max_reply_mb} MB (max_reply_mb)")
    return [validate(FeaturesBody, _fields(one) | {"taps": [tap]}) for one in body.inputs]


def tokenizing(body: EmbeddingsBody, tap: BoundTap, max_tokens: int) -> TokenizerOptions:
    most = body.truncate_prompt_tokens
    if most == -1 and tap.recipe:
        most = None  # Benchmarks always send it. The authors' prompt is never cut, so a long one is refused.
    if most is not None and not 0 < most < max_tokens:
        most = max(max_tokens - 1, 1)  # An engine samples one token even if none is asked for.
    template = (body.add_generation_prompt, body.continue_final_message, body.add_special_tokens)
    return TokenizerOptions(*template, most, body.truncation_side or "right")


def warnings(body: EmbeddingsBody) -> dict[str, str]:
    urls = [index for index, one in enumerate(body.inputs) if isinstance(one, str) and is_web_url(one)]
    if not urls:
        return {}
    more = f" (and {len(urls) - 1} more)" if urls[1:] else ""
    advice = 'to embed the image there, send {"image": URL}'
    return {WARNING_HEADER: f"input {urls[0]}{more} is a URL, and was embedded as text; {advice}"}


def reply(records: Sequence[Record], body: EmbeddingsBody, info: EngineInfo) -> bytes:
    data = []
    for index, vector in enumerate(vectors(records)):
        values = wire.encode_tensor(vector)["data"] if body.encoding_format == "base64" else vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": values})
    fields = {"object": "list", "data": data, "model": info.catalog.model, "usage": usage(records)}
    return json.dumps(fields).encode()


def vectors(records: Sequence[Record]) -> list[torch.Tensor]:
    """Returns the only feature of each record, in float32."""
    found = []
    for index, record in enumerate(records):
        ((name, vector),) = record.features.items()
        if vector is None:
            raise BadRequestError(f"tap '{record.columns[name].tap}' selects no row of input {index}")
        found.append(vector.float())
    return found


def usage(records: Sequence[Record]) -> dict[str, int]:
    tokens = sum(len(record.prompt_token_ids) for record in records)
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _extended(tap: str, ops: str, drop: str = "") -> str:
    """Adds operations to a tap in place of a last `drop`, but before an ending such as `+merge3+int8`."""
    parsed = parse_tap(tap)
    start = str(parsed.without_storage_ops) if parsed.storage_ops else tap
    return start.removesuffix(drop) + ops + "".join(map(str, parsed.storage_ops))


def _fields(one: str | list[int] | list[MessageBody] | MixedInput) -> dict[str, Any]:
    if isinstance(one, list):
        return {"messages" if isinstance(one[0], MessageBody) else "prompt_token_ids": one}
    if isinstance(one, str) and _VIDEO_DATA_URL.match(one):
        return {"video": one}
    if isinstance(one, str):
        return {"images": [one]} if _IMAGE_DATA_URL.match(one) else {"prompt": one}
    images = [] if one.image is None else [one.image]
    return {"images": images} | ({} if one.text is None else {"prompt": one.text})
