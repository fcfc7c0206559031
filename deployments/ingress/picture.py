"""Renders a picture as the model gets it. A browser can decode it differently, as with WebP rotation."""

import io

from PIL import Image

from vlmtap.io.images import decode_image

JPEG = "image/jpeg"

_LONGEST_SIDE = 1280


def preview(file: bytes, white_level: int | None) -> bytes:
    picture, small = Image.fromarray(decode_image(file, white_level)), io.BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(small, "JPEG", quality=92, subsampling=0)
    return small.getvalue()
