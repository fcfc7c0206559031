"""vLLM's /v1/rerank, which orders documents by their relevance to a query."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, ConfigDict, Field, Tag

from vlmtap.deployments.ingress import embeddings
from vlmtap.deployments.ingress.schema import ContentPart, PlainTextBody, text_or
from vlmtap.errors import BadRequestError
from vlmtap.types.catalog import Catalog
from vlmtap.types.recipe import EMBEDDING, SCORE
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.request_fields import FAIL_FAST
from vlmtap.types.settings import Settings, validate


class Parts(Settings):
    """A query or a document that holds images or a video."""

    content: Annotated[list[ContentPart], FAIL_FAST] = Field(min_length=1)


Content = Annotated[Annotated[str, Tag("text")] | Annotated[Parts, Tag("parts")], text_or("parts")]
Documents = Annotated[
    list[Content],
    FAIL_FAST,
    Field(min_length=1),
    BeforeValidator(
        lambda value: value if isinstance(value, list) else [value],
        json_schema_input_type=Content | list[Content],
    ),
]


class RerankBody(Settings):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"query": "a cat", "documents": ["A kitten."]}]}
    )

    query: Content = Field(description="a text, or {content: [parts]}")
    documents: Documents = Field(description="a list of those")
    model: str | None = Field(None, description="the served model, if given")
    top_n: int | None = Field(None, ge=0, description="how many of the best to return; all if unset or 0")
    return_documents: bool | None = Field(True, description="repeat each document in its result")
    instruction: str | None = Field(None, description="replaces the model's default instruction")
    truncate_prompt_tokens: Literal[-1] | None = Field(None, description="a text that is too long is refused")
    max_tokens_per_query: Literal[0] = 0
    max_tokens_per_doc: Literal[0] = 0
    use_activation: Literal[True] | None = None
    user: str | None = Field(None, description="ignored")
    request_id: str | None = Field(None, description="ignored")
    priority: Literal[0] = 0


def as_features(body: RerankBody, catalog: Catalog) -> list[PlainTextBody]:
    """Returns a feature request for the query, and then one for each document."""
    if catalog.embedding is None:
        _check_is_reranker(catalog)

    def request(side: str, given: str | Parts, system: str | None = None) -> PlainTextBody:
        role, tap = ("user", f"{EMBEDDING}.{side}") if catalog.embedding else (side, SCORE)
        turn = {"role": role, "content": given if isinstance(given, str) else given.content}
        return validate(PlainTextBody, {"messages": [turn], "system": system, "taps": [tap]})

    documents = (request("document", one) for one in body.documents)
    return [request("query", body.query, body.instruction), *documents]


def to_run(requests: list[Request], catalog: Catalog) -> list[Request]:
    """An embedding model runs each request alone, and a reranker runs the query with each document."""
    query, *documents = requests
    return requests if catalog.embedding else [_pair(query, document) for document in documents]


def reply(records: Sequence[Record], body: RerankBody, catalog: Catalog) -> dict[str, Any]:
    outputs = embeddings.vectors(records)
    if catalog.embedding:
        scores = [_similarity(outputs[0], document) for document in outputs[1:]]
    else:
        scores = [output.item() for output in outputs]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": _document(body.documents[index])} if body.return_documents else {})
        for index in best
    ]
    head = {"id": f"rerank-{secrets.token_hex(16)}", "model": catalog.model}
    return head | {"usage": embeddings.usage(records), "results": results}


def _check_is_reranker(catalog: Catalog) -> None:
    try:
        (bound,) = catalog.bind([SCORE])
    except BadRequestError as error:
        raise BadRequestError(f"reranking needs a reranker or an embedding model; {error}") from None
    if not bound.column.one_row:
        raise BadRequestError("this model scores each token, not a document's relevance; use /pooling")
    if (labels := bound.column.width) > 1:
        raise BadRequestError(f"this model scores {labels} labels, not one relevance; use /pooling")


def _pair(query: Request, document: Request) -> Request:
    assert isinstance(query.prompt, tuple)
    assert isinstance(document.prompt, tuple)
    pair = replace(document, prompt=query.prompt + document.prompt, images=query.images + document.images)
    if pair.video and len(pair.images) > 1:
        raise BadRequestError("a query and a document together hold either images or one video")
    return pair


def _similarity(query: torch.Tensor, document: torch.Tensor) -> float:
    """The cosine of two vectors, or the MaxSim of two sets of token vectors."""
    if query.ndim == 1:
        return torch.cosine_similarity(query, document, dim=0).item()
    if not len(document):
        raise BadRequestError("a document has no token vectors; leave out the empty ones")
    return (query @ document.T).amax(1).sum().item()


def _document(given: str | Parts) -> dict[str, Any]:
    if isinstance(given, str):
        return {"text": given, "multi_modal": None}
    return {"text": None, "multi_modal": given.model_dump(exclude_unset=True)["content"]}
