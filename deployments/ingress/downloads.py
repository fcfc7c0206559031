"""Fetching image URLs, from the hosts and the folder that the operator allows and from no other."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from vlmtap.deployments.ingress.local_files import is_file_url, read_file
from vlmtap.deployments.service_settings import MEGABYTE, ServiceSettings
from vlmtap.errors import BadRequestError, TooLargeError
from vlmtap.io.download import Download, DownloadPolicy, HostNotAllowedError

DOWNLOAD_SECONDS = 30


def is_web_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


class Downloader:
    def __init__(self, settings: ServiceSettings, max_requests: int) -> None:
        self._policy = DownloadPolicy(
            hosts=settings.image_hosts,
            max_bytes=settings.max_body_mb * MEGABYTE,
            seconds=DOWNLOAD_SECONDS,
            silence_seconds=DOWNLOAD_SECONDS,
            max_redirects=5,
            retries=1,
        )
        # Slow hosts must not use up the threads that parse other requests.
        self._threads = ThreadPoolExecutor(max_requests, "download")
        self._root = settings.image_root

    def handles(self, text: str) -> bool:
        """Whether the text is a URL for `fetch`, and not an image's own data."""
        return is_web_url(text) or (self._root is not None and is_file_url(text))

    async def fetch(self, urls: Sequence[str]) -> dict[str, bytes]:
        """Downloads the URLs. Together, the files may be as large as a request's body."""
        if any(map(is_web_url, urls)) and not self._policy.hosts:
            raise BadRequestError(
                "this service fetches no URLs; send the file's bytes, or start it with --image-host"
            )
        files: dict[str, bytes] = {}
        room = self._policy.max_bytes
        try:
            async with asyncio.timeout(DOWNLOAD_SECONDS):
                for url in urls:
                    files[url] = files.get(url) or await self._download(url, room)
                    room -= len(files[url])
                    if room < 0:
                        raise self._too_large()
        except TimeoutError:
            raise BadRequestError(f"the image URLs were not fetched within {DOWNLOAD_SECONDS} s") from None
        return files

    async def _download(self, url: str, room: int) -> bytes:
        if self._root is not None and is_file_url(url):
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, read_file, url, self._root, room + 1)
        download = Download(url, replace(self._policy, max_bytes=room))
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, download.read)
        except HostNotAllowedError as error:
            raise BadRequestError(
                f"{error}, which is not one of the service's image_hosts; send the file's bytes"
            ) from None
        except TooLargeError:
            raise self._too_large() from None
        finally:
            download.stop()  # If the client hung up, the thread would otherwise go on.

    def _too_large(self) -> TooLargeError:
        most = self._policy.max_bytes // MEGABYTE
        return TooLargeError(f"the fetched images are larger than {most} MB (max_body_mb); use smaller ones")
