"""The preparers' main program. It loads the processor once, then forks for each socket it receives."""

import gc
import os
import pickle
import signal
import socket
import traceback
from contextlib import suppress

import torch
from setproctitle import setproctitle

from vlmtap.actors.planning.plan import EnginePlan
from vlmtap.actors.preprocess.packed_prompt import prepare_and_pack
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.errors import CaptureError, RequestError

LENGTH_BYTES = 8
TITLE = "vlmtap::Preparer"


def framed(message: object) -> list[bytes]:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return [len(data).to_bytes(LENGTH_BYTES), data]


def _prepare_requests(prompt_processor: PromptProcessor, descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as replica, replica.makefile("rwb") as stream:
        reply: object = os.getpid()
        while True:
            stream.writelines(framed(reply))
            stream.flush()
            if not (length := stream.read(LENGTH_BYTES)):
                return
            try:
                reply = prepare_and_pack(prompt_processor, *pickle.loads(stream.read(int.from_bytes(length))))
            except RequestError as error:
                reply = error
            except Exception as error:
                traceback.print_exc()
                reply = CaptureError(f"preparing this request failed: {error!r}")


def fork_preparers(control: socket.socket, plan: EnginePlan) -> None:
    """Fork a preparer for each socket that arrives on `control`. When that closes, end them all."""
    import transformers

    setproctitle(TITLE)
    os.environ.update(CUDA_VISIBLE_DEVICES="", TOKENIZERS_PARALLELISM="false")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()  # The replica has logged the same messages.
    transformers.logging.disable_progress_bar()
    prompt_processor = PromptProcessor(plan, for_engine=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # Garbage collection in a child would copy every page that it shares with this process.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            control.close()
            try:
                with suppress(ConnectionError):
                    _prepare_requests(prompt_processor, descriptors[0])
            finally:
                os._exit(0)
        os.close(descriptors[0])
    os.killpg(0, signal.SIGKILL)  # The replica has gone.
