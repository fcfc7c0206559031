"""Keeps a rank's tensors in its heap, and hands the heap's holes back to the kernel.

Activations of ever-changing sizes leave gaps that glibc seldom fills again, some 40 KB for each request.
"""

import ctypes
import threading
import time

_PERIOD_S = 20  # Seldom enough that faulting the activations' pages in again costs nothing.
_M_MMAP_MAX = -4


def install() -> None:
    # glibc would map each tensor above 32 MiB anew, and fault its pages in again for every layer.
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    threading.Thread(target=_trim, name="vlmtap-heap", daemon=True).start()


def _trim() -> None:
    libc = ctypes.CDLL(None)
    while True:
        time.sleep(_PERIOD_S)
        libc.malloc_trim(0)
