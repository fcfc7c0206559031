"""Internal features of vision-language models, at vLLM speed, on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlmtap.errors import (
    BadRequestError,
    CaptureError,
    RequestError,
    StoreError,
    TooLargeError,
    UnavailableError,
    UsageError,
    VlmtapError,
)

if TYPE_CHECKING:
    from vlmtap.client import AsyncClient, Client
    from vlmtap.io.documents import list_pages as pages
    from vlmtap.jobs.extraction import extract
    from vlmtap.jobs.stage.transform import transform
    from vlmtap.jobs.summary import Summary
    from vlmtap.local.engine import LocalEngine
    from vlmtap.local.load import load
    from vlmtap.store import Store
    from vlmtap.store import open_store as open
    from vlmtap.streaming.create import stream
    from vlmtap.streaming.dataset import Stream
    from vlmtap.tools.statistics import Statistics, statistics
    from vlmtap.types.record import Record
    from vlmtap.types.request import Embeddings

__all__ = [
    "AsyncClient",
    "BadRequestError",
    "CaptureError",
    "Client",
    "Embeddings",
    "LocalEngine",
    "Record",
    "RequestError",
    "Statistics",
    "Store",
    "StoreError",
    "Stream",
    "Summary",
    "TooLargeError",
    "UnavailableError",
    "UsageError",
    "VlmtapError",
    "extract",
    "load",
    "open",
    "pages",
    "statistics",
    "stream",
    "transform",
]

# Imported on first use, so that reading a store or calling a service does not load Ray.
_LAZY = {
    "AsyncClient": ("vlmtap.client", "AsyncClient"),
    "Client": ("vlmtap.client", "Client"),
    "Embeddings": ("vlmtap.types.request", "Embeddings"),
    "LocalEngine": ("vlmtap.local.engine", "LocalEngine"),
    "Record": ("vlmtap.types.record", "Record"),
    "Statistics": ("vlmtap.tools.statistics", "Statistics"),
    "Store": ("vlmtap.store", "Store"),
    "Stream": ("vlmtap.streaming.dataset", "Stream"),
    "Summary": ("vlmtap.jobs.summary", "Summary"),
    "extract": ("vlmtap.jobs.extraction", "extract"),
    "load": ("vlmtap.local.load", "load"),
    "open": ("vlmtap.store", "open_store"),
    "statistics": ("vlmtap.tools.statistics", "statistics"),
    "stream": ("vlmtap.streaming.create", "stream"),
    "pages": ("vlmtap.io.documents", "list_pages"),
    "transform": ("vlmtap.jobs.stage.transform", "transform"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'vlmtap' has no attribute {name!r}")
    module, attribute = _LAZY[name]
    return getattr(import_module(module), attribute)


def __dir__() -> list[str]:
    return __all__
