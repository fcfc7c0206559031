"""Hands the holes in a rank's heap back to the kernel.

Activations of ever-changing sizes leave gaps that glibc seldom fills again, some 40 KB for each request.
"""

import ctypes
import threading
import time

_PERIOD_S = 20  # Seldom enough that faulting the activations' pages in again costs nothing.


def install() -> None:
    threading.Thread(target=_trim, name="vlmtap-heap", daemon=True).start()


def _trim() -> None:
    libc = ctypes.CDLL(None)
    while True:
        time.sleep(_PERIOD_S)
        libc.malloc_trim(0)
