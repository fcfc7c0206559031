"""`Picture`: a local image file, or one page of a local PDF or TIFF."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vlmtap.errors import BadRequestError
from vlmtap.io.documents import has_pages, render_page, split_page
from vlmtap.io.images import decode_image

_PREVIEW_SIDE = 640


@dataclass(frozen=True)
class Picture:
    path: Path
    page: int | None = None

    @classmethod
    def at(cls, address: Path) -> "Picture":
        """The picture at a path, which may end in `#page=N`."""
        path, page = split_page(str(address))
        return cls(Path(path), page)

    def __str__(self) -> str:
        return str(self.path) if self.page is None else f"{self.path}#page={self.page}"

    def pixels(self, white_level: int | None) -> np.ndarray:
        """Return upright RGB pixels. A PDF's page is rendered only as large as a contact sheet needs."""
        if (data := self._image_file()) is not None:
            return decode_image(data, white_level)
        return np.asarray(render_page(self.path, self.page, side=_PREVIEW_SIDE, white_level=white_level))

    def model_input(self, white_level: int | None) -> np.ndarray | str:
        """Return what `extract` takes. A page is left for the engine to render, at its model's size."""
        try:
            return str(self) if (data := self._image_file()) is None else decode_image(data, white_level)
        except (OSError, BadRequestError) as error:
            raise BadRequestError(f"cannot read {self}: {error}") from None

    def _image_file(self) -> bytes | None:
        """Return the file's content, or None for a document. A PDF of one page needs no page number."""
        return None if self.page is not None or has_pages(data := self.path.read_bytes()) else data
