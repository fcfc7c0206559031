"""Installs the forward hooks that connect a loaded model to the recorder and the editor."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from vlmtap.actors.families.table import Terms, stream
from vlmtap.actors.families.tower_attention import ReadTowerAttention
from vlmtap.actors.worker.buffers import keep
from vlmtap.actors.worker.editor import ActiveEdits, Editor, EditSlots, change_in_graph
from vlmtap.actors.worker.knockout import Knockout
from vlmtap.actors.worker.recorder import Recorder
from vlmtap.actors.worker.tracker import ColumnShard

NOT_THE_RESIDUAL_STREAM = "this decoder's blocks do not return the residual stream; tap embed or final"


@dataclass(frozen=True)
class HookSite:
    """A point's `Site`, resolved to a module of the model that this rank holds."""

    point: str
    module: nn.Module
    width: int
    """The number of columns that this rank holds."""
    read: Callable[[Any], Terms]
    before: bool = False
    """The point is the module's input, not its output."""
    column_shard: ColumnShard = field(default_factory=ColumnShard)
    editable: bool = False
    attends: bool = False
    """The rows are attention queries. They are read after the module has run and cached this step's keys."""
    skips_hooks: bool = False
    """The model calls the module's `forward` directly, which bypasses hooks."""
    tower_attention: ReadTowerAttention | None = None
    """Set for a tower's attention weights, and used in place of `read`."""


def attach(hook_site: HookSite, recorder: Recorder) -> Callable[[], None]:
    """Install a hook that records the point, and return a function that removes it."""
    if (read := hook_site.tower_attention) is not None:

        def observe_call(module: nn.Module, args: Iterable[object], kwargs: dict[str, object]) -> None:
            if recorder.is_active(hook_site.point):
                recorder.observe_tower_attention(hook_site.point, partial(read, module, *args, **kwargs))

        return hook_site.module.register_forward_pre_hook(observe_call, with_kwargs=True).remove
    return _hook(
        hook_site,
        recorder.is_active,
        lambda values: recorder.observe(hook_site.point, hook_site.read, values),
    )


def attach_editor(hook_site: HookSite, editor: Editor) -> None:
    """Install a hook that edits the point. Call this before `attach`, so that a tap sees the edit."""

    def change(values: Any) -> None:
        with _failing_requests(editor, hook_site.point):
            editor.change(hook_site.point, *hook_site.read(values))

    _hook(hook_site, editor.is_active, change)


def attach_knockout(hook_site: HookSite, knockout: Knockout) -> None:
    """Install a hook that applies `+block` to the output of an attention layer."""

    def block(_: object, args: Iterable[object], kwargs: dict[str, object], output: torch.Tensor) -> None:
        if knockout.is_active(hook_site.point):
            with _failing_requests(knockout, hook_site.point):
                knockout.apply(hook_site.point, hook_site.read(_tensors(args, kwargs))[0], output)

    hook_site.module.register_forward_hook(block, with_kwargs=True)


@contextmanager
def _failing_requests(edits: ActiveEdits[Any], point: str) -> Iterator[None]:
    """Turn an error into a failure of the requests that edit this point, so that the engine goes on."""
    try:
        yield
    except Exception as error:
        if edits.is_collective(point):
            raise  # The other ranks would wait for this one for ever.
        logging.getLogger(__name__).exception("editing %s failed", point)
        edits.fail(f"editing {point} failed: {error!r}", point)


def attach_in_graph(hook_site: HookSite, buffer: torch.Tensor) -> None:
    """Install a traceable hook that copies the point into `buffer`."""
    _hook_in_graph(hook_site, lambda terms, buffer: keep(buffer, list(terms)), rows=buffer)


def attach_slots(hook_site: HookSite, slots: EditSlots) -> None:
    """Install a traceable hook that applies the edits in `slots`."""
    _hook_in_graph(hook_site, change_in_graph, recipes=slots.recipes, choices=slots.choices[hook_site.point])


def _hook(
    hook_site: HookSite, is_active: Callable[[str], bool], observe: Callable[[Any], None]
) -> Callable[[], None]:
    def before(_: object, args: Iterable[object], kwargs: dict[str, object]) -> None:
        if is_active(hook_site.point):
            observe(_tensors(args, kwargs))

    def after(_: object, args: Iterable[object], kwargs: dict[str, object], output: object) -> None:
        if is_active(hook_site.point):
            observe(_tensors(args, kwargs) if hook_site.before else output)

    module: Any = hook_site.module
    forward = module.forward

    def forward_and_observe(*args: object, **kwargs: object) -> object:
        after(module, args, kwargs, output := forward(*args, **kwargs))
        return output

    if hook_site.before and not hook_site.attends:
        return module.register_forward_pre_hook(before, with_kwargs=True).remove
    # A module that vLLM can compile overrides `__call__`, which also bypasses hooks.
    if hook_site.skips_hooks or type(module).__call__ is not nn.Module.__call__:
        module.forward = forward_and_observe
        return lambda: setattr(module, "forward", forward)
    return module.register_forward_hook(after, with_kwargs=True).remove


def _hook_in_graph(hook_site: HookSite, work: Callable[..., None], **tensors: torch.Tensor) -> None:
    """Install a hook that the compiler traces into the graph. This must precede the model's first run."""
    # A graph that is loaded from the cache finds its inputs by their names in the model.
    names, read = [f"vlmtap_{hook_site.point.replace('.', '_')}_{name}" for name in tensors], hook_site.read
    for name, tensor in zip(names, tensors.values(), strict=True):
        hook_site.module.register_buffer(name, tensor, persistent=False)

    def before(module: object, args: Iterable[object], kwargs: dict[str, object]) -> None:
        work(read(_tensors(args, kwargs)), *[getattr(module, name) for name in names])

    def after(module: object, args: object, output: object) -> None:
        work(read(output), *[getattr(module, name) for name in names])

    if hook_site.before:
        hook_site.module.register_forward_pre_hook(before, with_kwargs=True)
    else:
        hook_site.module.register_forward_hook(after)


def _tensors(args: Iterable[object], kwargs: dict[str, object]) -> list[torch.Tensor]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]


def guard_residual_stream(last_block: nn.Module, norm: nn.Module, recorder: Recorder) -> None:
    """Check in every step that an unknown decoder's blocks really return the residual stream.

    Applying the final norm to the sum of the last block's outputs must reproduce the model's own final
    output.
    """
    summed: list[torch.Tensor] = []

    def remember(_: object, args: object, output: object) -> None:
        if recorder.wanted("layer."):
            summed[:] = [torch.stack(list(stream(output))).sum(0)]

    def compare(_: object, args: object, output: object) -> None:
        if not summed:
            return
        precision = torch.finfo(summed[0].dtype).eps
        expected, actual = stream(norm.forward(summed.pop()))[0].float(), stream(output)[0].float()
        # Allow a few rounding errors. A stream that was summed wrongly is off by about its own norm.
        excess = (expected - actual).norm(dim=-1) - 8 * precision * actual.norm(dim=-1)
        # Take a majority of rows, so that one overflowing request neither hides a fault nor causes one.
        wrong = (excess > 0).sum() > (excess <= 0).sum()
        recorder.fail_if(wrong, NOT_THE_RESIDUAL_STREAM, recorder.wanted("layer."))

    last_block.register_forward_hook(remember)
    norm.register_forward_hook(compare, prepend=True)  # Before an edit of its output.
