"""Reads `file://` URLs, from the one folder that the operator allows and from no other."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from vlmtap.errors import BadRequestError, UsageError

_SCHEME = "file://"


def is_file_url(text: str) -> bool:
    return text[: len(_SCHEME)].lower() == _SCHEME


def checked_image_root(folder: str) -> str:
    """Makes the folder absolute, since the ingress has another working directory."""
    if not (path := Path(folder).expanduser().resolve()).is_dir():
        raise UsageError(f"image_root: {path} is not a folder")
    return str(path)


def read_file(url: str, root: str, most_bytes: int) -> bytes:
    """Returns up to `most_bytes` of the file. The error never tells whether a file outside `root` exists."""
    written = url[len(_SCHEME) :]
    for name in (written, unquote(written)):  # Some clients percent-encode a path, and some do not.
        with suppress(OSError, ValueError, RuntimeError):  # The last two: a null byte, and a loop of links.
            path = Path(name).resolve(strict=True)
            if name.startswith("/") and path.is_relative_to(Path(root).resolve()) and path.is_file():
                with path.open("rb") as file:
                    return file.read(most_bytes)
    raise BadRequestError(
        f"{url[:200]!r} is not a readable file inside the service's image_root; send the file's bytes"
    )
