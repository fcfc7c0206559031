"""Ties the shared memory of vLLM's message queues to the processes that use it."""

from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from vlmtap.patching import set_existing

_wait_until_ready = MessageQueue.wait_until_ready


def unlink_queues_when_ready() -> None:
    """vLLM leaves that to a clean exit or to a resource tracker, which may be killed with the engine."""
    set_existing(MessageQueue, "wait_until_ready", _wait_and_unlink)


def _wait_and_unlink(queue: MessageQueue) -> None:
    _wait_until_ready(queue)
    # Every reader has mapped the memory by now. The kernel frees it when the last process ends.
    if queue.buffer is not None and queue.buffer.is_creator:
        queue.buffer.shared_memory.unlink()
        queue.buffer.is_creator = False  # Or it would unlink the name again.
