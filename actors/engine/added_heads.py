"""Gives a running engine a new head."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vlmtap.errors import UsageError
from vlmtap.taps.heads import read_head
from vlmtap.taps.parser import is_name
from vlmtap.types.catalog import Catalog


async def with_added_head(
    catalog: Catalog, name: str, path: Path, ask_ranks: Callable[..., Awaitable[list[Any]]]
) -> Catalog:
    """Have every rank load the head, or else none. Return the catalog that offers it."""
    if not is_name(name):
        raise UsageError(
            f"a head's name starts with a letter and holds only letters, digits and underscores, not {name!r}"
        )
    location = str(path.expanduser().absolute())
    shape = await asyncio.to_thread(lambda: read_head(name, location).shape())
    if (known := catalog.op_sizes.heads.get(name)) is None:
        if problem := next(filter(None, await ask_ranks("add_head", name, location, asdict(shape))), None):
            await ask_ranks("drop_head", name)
            raise UsageError(problem)
    elif replace(known, trained_on=shape.trained_on) != shape:
        # Requests in flight would get some rows from each of the two.
        raise UsageError(f"this engine has a head {name!r} with other weights; give the new one another name")
    return replace(catalog, op_sizes=replace(catalog.op_sizes, heads={**catalog.op_sizes.heads, name: shape}))
