"""A resource tracker that is not killed with the processes that it cleans up after."""

import os
import subprocess
import sys
from multiprocessing import resource_tracker

from vlmtap.patching import set_existing

_DAEMON = "import os, sys, multiprocessing.resource_tracker as t; os.fork() or t.main(int(sys.argv[1]))"


def use_detached_tracker() -> None:
    """Have the shared memory and semaphores of this process and its children removed once all have ended.

    Python's own tracker would do that, but it is the replica's child, and Ray kills it with the replica.
    """
    reader, writer = os.pipe()
    subprocess.run(
        [sys.executable, "-I", "-S", "-W", "ignore", "-c", _DAEMON, str(reader)],
        pass_fds=[reader],
        start_new_session=True,
        check=True,
    )
    os.close(reader)
    set_existing(resource_tracker._resource_tracker, "_fd", writer)  # As in a process that Python spawns.
