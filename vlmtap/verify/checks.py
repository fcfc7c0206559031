"""Chooses the taps to verify, and checks an engine's record against transformers."""

from collections.abc import Callable, Sequence

from vlmtap.types.catalog import Catalog
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.settings import DType
from vlmtap.verify.compare import Comparison, compare
from vlmtap.verify.reference import Reference
from vlmtap.verify.replay import Replay, head_input, storage_input


def default_taps(catalog: Catalog) -> tuple[str, ...]:
    """Return a tap for every kind of point that the model has, from the tower to the logits."""
    last = catalog.block_counts["layer"] - 1
    middle = f"layer.{last // 2}"
    taps = (
        "vision.0",
        f"vision.{catalog.block_counts.get('vision', 0) - 1}",
        "projector",
        "image_embeds",
        "embed:all",
        "layer.0:all",
        *(f"{middle}.{part}:all" for part in ("q", "k", "v", "z", "attn", "mid", "mlp_act", "mlp")),
        f"{middle}:all",
        f"{middle}:image:mean",
        f"{middle}:text/sample8+l2",
        f"layer.{last}:all",
        "final:all",
        "final:last",
        "final:last_step",
        f"{middle}.attention:all",
        "final:last+logits",
        "logprob:all",
    )
    return tuple(tap for tap in dict.fromkeys(taps) if tap.partition(":")[0] in catalog.points)


def without_head_readers(taps: Sequence[str], catalog: Catalog) -> tuple[str, ...]:
    """Drop the taps that need the output head, for a model whose head is missing or quantised."""
    return tuple(tap for tap in taps if not any(bound.reads_head for bound in catalog.bind([tap])))


def with_head_inputs(taps: Sequence[str], catalog: Catalog) -> tuple[str, ...]:
    """Add each tap's `head_input` and `storage_input`, unless they are among the taps already."""
    bound = catalog.bind(taps)
    there = {None, *(one.column.tap for one in bound)}
    wanted = (text for one in bound for text in (head_input(one.tap), storage_input(one.column)))
    inputs = dict.fromkeys(text for text in wanted if text not in there)
    return (*taps, *(f"head_input_{number}={text}" for number, text in enumerate(inputs)))


def check_record(
    record: Record, request: Request, catalog: Catalog, load: Callable[[DType], Reference]
) -> list[Comparison]:
    """Replay the request in transformers with the engine's output tokens, and compare the results.

    A 16-bit engine needs two replays, in its own dtype and in float32. Only one model is loaded at a time.
    """
    taps = catalog.bind(request.taps)
    edits = catalog.bind_edits(request.edit_settings.edits, request.edit_settings.tensors)

    def replay(dtype: DType) -> Replay:
        return load(dtype).extract(request, taps, record.output_token_ids, edits, record)

    yardstick = None if catalog.dtype == "float32" else replay(catalog.dtype)
    return compare(record, replay("float32"), catalog.dtype, yardstick)
