"""Decides how much of a model an engine loads and compiles for its taps, and which taps it must refuse."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from vlmtap.actors.families import Family
from vlmtap.actors.protocol import space_of
from vlmtap.errors import UsageError
from vlmtap.taps.edits import Tensors
from vlmtap.taps.parser import is_whole_logits
from vlmtap.types.catalog import LOGPROB, BoundEdit, BoundTap, Catalog, EditCapacity
from vlmtap.types.settings import EngineSettings


@dataclass(frozen=True)
class LoadScope:
    """The parts of a model that an engine loads, runs and compiles."""

    vision_blocks: int
    """How many tower blocks are built, even if the projector reads an earlier one."""
    tower_stop: int | None
    """If nothing past the tower is tapped, how many tower blocks are kept after loading. Otherwise None."""
    decoder_blocks: int
    """How many decoder blocks run."""
    compiled_points: Sequence[str] | None
    """The decoder's points that are built into its compiled graph. None if it runs eagerly."""
    edit_slots: dict[str, int] = field(default_factory=dict)
    """For each point, how many edits one request can make in the compiled graph."""
    patches: int = 0
    """How many of one request's edits may have a different vector for each row. See `EditCapacity`."""
    whole_logits: bool = True
    """Whether a tap may need the logits of the whole vocabulary."""

    def reaches(self, point: str) -> bool:
        """Whether the engine runs far enough to compute this point, which lies before the decoder."""
        if space_of(point) == "vision":
            return _depth(point) <= (self.tower_stop or self.vision_blocks)
        return self.tower_stop is None


def choose_load_scope(
    family: Family,
    settings: EngineSettings,
    taps: Sequence[BoundTap] | None,
    edits: Sequence[BoundEdit],
    tensors: Tensors,
    generate: bool,
    gpu: bool,
) -> LoadScope:
    """Return the smallest scope that serves these taps and edits. If `taps` is None, it serves any tap."""
    every_block, known = family.text_config.num_hidden_layers, family.table.known
    can_compile = taps is not None and known
    eager_edit = next((one.edit for one in edits if one.needs_eager_decoder(tensors)), None)
    compiled = not settings.engine_args.get("enforce_eager", not (gpu and can_compile and not eager_edit))
    if compiled and eager_edit:
        raise UsageError(
            f"a compiled decoder cannot make the edit '{eager_edit}'; drop the engine argument enforce_eager"
        )
    if compiled and not can_compile:
        raise UsageError(
            "a compiled engine captures only the points that it was started with; declare them with --tap"
            if known
            else f"capture cannot follow a compiled {family.text_config.model_type} decoder; "
            "drop the engine argument enforce_eager"
        )
    if taps is None:
        return LoadScope(family.vision_blocks, None, every_block, None)

    tapped = {_source(tap.point.name) for tap in taps}
    points = tapped | {edit.point.name for edit in edits}
    in_tower = [point for point in points if space_of(point) == "vision"]
    in_decoder = sorted(point for point in points if space_of(point) == "tokens")
    tower_depth = max(map(_depth, in_tower), default=0)
    blocks = max(map(_depth, in_decoder), default=0)
    if generate or "final" in points or not known:
        blocks = every_block
    elif settings.pipeline_parallel > 1:
        blocks = min(max(blocks, settings.pipeline_parallel * family.first_stage_blocks), every_block)
    return LoadScope(
        family.vision_blocks_for(tower_depth),
        tower_depth if len(in_tower) == len(points) and not blocks else None,
        blocks,
        [point for point in in_decoder if point in tapped] if compiled and blocks else None,
        whole_logits=any(map(_needs_whole_logits, taps)),
    )


def with_edit_capacity(
    load_scope: LoadScope, catalog: Catalog, edits: Sequence[BoundEdit], tensors: Tensors, spare: bool
) -> LoadScope:
    """Reserve slots in a compiled graph for these edits and, with `spare`, for one at each tapped point."""
    if load_scope.compiled_points is None:
        return load_scope
    room = EditCapacity.needed_by(edits, tensors)
    tapped = [catalog.points[name] for name in load_scope.compiled_points]
    # A spare slot at `mlp_act` would take several times the memory of one in the residual stream.
    slots = {point.name: 1 for point in tapped if spare and point.editable and point.units == 1}
    return replace(load_scope, edit_slots=slots | room.slots, patches=max(room.patches, bool(slots)))


def restrict_catalog(whole: Catalog, load_scope: LoadScope) -> Catalog:
    """Return the catalog without the points that the engine cannot deliver, and with a refusal for each."""
    catalog = replace(whole, points=dict(whole.points), refusals=dict(whole.refusals))

    def refuse(lacks: Callable[[str], bool], reason: str) -> None:
        names = [name for name in catalog.points if lacks(_source(name))]
        for name in names:
            del catalog.points[name]
        if names:
            catalog.refusals["|".join(map(re.escape, names))] = f"{reason}; start it with this --tap too"

    tower, blocks = load_scope.tower_stop or load_scope.vision_blocks, load_scope.decoder_blocks
    refuse(
        lambda name: not load_scope.reaches(name),
        f"this engine loaded only the {tower} tower blocks that its taps need",
    )
    if blocks < catalog.block_counts["layer"]:
        refuse(
            lambda name: space_of(name) == "tokens" and (name == "final" or _depth(name) > blocks),
            f"this engine runs only the {blocks} decoder blocks that its taps need",
        )
    if (compiled := load_scope.compiled_points) is None:
        return catalog
    refuse(
        lambda name: space_of(name) == "tokens" and name not in compiled,
        "this engine is compiled, and captures only the decoder points that it was started with",
    )
    editable = {name: whole.points[name] for name in load_scope.edit_slots}
    return replace(
        catalog, edit_capacity=EditCapacity(load_scope.edit_slots, load_scope.patches), only_editable=editable
    )


def _needs_whole_logits(tap: BoundTap) -> bool:
    return tap.point.name == LOGPROB or any(is_whole_logits(tap.ops, at) for at in range(len(tap.ops)))


def _source(point: str) -> str:
    """The point that must be captured to compute this one."""
    return "final" if point == LOGPROB else point


def _depth(point: str) -> int:
    """How many blocks of the tower or decoder a point needs. `embed` is read at the first block's input."""
    _, *rest = point.split(".")
    return int(rest[0]) + 1 if rest else 1
