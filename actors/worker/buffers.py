"""Capture from a compiled graph, in which no Python runs.

The graph copies each tapped point into a static buffer, and the recorder reads the buffers after the step.
"""

import torch

from vlmtap.actors.worker.recorder import Recorder


# Without `mutates_args`, the compiler would remove this operator as dead code.
@torch.library.custom_op("vlmtap::keep", mutates_args=("buffer",))
def keep(buffer: torch.Tensor, terms: list[torch.Tensor]) -> None:
    """Write the sum of one or two terms into the buffer's first rows."""
    rows = buffer[: len(terms[0])]
    if len(terms) == 1:
        rows.copy_(terms[0])
    else:
        first, second = terms
        torch.add(first, second, out=rows)


class CaptureBuffers:
    """One `[max tokens per step, width]` buffer for each point that is compiled into the graph."""

    def __init__(self, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        self._rows, self._dtype, self._device = rows, dtype, device
        self._buffers: dict[str, torch.Tensor] = {}
        self._written: set[str] = set()

    def add(self, point: str, width: int) -> torch.Tensor:
        buffer = torch.full((self._rows, width), torch.nan, dtype=self._dtype, device=self._device)
        self._buffers[point] = buffer
        return buffer

    def fill_with_nan(self) -> None:
        """Clear the buffers, so that stale rows cannot be mistaken for those of the next step."""
        for buffer in self._buffers.values():
            buffer.fill_(torch.nan)

    # This runs after the model's own inference mode has ended, and autograd would keep every slice.
    @torch.inference_mode()
    def drain(self, recorder: Recorder) -> None:
        """Pass the buffer of each active point to the recorder, as a hook would in an eager engine."""
        for point in filter(recorder.is_active, self._buffers):
            buffer = self._buffers[point]
            # Reading a buffer waits for the device, so each is checked only in the engine's first request.
            if point not in self._written and bool(buffer[0].isnan().all()):
                recorder.fail(f"the compiled graph never writes {point}; set enforce_eager=true", point)
            else:
                self._written.add(point)
                recorder.observe(point, list, [buffer])
