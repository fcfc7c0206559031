"""Fetching image URLs, from the hosts that the operator allows and from no other."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from fnmatch import fnmatchcase

import httpx

from vlmtap.deployments.service_settings import MEGABYTE
from vlmtap.errors import BadRequestError, TooLargeError

DOWNLOAD_SECONDS = 30
MOST_REDIRECTS = 5

# Compression would let a small download grow past the limit before it is counted.
_HEADERS = {"User-Agent": "vlmtap", "Accept-Encoding": "identity"}


def is_web_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def is_allowed(url: httpx.URL, hosts: Sequence[str]) -> bool:
    """A host without a port allows only the scheme's own port."""
    if url.scheme not in ("http", "https"):
        return False
    address = url.netloc.decode().lower()
    spellings = [address] if url.port else [address, f"{address}:{80 if url.scheme == 'http' else 443}"]
    # The brackets of an IPv6 address would be read as a set of characters.
    patterns = [host.replace("[", "[[]") for host in hosts]
    return any(fnmatchcase(spelling, pattern) for spelling in spellings for pattern in patterns)


class Downloader:
    def __init__(self, hosts: Sequence[str], max_mb: int) -> None:
        self._hosts, self._max_mb = hosts, max_mb
        self._tls = httpx.create_ssl_context() if hosts else True  # Loading it takes tens of milliseconds.

    async def fetch(self, urls: Sequence[str]) -> dict[str, bytes]:
        """Each URL's file. Together they may be as large as a request's body."""
        if not urls:
            return {}
        if not self._hosts:
            raise BadRequestError(
                "this service fetches no URLs; send the file's bytes, or start it with --image-host"
            )
        files: dict[str, bytes] = {}
        room = self._max_mb * MEGABYTE
        # A client for each call, so that one caller's cookies never go with another's URLs.
        client = httpx.AsyncClient(headers=_HEADERS, verify=self._tls, timeout=None)
        try:
            async with client, asyncio.timeout(DOWNLOAD_SECONDS):
                for url in urls:
                    files[url] = files.get(url) or await self._download(client, url, room)
                    room -= len(files[url])
                    self._check_room(room)
        except TimeoutError:
            raise BadRequestError(f"the image URLs were not fetched within {DOWNLOAD_SECONDS} s") from None
        return files

    async def _download(self, client: httpx.AsyncClient, url: str, room: int) -> bytes:
        try:
            request = client.build_request("GET", url)
            # httpx can follow redirects itself, but reads the body of each without a limit.
            for _ in range(MOST_REDIRECTS + 1):
                if not is_allowed(request.url, self._hosts):
                    raise BadRequestError(
                        f"{url[:200]!r} leads to {request.url.netloc.decode()[:200]!r}, which is not one of "
                        "the service's image_hosts; send the file's bytes"
                    )
                async with aclosing(await client.send(request, stream=True)) as response:
                    if response.next_request is None:
                        return await self._read(response, url, room)
                    request = response.next_request
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = " ".join(str(error)[:200].split()) or type(error).__name__
            raise BadRequestError(f"cannot fetch {url[:200]!r}: {cause}") from None
        raise BadRequestError(f"{url[:200]!r} redirects more than {MOST_REDIRECTS} times")

    async def _read(self, response: httpx.Response, url: str, room: int) -> bytes:
        if response.status_code != 200:
            raise BadRequestError(f"{url[:200]!r} answered {response.status_code}")
        data = bytearray()
        async for chunk in response.aiter_raw():
            data += chunk
            self._check_room(room - len(data))
        return bytes(data)

    def _check_room(self, room: int) -> None:
        if room < 0:
            raise TooLargeError(
                f"the fetched images are larger than {self._max_mb} MB (max_body_mb); use smaller ones"
            )
