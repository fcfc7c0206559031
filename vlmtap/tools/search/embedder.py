"""What a search needs from the store's model, whether that runs here or in a service."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from vlmtap.errors import RequestError
from vlmtap.types.engine_info import ImageView
from vlmtap.types.record import Record
from vlmtap.types.request import Request

_IN_FLIGHT = 16

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Embedder(Protocol):
    def extract(self, requests: Iterable[Request], names: Sequence[str]) -> list[Record]:
        """Run the requests together. An error starts with the name of the one that failed."""

    def image_view(self) -> ImageView:
        """Where the model's patches lie on a picture. Raises BadRequestError if that is not known."""

    def close(self) -> None:
        """Free the model's memory. A later `extract` loads it again."""


def run_together(
    run: Callable[[_Item], _Result], items: Iterable[_Item], names: Sequence[str]
) -> list[_Result]:
    """Map `run` over `items` in threads, so that their requests share an engine's batch."""

    def run_named(item: _Item, name: str) -> _Result:
        try:
            return run(item)
        except RequestError as error:
            raise type(error)(f"{name!r:.80}: {error}") from None

    pool = ThreadPoolExecutor(_IN_FLIGHT)
    try:
        return list(pool.map(run_named, items, names))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Closing the engine ends those that are running.
