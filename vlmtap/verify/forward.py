"""Turns the tensors that hooks recorded in transformers into each point's rows, in vlmtap's order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from vlmtap.types.catalog import LOGPROB, Point
from vlmtap.verify.attention import tower_weights
from vlmtap.verify.hooks import DEEPSTACK
from vlmtap.verify.selection import PointRows


def hooks_for(point: Point) -> set[str]:
    """Return the hooks that are needed to get this point's rows and to classify them."""
    if point.name == "image_embeds":
        return {"embed", DEEPSTACK, "projector", "vision.0"}
    if point.name == LOGPROB:
        return {"final"}
    return {point.name} if point.per_token else {point.name, "vision.0"}


@dataclass(frozen=True)
class ForwardPass:
    """One request's run through a transformers model, including any generation."""

    model: Any
    calls: dict[str, list[torch.Tensor]]
    """For each hook, one tensor per call of its module."""
    prompt_ids: list[int]
    output_ids: list[int]
    answer: set[int]
    """The positions of the supplied answers' tokens."""
    has_images: bool
    grids: list[list[int]] | None
    """Qwen-VL: frames, patch rows and patch columns of each image."""
    unpadded: list[int] | None = None
    """Gemma 4: the indices of the tower's rows that are patches and not padding."""
    found: dict[str, dict[str, set[int]]] = field(default_factory=dict)
    """For `tokens`, `vision`, `projector` and `image_embeds`, the rows of each `match` and `box`."""

    def rows(self, point: Point) -> PointRows:
        """Return the point's rows. Those of attention serve only to select from; see `attention`."""
        if point.is_attention and point.per_token:
            return self.token_rows(torch.empty(sum(call.shape[1] for call in self.calls[point.name]), 0))
        if point.per_token:
            return self.token_rows(self._joined(point.name))
        if not self.has_images:
            return PointRows(torch.empty(0, point.width, dtype=self.model.dtype), {"cls": (), "patches": ()})
        if point.name == "image_embeds":
            return self._image_embeds()
        return self._tower_rows("vision.0" if point.is_attention else point.name)

    def attention(self, point: Point, queries: list[int], keys: list[int], each_query: bool) -> torch.Tensor:
        """Return `[queries * keys, heads]`, or the mean over the queries as `[keys, heads]`."""
        if not queries:
            return torch.empty(0, point.width)
        if point.per_token:
            weights = self._attention(point.name)[queries][:, keys].float()
            return weights.flatten(0, 1) if each_query else weights.mean(0)
        places = self.places(point)
        asking, asked = ([places[row] for row in rows] for rows in (queries, keys))
        return tower_weights(self.calls[point.name], asking, asked, each_query)

    def scored_rows(self, logits: Callable[[torch.Tensor], torch.Tensor]) -> PointRows:
        """Return each token's log-probability as `[tokens, 1]`, including that of the last token sampled."""
        tokens, hidden = self.prompt_ids + self.output_ids, self._joined("final")
        absent, scores = {0, *self.image_positions()}, torch.zeros(len(tokens), 1)
        for chunk in torch.tensor(
            [at for at in range(len(tokens)) if at not in absent], dtype=torch.long
        ).split(256):
            scores[chunk] = (
                logits(hidden[chunk - 1]).log_softmax(-1).gather(1, torch.tensor(tokens)[chunk, None])
            )
        return PointRows(scores, {**self.token_rows(scores).groups, "absent": absent})

    def places(self, point: Point) -> list[int]:
        """For each row of `rows(point)`, return its index over all calls of the point's module."""
        if self.unpadded is not None and point.name.startswith("vision."):
            return self.unpadded
        if self.grids is None or point.per_token:
            return list(range(len(self.rows(point).values)))
        order = _packed_order(self.grids, self.model.config.vision_config, merged=point.name == "projector")
        return torch.tensor(order).argsort().tolist()

    def _attention(self, name: str) -> torch.Tensor:
        """Return `[queries, keys, heads]`.

        A sliding-window cache gives only its last keys, so they are padded.
        """
        length, steps, end = sum(call.shape[1] for call in self.calls[name]), [], 0
        for call in self.calls[name]:
            end += call.shape[1]
            steps.append(torch.nn.functional.pad(call, (end - call.shape[2], length - end)))
        return torch.cat(steps, dim=1).permute(1, 2, 0)

    def _joined(self, name: str) -> torch.Tensor:
        return torch.cat([call.flatten(0, -2) for call in self.calls[name]])

    def image_positions(self) -> list[int]:
        if not self.has_images:
            return []
        filled = self.model.config.image_token_id, getattr(self.model.config, "video_token_id", None)
        return [at for at, token in enumerate(self.prompt_ids) if token in filled]

    def token_rows(self, values: torch.Tensor) -> PointRows:
        prompt, image = set(range(len(self.prompt_ids))), set(self.image_positions())
        generated = range(len(prompt), len(values))
        groups = {"prompt": prompt, "image": image, "text": prompt - image, "answer": self.answer}
        return PointRows(values, {**groups, "generated": generated, **self.found.get("tokens", {})})

    def _tower_rows(self, name: str) -> PointRows:
        values = self._joined(name)
        class_rows = range(0)
        if self.grids is not None:
            order = _packed_order(self.grids, self.model.config.vision_config, merged=name == "projector")
            values = values[torch.tensor(order).argsort()]
        elif self.unpadded is not None:
            values = values if name == "projector" else values[self.unpadded]
        else:
            # Tiles are square, so a tile has a row too many exactly when it has a class token.
            tile_rows = self.calls["vision.0"][0].shape[-2]
            if int(tile_rows**0.5) ** 2 + 1 == tile_rows == self.calls[name][0].shape[-2]:
                class_rows = range(0, len(values), tile_rows)
        groups = {"cls": class_rows, "patches": set(range(len(values))) - set(class_rows)}
        return PointRows(values, {**groups, **self.found.get(name.partition(".")[0], {})})

    def _image_embeds(self) -> PointRows:
        values = self._joined("embed")[self.image_positions()]

        def equal_to(row: torch.Tensor) -> set[int]:
            return set((values == row).all(dim=1).nonzero().flatten().tolist())

        # Unpadding reorders rows without changing them, so they can be identified by value.
        projected = self._tower_rows("projector")
        class_rows = {
            at
            for source, row in enumerate(projected.values)
            if source in projected.groups["cls"]
            for at in equal_to(row)
        }
        newline = getattr(self.model.base_model, "image_newline", None)
        patches = set(range(len(values))) - class_rows - (set() if newline is None else equal_to(newline))
        groups = {"cls": class_rows, "patches": patches, **self.found.get("image_embeds", {})}
        return PointRows(torch.cat([values, *self.calls[DEEPSTACK]], dim=1), groups)


def _packed_order(grids: list[list[int]], config: Any, merged: bool) -> list[int]:
    """Return the raster index of each row of a Qwen-VL tower. It orders by window, token and patch."""
    merge = config.spatial_merge_size
    side = 1 if merged else merge
    order: list[int] = []
    for _, patch_rows, patch_columns in grids:
        height, width = patch_rows // merge, patch_columns // merge
        window = max(height, width)
        if hasattr(config, "window_size"):
            window = config.window_size // config.patch_size // merge
        tokens = sorted((y // window, x // window, y, x) for y in range(height) for x in range(width))
        first = len(order)
        order += [
            first + (y * side + down) * width * side + x * side + across
            for _, _, y, x in tokens
            for down in range(side)
            for across in range(side)
        ]
    return order
