"""vLLM's /pooling, which returns a vector, a vector for each token, or a score for each input."""

import json
import secrets
import time
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal

import msgspec
import pybase64
import torch
from fastapi import Response
from pydantic import Field

from vlmtap.deployments.ingress import embeddings
from vlmtap.deployments.ingress.schema import EmbeddingsBody
from vlmtap.errors import BadRequestError
from vlmtap.types import wire
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.recipe import SCORE
from vlmtap.types.record import Record
from vlmtap.types.score import is_score
from vlmtap.types.settings import DType

BYTES = "application/octet-stream"


class PoolingBody(EmbeddingsBody):
    """The request of /v1/embeddings, with vLLM's `task` and its other encodings."""

    task: Literal["embed", "token_embed", "classify", "token_classify"] | None = Field(
        None, description="a vector or a score, of the input or of each token; the default tap's if unset"
    )
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] | None = Field(  # type: ignore[assignment]
        None, description="float if unset"
    )
    embed_dtype: DType = Field("float32", description="of base64 and bytes")  # type: ignore[assignment]


def choose_tap(body: PoolingBody, info: EngineInfo) -> str:
    """Returns the tap that answers the request's task."""
    default = info.default_taps[0]
    if body.task in ("classify", "token_classify"):
        default = SCORE
    elif body.task == "token_embed":
        usual = info.catalog.bind([default])[0]
        default = "final:all" if usual.column.one_row and not usual.recipe else default
    tap, bound = embeddings.choose_tap(body, info, default)
    if body.tap is None and is_score(tap) and body.task in ("embed", "token_embed"):
        raise BadRequestError("this model gives scores, not embeddings; drop task, or set tap")
    if body.task and bound.column.one_row == body.task.startswith("token_"):
        gives = "one vector" if bound.column.one_row else "a vector for each token"
        raise BadRequestError(
            f"tap {tap!r} gives {gives}, unlike the task {body.task}; drop task, or set tap"
        )
    return tap


def reply(records: Sequence[Record], body: PoolingBody, info: EngineInfo) -> Response:
    tensors = embeddings.vectors(records)
    head = {
        "id": f"pool-{secrets.token_hex(16)}",
        "created": int(time.time()),
        "model": info.catalog.model,
        "usage": embeddings.usage(records),
    }
    if body.encoding_format not in ("bytes", "bytes_only"):
        data = [
            {"index": index, "object": "pooling", "data": _as_json(tensor, body)}
            for index, tensor in enumerate(tensors)
        ]
        return Response(msgspec.json.encode(head | {"object": "list", "data": data}), media_type=wire.JSON)
    parts = [_as_bytes(tensor, body.embed_dtype) for tensor in tensors]
    form = {"embed_dtype": body.embed_dtype, "endianness": body.endianness}
    items = [
        {"index": index, **form, "start": start, "end": end, "shape": tensors[index].shape}
        for index, (start, end) in enumerate(pairwise(accumulate(map(len, parts), initial=0)))
    ]
    headers = {"metadata": json.dumps(head | {"data": items})} if body.encoding_format == "bytes" else {}
    return Response(b"".join(parts), headers=headers, media_type=BYTES)


def _as_json(tensor: torch.Tensor, body: PoolingBody) -> str | msgspec.Raw:
    """Each tensor is encoded by itself, since a list of Python floats takes eight times its memory."""
    if body.encoding_format == "base64":
        return pybase64.b64encode_as_string(_as_bytes(tensor, body.embed_dtype))
    return msgspec.Raw(msgspec.json.encode(tensor.tolist()))


def _as_bytes(tensor: torch.Tensor, dtype: DType) -> bytes:
    if not (converted := tensor.to(getattr(torch, dtype)).flatten()).isfinite().all():
        raise BadRequestError(f"the values are too large for {dtype}; set embed_dtype to float32")
    return converted.contiguous().view(torch.uint8).numpy().tobytes() if converted.numel() else b""
