"""A subclass of vLLM's model runner that reports how each step's flat batch is laid out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vllm.platforms import current_platform

from vlmtap.patching import replaced

if current_platform.device_type == "cpu":
    from vlmtap.actors.vllm.cpu.worker import CpuModelRunner as ModelRunner
else:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as ModelRunner  # type: ignore[no-redef]


@dataclass(frozen=True)
class StepLayout:
    request_ids: Sequence[str]
    starts: Sequence[int]
    """Each request's first row in the batch, then the end of the last. Padding follows."""
    computed: Sequence[int]
    """Each request's absolute position at its first row."""


class CaptureRunner(ModelRunner):
    def __init__(self, vllm_config: Any, device: Any, announce: Callable[[StepLayout], None]) -> None:
        """`announce` is called in every real step, once the batch is laid out and before any module runs."""
        super().__init__(vllm_config, device)
        self._announce = announce

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        batch = super().prepare_inputs(*args, **kwargs)
        self._announce(StepLayout(batch.req_ids, batch.query_start_loc_np, batch.num_computed_tokens_np))
        return batch

    @contextmanager
    def without_graphs(self, decoder: Any) -> Iterator[None]:
        """Inside the block, run a compiled decoder eagerly, on batches that are not padded."""
        with (
            replaced(self.cudagraph_manager, "_graphs_captured", False),
            replaced(decoder, "do_not_compile", True),
        ):
            yield
