"""A store in a local or shared folder."""

import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

import pyarrow as pa

from vlmtap.errors import StoreError
from vlmtap.store.backends.base import UPLOADS, Location, StoredFile, Upload

logger = logging.getLogger(__name__)


@contextmanager
def explain_os_errors(action: str, path: Path, *, missing_passes: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if missing_passes and isinstance(error, FileNotFoundError):
            raise
        raise StoreError(f"cannot {action} {path}: {error.strerror or error}") from error


def _version(status: os.stat_result) -> str:
    """Return a file's version. It omits the inode, which may differ between machines that mount it."""
    return f"{status.st_size} {status.st_mtime_ns}"


class FolderUpload(Upload):
    """Writes a temporary file, and publishes it by a hard link or a rename."""

    def __init__(self, path: Path, temporary: Path) -> None:
        self._path = path
        self._temporary = temporary
        with explain_os_errors("write", path):
            temporary.parent.mkdir(parents=True, exist_ok=True)
            self._file = temporary.open("xb")

    def _append(self, data: memoryview) -> None:
        with explain_os_errors("write", self._path):
            self._file.write(data)

    def publish(self, *, replace: bool, guard: Callable[[], None]) -> bool:
        with explain_os_errors("write", self._path):
            self._file.flush()
            os.fsync(self._file.fileno())
            guard()
            self._path.parent.mkdir(exist_ok=True)
            try:
                # Unlike a rename, a link fails when the name is taken.
                (os.replace if replace else os.link)(self._temporary, self._path)
            except FileExistsError:
                return False
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        return True

    def _drop(self) -> None:
        try:
            with self._file:
                self._temporary.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("while discarding %s: %s", self._temporary, error)


class Folder(Location):
    def __init__(self, root: Path) -> None:
        self._root = root
        self.url = str(root)

    def list(self, prefix: str = "") -> Iterator[StoredFile]:
        folder, slash, start = prefix.rpartition("/")
        with explain_os_errors("list", self._root / folder):
            try:
                children = os.scandir(self._root / folder)
            except FileNotFoundError:
                return
            with children:
                for child in children:
                    if not child.name.startswith(start):
                        continue
                    name = folder + slash + child.name
                    if child.is_dir():
                        yield from self.list(name + "/")
                    else:
                        with suppress(FileNotFoundError):  # deleted since it was listed
                            yield StoredFile(name, child.stat().st_size, _version(child.stat()))

    def exists(self, name: str) -> bool:
        with explain_os_errors("read", self._root / name):
            return (self._root / name).is_file()

    def read(self, name: str) -> bytes:
        with explain_os_errors("read", self._root / name, missing_passes=True):
            return (self._root / name).read_bytes()

    def _open(self, name: str) -> tuple[pa.NativeFile, str]:
        with explain_os_errors("read", self._root / name, missing_passes=True):
            # Arrow reads by position, so forked processes, such as a DataLoader's, can share the file.
            file = pa.OSFile(os.fsencode(self._root / name))
            return file, _version(os.fstat(file.fileno()))

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        path = self._root / name
        upload = FolderUpload(path, path.with_name(f".{uuid.uuid4().hex}"))
        try:
            upload.write(data)
            return upload.publish(replace=replace, guard=lambda: None)
        finally:
            upload.discard()

    def upload(self, name: str) -> Upload:
        temporary = f"{UPLOADS}{quote(name, safe='')}.{uuid.uuid4().hex}"
        return FolderUpload(self._root / name, self._root / temporary)

    def delete(self, name: str) -> None:
        with explain_os_errors("delete", self._root / name):
            (self._root / name).unlink(missing_ok=True)

    def clean(self, prefixes: tuple[str, ...]) -> None:
        for entry in self.list(UPLOADS):
            if unquote(entry.name.removeprefix(UPLOADS)).startswith(prefixes):
                self.delete(entry.name)

    def try_write(self) -> None:
        with explain_os_errors("write to", self._root):
            nearest = next(path for path in (self._root, *self._root.parents) if path.exists())
            with tempfile.TemporaryDirectory(prefix=".vlmtap-", dir=nearest) as scratch:
                Path(scratch, "file").write_bytes(b"probe")
                with explain_os_errors("make the hard links that a store needs in", self._root):
                    os.link(Path(scratch, "file"), Path(scratch, "link"))
