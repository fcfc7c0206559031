"""Connects a loaded model to a recorder."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

from vlmtap.actors.capture.buffers import keep
from vlmtap.actors.capture.recorder import Recorder
from vlmtap.actors.engine.probes import Decoder, Probe, stream
from vlmtap.actors.engine.tickets import TICKET_INPUT, read_tickets
from vlmtap.actors.families import VisionFamily
from vlmtap.actors.families.base import EMBEDDINGS_INPUT, FEATURES_INPUT


def attach(probe: Probe, recorder: Recorder) -> Callable[[], None]:
    """Returns what takes the hook off again."""

    def observe(values: Any) -> None:
        try:
            recorder.record(probe.point, *probe.read(values))
        except Exception as error:  # The step's requests fail with the cause; the engine lives.
            logging.getLogger(__name__).exception("capturing %s failed", probe.point)
            recorder.fail(f"capturing {probe.point} failed: {error!r}", probe.point)

    def before(_: object, args: Iterable[object], kwargs: dict[str, object]) -> None:
        if recorder.wants(probe.point):
            observe(_tensors(args, kwargs))

    def after(_: object, args: object, output: object) -> None:
        if recorder.wants(probe.point):
            observe(output)

    module: Any = probe.module
    forward = module.forward

    def forward_and_observe(*args: object, **kwargs: object) -> object:
        after(module, args, output := forward(*args, **kwargs))
        return output

    if probe.before:
        return module.register_forward_pre_hook(before, with_kwargs=True).remove
    if isinstance(module, TorchCompileWithNoGuardsWrapper):  # It calls forward itself, past any hooks.
        module.forward = forward_and_observe
        return lambda: setattr(module, "forward", forward)
    return module.register_forward_hook(after).remove


def attach_in_graph(probe: Probe, buffer: torch.Tensor) -> None:
    """Hooks that the compiler traces. They must be in place before the model first runs."""
    # A graph that is loaded from the cache finds its inputs by their names in the model.
    name, read = "vlmtap_" + probe.point.replace(".", "_"), probe.read
    probe.module.register_buffer(name, buffer, persistent=False)

    def before(module: object, args: Iterable[object], kwargs: dict[str, object]) -> None:
        keep(getattr(module, name), list(read(_tensors(args, kwargs))))

    def after(module: object, args: object, output: object) -> None:
        keep(getattr(module, name), list(read(output)))

    if probe.before:
        probe.module.register_forward_pre_hook(before, with_kwargs=True)
    else:
        probe.module.register_forward_hook(after)


def _tensors(args: Iterable[object], kwargs: dict[str, object]) -> list[torch.Tensor]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]


def wrap_encoder(model: Any, family: VisionFamily, recorder: Recorder) -> None:
    """Attribute the tower's rows by each image's ticket, and let embeddings stand in for pixels."""
    encode = model.embed_multimodal

    def embed_multimodal(**inputs: Any) -> Any:
        if TICKET_INPUT not in inputs:  # vLLM is measuring memory.
            return encode(**inputs)
        for space, segments in read_tickets(inputs.pop(TICKET_INPUT)).items():
            recorder.expect(space, segments)
        if EMBEDDINGS_INPUT in inputs:
            images = list(inputs[EMBEDDINGS_INPUT])
        elif FEATURES_INPUT in inputs:
            images = [family.project(model, features) for features in inputs[FEATURES_INPUT]]
        else:
            images = encode(**inputs)
        if recorder.wants("image_embeds"):
            for rows in images:
                recorder.record("image_embeds", rows)
        recorder.settle_images()
        return images

    model.embed_multimodal = embed_multimodal


def guard_residual_stream(decoder: Decoder, recorder: Recorder) -> None:
    """For a decoder of unknown design, check in every step that its blocks' outputs sum to the stream.

    The final norm of the last block's sum must be what the model's own final norm returns.
    """
    summed: list[torch.Tensor] = []

    def remember(_: object, args: object, output: object) -> None:
        if recorder.wanted("layer."):
            summed[:] = [torch.stack(list(stream(output))).sum(0)]

    def compare(norm: Any, args: object, output: object) -> None:
        if not summed:
            return
        precision = torch.finfo(summed[0].dtype).eps
        expected, actual = stream(norm.forward(summed.pop()))[0].float(), stream(output)[0].float()
        # A few roundings apart at most; a stream that was summed wrongly is off by its own size.
        excess = (expected - actual).norm(dim=-1) - 8 * precision * actual.norm(dim=-1)
        # Rows vote, so that a request which overflows neither hides the fault nor fails its neighbours.
        wrong = (excess > 0).sum() > (excess <= 0).sum()
        cause = "this decoder's blocks do not return the residual stream; tap embed or final"
        recorder.fail_if(wrong, cause, recorder.wanted("layer."))

    decoder.blocks[-1].register_forward_hook(remember)
    decoder.norm.register_forward_hook(compare)
