"""The errors that users see. Each message is one line that names the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class VlmtapError(Exception):
    """The base class of vlmtap's errors."""


class UsageError(VlmtapError, ValueError):
    """A setting, tap or input is wrong, and trying again will not help."""


class RequestError(VlmtapError):
    """One request failed. Its neighbours and the engine are unaffected."""

    stage = "request"
    """The stage at which the request failed, as a store's list of errors names it."""


class BadRequestError(RequestError, UsageError):
    """The request itself is at fault: its image, prompt, embeddings or taps."""


class TooLargeError(BadRequestError):
    """The request is past a stated limit, which the message names."""


class CaptureError(RequestError):
    """The engine could not deliver exactly the rows that the request asked for."""

    stage = "capture"


class NotFiniteError(CaptureError):
    """The model's arithmetic overflowed."""

    def explained(self, dtype: str) -> CaptureError:
        fix = "use --dtype bfloat16 or float32" if dtype == "float16" else "check its inputs and the weights"
        return CaptureError(f"{self}: the model overflows {dtype} on this request; {fix}")


class UnavailableError(VlmtapError):
    """The service is overloaded or its engine died. The same request may succeed later."""


class StoreError(VlmtapError):
    """The store cannot be read or written, even after retries."""


@contextmanager
def failing_at(stage: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.stage = stage
        raise
