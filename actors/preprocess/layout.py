"""`PromptLayout`: a prompt's token ids, and the positions of its images and its answer."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from vlmtap.actors.families.layout import NO_PATCH, ImageLayout
from vlmtap.actors.protocol import Space, Span


@dataclass(frozen=True)
class PromptLayout:
    token_ids: list[int]
    images: tuple[ImageLayout, ...]
    image_positions: np.ndarray
    """The positions of the tokens that image embeddings fill, for all images in order."""
    answer_positions: np.ndarray
    two_way: list[Span] = field(default_factory=list)
    frame_times: list[float] = field(default_factory=list)
    """The time of each video frame. If it is not empty, `images` holds the frames of one video."""
    rotary: np.ndarray | None = None
    """`[3, tokens]` rotary positions, if they differ from those that the model computes for images."""
    matches: dict[str, np.ndarray] = field(default_factory=dict)
    """The positions that each of the request's `match` selections finds, by its text."""

    def patches(self, space: Space) -> np.ndarray:
        """Return `[rows, 4]`: the image, tile, patch row and patch column of each row in `space`."""
        if space == "tokens":
            return self._token_patches
        numbered = [
            np.insert(image.patches[space], 0, 0 if self.frame_times else n, axis=1)
            for n, image in enumerate(self.images)
        ]
        return np.concatenate([np.empty((0, 4)), *numbered]).astype(np.int32)

    def centres(self, space: Space) -> np.ndarray:
        """Return `[rows, 2]`: the x and y of each row's patch in its picture, or NaN if it has no patch."""
        if space != "tokens":
            return np.concatenate([np.empty((0, 2)), *(image.centres(space) for image in self.images)])
        centres = np.full((len(self.token_ids), 2), np.nan)
        centres[self.image_positions] = self.centres("image_embeds")
        return centres

    def in_engine(self, space: Space, positions: np.ndarray) -> np.ndarray:
        """Map positions in `space` to row indices in the engine's tensor, whose order may differ."""
        if space == "tokens":
            return positions
        rows, start = [np.empty(0, np.int64)], 0
        for image in self.images:
            rows.append(start + image.engine_rows.get(space, np.arange(image.count(space))))
            start += image.count(space)
        return np.concatenate(rows)[positions]

    @cached_property
    def _token_patches(self) -> np.ndarray:
        patches = np.full((len(self.token_ids), 4), NO_PATCH, np.int32)
        patches[self.image_positions] = self.patches("image_embeds")
        return patches
