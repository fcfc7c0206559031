"""How much of a model an engine loads and compiles for its taps, and what it must then refuse."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vlmtap.actors.families import Family
from vlmtap.actors.protocol import space_of
from vlmtap.catalog import Catalog
from vlmtap.errors import UsageError
from vlmtap.settings import EngineSettings


@dataclass(frozen=True)
class Extent:
    vision_blocks: int
    """How many tower blocks are built, even if the projector reads an earlier one."""
    tower_stop: int | None
    """How many of them are kept, if nothing past the tower is tapped."""
    decoder_blocks: int
    """How many decoder blocks run."""
    compiled_points: Sequence[str] | None
    """The decoder's points that are built into its compiled graph. None if it runs eagerly."""

    def reaches(self, point: str) -> bool:
        """Whether the engine runs as far as a point before the decoder."""
        if space_of(point) == "vision":
            return _depth(point) <= (self.tower_stop or self.vision_blocks)
        return self.tower_stop is None


def choose_extent(
    family: Family, settings: EngineSettings, points: Sequence[str] | None, generate: bool, gpu: bool
) -> Extent:
    """For these points, or for any point if None."""
    every_block, known = family.text_config.num_hidden_layers, family.table.known
    can_compile = points is not None and known
    compiled = not settings.engine_args.get("enforce_eager", not (gpu and can_compile))
    if compiled and not can_compile:
        raise UsageError(
            "a compiled engine captures only the points that it was started with; declare them with --tap"
            if known
            else f"capture cannot follow a compiled {family.text_config.model_type} decoder; "
            "drop the engine argument enforce_eager"
        )
    if points is None:
        return Extent(family.vision_blocks, None, every_block, None)

    in_tower = [point for point in points if space_of(point) == "vision"]
    in_decoder = sorted({point for point in points if space_of(point) == "tokens"})
    tower_depth = max(map(_depth, in_tower), default=0)
    blocks = max(map(_depth, in_decoder), default=0)
    if generate or "final" in points or not known:
        blocks = every_block
    elif settings.pipeline_parallel > 1:
        blocks = min(max(blocks, settings.pipeline_parallel * family.first_stage_blocks), every_block)
    return Extent(
        family.vision_blocks_for(tower_depth),
        tower_depth if len(in_tower) == len(points) and not blocks else None,
        blocks,
        in_decoder if compiled and blocks else None,
    )


def restrict(catalog: Catalog, extent: Extent) -> None:
    """Take out of the catalog what the engine cannot deliver, leaving the reason."""

    def refuse(lacks: Callable[[str], bool], reason: str) -> None:
        names = list(filter(lacks, catalog.points))
        for name in names:
            del catalog.points[name]
        if names:
            catalog.refusals["|".join(map(re.escape, names))] = f"{reason}; start it with this --tap too"

    tower, blocks = extent.tower_stop or extent.vision_blocks, extent.decoder_blocks
    refuse(
        lambda name: not extent.reaches(name),
        f"this engine loaded only the {tower} tower blocks that its taps need",
    )
    if blocks < catalog.block_counts["layer"]:
        refuse(
            lambda name: space_of(name) == "tokens" and (name == "final" or _depth(name) > blocks),
            f"this engine runs only the {blocks} decoder blocks that its taps need",
        )
    if (compiled := extent.compiled_points) is not None:
        refuse(
            lambda name: space_of(name) == "tokens" and name not in compiled,
            "this engine is compiled, and captures only the decoder points that it was started with",
        )


def _depth(point: str) -> int:
    """How many blocks of its stack a point needs. `embed` is read at the first block's input."""
    _, *rest = point.split(".")
    return int(rest[0]) + 1 if rest else 1
