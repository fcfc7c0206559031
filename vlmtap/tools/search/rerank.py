"""Scores a search's best hits again with a reranker, which sees the query and the hit's image together."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vlmtap.errors import BadRequestError, UsageError
from vlmtap.tools.search.embedder import run_together
from vlmtap.tools.search.pictures import Picture
from vlmtap.tools.search.query_file import Query
from vlmtap.tools.search.ranking import Hit
from vlmtap.types.recipe import SCORE

if TYPE_CHECKING:
    from vlmtap.actors.planning.plan import EnginePlan
    from vlmtap.client import Client
    from vlmtap.local.engine import LocalEngine


class Reranker:
    """A reranker, given as a model or as the URL of a service. A wrong one is refused before any load."""

    def __init__(self, model: str, white_level: int | None) -> None:
        self._model, self._white_level = model, white_level
        self.plan = None if model.startswith(("http://", "https://")) else _plan(model)

    def rerank(
        self, queries: Sequence[Query], hits: Sequence[Sequence[Hit]], pictures: Mapping[str, Picture]
    ) -> list[list[Hit]]:
        """Return each query's hits with their `rerank` scores, best first. Ties keep their order."""
        pairs = [(query, pictures[hit.id]) for query, own in zip(queries, hits, strict=True) for hit in own]
        names = [hit.id for own in hits for hit in own]
        with self._open() as engine:
            scores = iter(run_together(lambda pair: self._score(engine, *pair), pairs, names))
        scored = [[hit._replace(rerank=next(scores)) for hit in own] for own in hits]
        return [sorted(own, key=lambda hit: -(hit.rerank or 0)) for own in scored]

    def _open(self) -> "Client | LocalEngine":
        if self.plan is None:
            from vlmtap.client import Client

            return Client(self._model)

        from vlmtap.local.engine import LocalEngine
        from vlmtap.local.thread import EngineThread

        return LocalEngine(EngineThread(self.plan))

    def _score(self, engine: "Client | LocalEngine", query: Query, document: Picture) -> float:
        pictures = [Picture.at(query.image), document] if query.image else [document]
        parts: list[dict[str, Any]] = [{"type": "image"}] if query.image else []
        parts += [{"type": "text", "text": query.text}] if query.text else []
        record = engine.extract(
            images=[picture.model_input(self._white_level) for picture in pictures],
            messages=[
                {"role": "query", "content": parts},
                {"role": "document", "content": [{"type": "image"}]},
            ],
            taps=[SCORE],
        )
        score = record.features[SCORE]
        assert score is not None
        _require_one_score(self._model, len(score))
        return float(score[0])


def _plan(model: str) -> "EnginePlan":
    from vlmtap.actors.planning.hardware import machine_has_gpus
    from vlmtap.actors.planning.plan import plan_engine
    from vlmtap.types.settings import EngineSettings, take_settings

    settings = take_settings(EngineSettings, {"model": model})
    try:
        plan = plan_engine(settings, [SCORE], False, gpu=machine_has_gpus())
    except (BadRequestError, UsageError) as error:
        raise UsageError(f"cannot rerank with {model}: {error}") from None
    if (recipe := plan.info.catalog.score) and not recipe.takes_images:
        raise UsageError(f"{model} sees no images, which are what search reranks; choose another reranker")
    (bound,) = plan.info.catalog.bind([SCORE])
    _require_one_score(model, bound.column.width)
    return plan


def _require_one_score(model: str, width: int) -> None:
    if width != 1:
        raise UsageError(
            f"{model} is a classifier with {width} labels; rerank with a model that has one score"
        )
