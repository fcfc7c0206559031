"""The OpenAPI document. Routes read their own bodies, to bound them first, so FastAPI cannot infer it all."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from vlmtap.deployments.ingress.completions.schema import ChatBody, CompletionBody, RenderBody
from vlmtap.deployments.ingress.embeddings import WARNING_HEADER
from vlmtap.deployments.ingress.event_stream import EVENTS
from vlmtap.deployments.ingress.parsing import JSON_FIELDS, REPEATED_FIELDS
from vlmtap.deployments.ingress.picture import JPEG
from vlmtap.deployments.ingress.pooling import BYTES, PoolingBody
from vlmtap.deployments.ingress.replies import ErrorReply
from vlmtap.deployments.ingress.rerank import RerankBody
from vlmtap.deployments.ingress.schema import DetokenizeBody, EmbeddingsBody, FeaturesBody
from vlmtap.types import wire

_REFERENCE = "#/components/schemas/{model}"
_FORM = "FeaturesForm"
_FILE = {"type": "string", "format": "binary"}
_ERRORS = {
    400: "A field, tap or image is wrong.",
    401: "The API key is missing or wrong.",
    403: "A page of another site made the request, or it names a host that is not the service's.",
    408: "The body did not arrive in time.",
    413: "The request is past a limit, which the message names.",
    429: "The service is full.",
    500: "The capture or the store failed.",
    503: "No engine is running, or the folder of hidden states is full.",
}
_RETRY_AFTER = {"Retry-After": {"description": "seconds to wait", "schema": {"type": "integer"}}}

SAFETENSORS_REPLY = {wire.SAFETENSORS: {"schema": _FILE}}
BYTES_REPLY = {BYTES: {"schema": _FILE}}
EVENTS_REPLY = {EVENTS: {"schema": {"type": "string"}}}
PICTURE_REPLY = {JPEG: {"schema": _FILE}}
FILE_BODY = {"requestBody": {"required": True, "content": {BYTES: {"schema": _FILE}}}}
WARNING = {
    WARNING_HEADER: {"description": "an input may not mean what was intended", "schema": {"type": "string"}}
}


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Describes the error replies with these statuses, or all of them if none is given."""
    return {
        status: {"model": ErrorReply, "description": _ERRORS[status]}
        | ({"headers": _RETRY_AFTER} if status in (429, 503) else {})
        for status in statuses or _ERRORS
    }


def request_body(kind: type[BaseModel]) -> dict[str, Any]:
    content: dict[str, Any] = {wire.JSON: {"schema": {"$ref": _REFERENCE.format(model=kind.__name__)}}}
    if kind is FeaturesBody:
        content["multipart/form-data"] = {
            "schema": {"$ref": _REFERENCE.format(model=_FORM)},
            "encoding": {name: {"style": "form", "explode": True} for name in REPEATED_FIELDS},
        }
    return {"requestBody": {"required": True, "content": content}}


def describe(api: FastAPI, needs_key: bool) -> dict[str, Any]:
    kinds: list[type[BaseModel]] = [FeaturesBody, EmbeddingsBody, PoolingBody, RerankBody, DetokenizeBody]
    kinds += [ChatBody, RenderBody, CompletionBody]
    _, found = models_json_schema([(kind, "validation") for kind in kinds], ref_template=_REFERENCE)
    schemas = found["$defs"]
    document = FastAPI.openapi(api)
    document["components"]["schemas"] |= schemas | {_FORM: _as_form(schemas[FeaturesBody.__name__])}
    if needs_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for operation in operations.values() if path != "/healthz" else ():
                operation["security"] = [{"key": []}]
    return document


def _as_form(schema: dict[str, Any]) -> dict[str, Any]:
    fields = {}
    for name, field in schema["properties"].items():
        about = {"description": field["description"]}
        if name == "images":
            fields[name] = {"type": "array", "items": _FILE, "description": "image files"}
        elif name == "video":
            fields[name] = _FILE | {"description": "a video file"}
        elif name in JSON_FIELDS:
            fields[name] = about | {"type": "string", "contentMediaType": wire.JSON}
        else:
            fields[name] = about | field.get("anyOf", [field])[0]  # A form has no null.
        # The reference's page fills a field that has no default with the word "string", and sends it.
        if fields[name].get("default") is None:
            fields[name]["default"] = [] if fields[name]["type"] == "array" else ""
    return {"type": "object", "properties": fields, "additionalProperties": False}
