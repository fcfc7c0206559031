"""A tokenizer wrapper that caches recent results.

An image's hundreds of placeholders take as long to tokenise as the image takes to resize, and they seldom
change.
"""

import copy
import threading
from typing import Any

import cachetools

_CACHED_CHARACTERS = 1 << 20


class CachingTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        recent: Any = cachetools.LRUCache(_CACHED_CHARACTERS, lambda result: result[1])
        self._encode_once = cachetools.cached(
            recent, key=lambda *call, **options: repr((call, options)), lock=threading.Lock()
        )(self._encode)

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        """Tokenise `text`.

        The result's lists and tensors are shared with the cache, so do not change them.
        """
        return copy.copy(self._encode_once(text, **options)[0])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def _encode(self, text: str | list[str], **options: Any) -> tuple[Any, int]:
        return self._tokenizer(text, **options), max(len(str(text)), 1024)
