"""One view of a step's flat batch, over both of vLLM's model runners."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StepLayout:
    request_ids: Sequence[str]
    starts: Sequence[int]
    """Each request's first row in the batch, then the end of the last. Padding follows."""
    computed: Sequence[int]
    """Each request's absolute position at its first row."""


def watch_steps(runner: Any, v2: bool, announce: Callable[[StepLayout], None]) -> None:
    """Call `announce` in every real step, once the batch is laid out and before any module runs."""
    name = "prepare_inputs" if v2 else "_prepare_inputs"
    prepare = getattr(runner, name)

    def prepare_and_announce(*args: Any, **kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        announce(_v2_layout(prepared) if v2 else _v1_layout(runner))
        return prepared

    setattr(runner, name, prepare_and_announce)


@contextmanager
def without_graphs(runner: Any, v2: bool, decoder: Any) -> Iterator[None]:
    """Run a compiled decoder's own Python, on batches that are not padded."""
    graphs, ready = (
        (runner.cudagraph_manager, "_graphs_captured")
        if v2
        else (runner.cudagraph_dispatcher, "keys_initialized")
    )
    before = getattr(graphs, ready), decoder.do_not_compile
    setattr(graphs, ready, False)
    decoder.do_not_compile = True
    try:
        yield
    finally:
        setattr(graphs, ready, before[0])
        decoder.do_not_compile = before[1]


def _v1_layout(runner: Any) -> StepLayout:
    batch = runner.input_batch
    return StepLayout(batch.req_ids, runner.query_start_loc.np, batch.num_computed_tokens_cpu)


def _v2_layout(batch: Any) -> StepLayout:
    return StepLayout(batch.req_ids, batch.query_start_loc_np, batch.num_computed_tokens_np)
