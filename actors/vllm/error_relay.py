"""Carries the error that ends one of vLLM's processes to the replica. vLLM itself only logs it."""

import json
import logging
import os
import secrets
import socket
import traceback
from contextlib import suppress

from pydantic import ValidationError

from vlmtap.errors import UsageError, VlmtapError

_ADDRESS_VARIABLE = "VLMTAP_ERROR_RELAY"
_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
_FATAL = ("EngineCore failed", "EngineCore encountered", "WorkerProc")
_MOST_CHARACTERS = 1000
_SILENT_END = "its process ended with no error, as when it is killed for lack of memory; see the log"


class WorkerErrorRelay:
    """Receives fatal errors from the vLLM processes that are started after it is created."""

    def __init__(self) -> None:
        name = os.environ[_ADDRESS_VARIABLE] = f"vlmtap-{secrets.token_hex(8)}"
        self._socket = _socket()
        self._socket.bind(f"\0{name}")  # An abstract socket leaves no file behind.
        self._first: VlmtapError | None = None

    def cause_of_death(self) -> VlmtapError:
        return self._first_error() or VlmtapError(_SILENT_END)

    def cause_of_failed_start(self, error: Exception) -> VlmtapError:
        """Return the best explanation of a failed start. `error` is the exception that this process saw."""
        if "See root cause above" in str(error):
            return self.cause_of_death()
        kind = UsageError if isinstance(error, UsageError | ValidationError) else VlmtapError
        return self._first_error() or kind(_one_line(error))

    def close(self) -> None:
        self._socket.close()

    def _first_error(self) -> VlmtapError | None:
        """Return the first error that was relayed. Later ones only say that another process has died."""
        if self._first is None:
            with suppress(OSError):
                usage, text = json.loads(self._socket.recv(1 << 16))
                self._first = (UsageError if usage else VlmtapError)(text)
        return self._first


def relay_fatal_errors() -> None:
    """Call this in each of vLLM's processes."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_report)  # vLLM would drop a handler when it sets up its logs.


def _one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    if not isinstance(error, VlmtapError):
        text = f"{type(error).__name__}: {text}" if text else f"{type(error).__name__}{_where(error)}"
    half = _MOST_CHARACTERS // 2
    # An error that crossed Ray starts with a traceback and ends with its cause.
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _where(error: BaseException) -> str:
    """Describe where an error was raised, for one with no message, such as a bare assertion."""
    frames = traceback.extract_tb(error.__traceback__)
    return f" in {frames[-1].name}: {frames[-1].line}" if frames else ""


def _report(record: logging.LogRecord) -> bool:
    name, error = os.environ.get(_ADDRESS_VARIABLE), record.exc_info and record.exc_info[1]
    if name and error and str(record.msg).startswith(_FATAL):
        # Nobody listens if the replica is gone, and the log has the error anyway.
        with _socket() as sender, suppress(OSError):
            sender.sendto(json.dumps([isinstance(error, UsageError), _one_line(error)]).encode(), f"\0{name}")
    return True


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
