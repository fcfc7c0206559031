"""The lease, a lock that lets only one job at a time write to a store.

Leases are numbered files, and the highest number is the valid one. A job takes over by creating the next
number. Only one contender can do that, and no late write of an earlier holder can undo it.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from dataclasses import asdict, dataclass

from vlmtap.errors import StoreError, UsageError
from vlmtap.store.backends.base import Location
from vlmtap.store.backends.urls import LONG_RETRY_SECONDS, SHORT_RETRY_SECONDS, open_location

LEASES = "_lease/"
RENEW_SECONDS = 2.0
LAPSE_SECONDS = 20.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Claim:
    """The content of a lease file."""

    token: str
    """The lease's number, a dash and a random part."""
    holder: str
    renewed: float
    released: bool


def _file_of(token: str) -> str:
    return f"{LEASES}{token.partition('-')[0]}.json"


def _latest_claim(location: Location) -> _Claim | None:
    while names := [entry.name for entry in location.list(f"{LEASES}0")]:
        try:
            return _Claim(**json.loads(location.read(max(names))))
        except FileNotFoundError:
            continue  # a newer holder has just removed it
        except (ValueError, TypeError) as error:
            raise StoreError(f"{location.url}/{max(names)} is damaged; delete it if no job runs") from error
    return None


def is_held(location: Location, token: str) -> bool:
    claim = _latest_claim(location)
    return claim is not None and claim.token == token and not claim.released


def is_being_written(location: Location) -> bool:
    """Whether a job holds the lease and has renewed it lately."""
    claim = _latest_claim(location)
    return claim is not None and not claim.released and time.time() - claim.renewed < LAPSE_SECONDS


def lease_lost(url: str) -> StoreError:
    return StoreError(f"this job no longer holds the lease on {url}: it has ended, or another took over")


class Lease:
    """A held lease. The constructor acquires it, and a thread renews it until `release`."""

    token: str

    def __init__(self, location: Location) -> None:
        self._location = location
        # The thread's loop already retries. Short retries here keep `release` from waiting long.
        self._with_short_retries = open_location(location.url, SHORT_RETRY_SECONDS)
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._fault: StoreError | None = None
        self._take_after(self._wait_for_turn())
        self._thread = threading.Thread(target=self._keep_renewing, name="vlmtap-lease", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._fault is not None:
            raise self._fault

    def rotate(self) -> None:
        """Keep the lease under a new token, which shuts out every writer that has the old one."""
        with self._lock:
            if not is_held(self._location, self.token):
                raise lease_lost(self._location.url)
            self._take_after(self.token)

    def release(self) -> None:
        self._stop.set()
        self._thread.join()
        try:
            if is_held(self._with_short_retries, self.token):
                self._write(self._with_short_retries, self.token, replace=True, released=True)
        except StoreError as error:
            logger.warning("the lease was not released, and will lapse: %s", error)

    def _wait_for_turn(self) -> str | None:
        """Wait until the last holder releases the lease or stops renewing it, and return its token."""
        first = claim = _latest_claim(self._location)
        if first is None or first.released:
            return first.token if first else None
        # The holder's clock may be off, so even a lease that looks old is watched for some renewals.
        wait = min(max(first.renewed + LAPSE_SECONDS - time.time(), 3 * RENEW_SECONDS), LAPSE_SECONDS)
        logger.warning("waiting up to %.0f s to see whether %s is still writing", wait, first.holder)
        deadline = time.monotonic() + wait
        while claim == first and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            claim = _latest_claim(self._location)
        if claim is not None and claim != first and not claim.released:
            raise self._refusal(claim.holder)
        return claim.token if claim else None

    def _take_after(self, previous: str | None) -> None:
        number = int(previous.partition("-")[0]) + 1 if previous else 1
        token = f"{number:010d}-{uuid.uuid4().hex}"
        # Read the lease back to see who won: a retried put can fail on its own first attempt.
        self._write(self._location, token, replace=False)
        winner = _latest_claim(self._location)
        if winner is None or winner.token != token:
            raise self._refusal(winner.holder if winner else "unknown")
        self.token = token
        for entry in self._location.list(LEASES):
            if entry.name < _file_of(token):
                self._location.delete(entry.name)

    def _refusal(self, holder: str) -> UsageError:
        return UsageError(f"another job ({holder}) is writing to {self._location.url}; stop it or let it end")

    @staticmethod
    def _write(location: Location, token: str, *, replace: bool, released: bool = False) -> None:
        claim = _Claim(token, f"process {os.getpid()} on {socket.gethostname()}", time.time(), released)
        location.put(_file_of(token), json.dumps(asdict(claim)).encode(), replace=replace)

    def _keep_renewing(self) -> None:
        # Waiting long for a lost answer would let the lease lapse, so only a second try has that patience.
        location = single_try = open_location(self._location.url, retry_seconds=0)
        renewed = time.monotonic()
        while not self._stop.wait(RENEW_SECONDS):
            try:
                with self._lock:
                    if not is_held(location, self.token):
                        self._fault = lease_lost(self._location.url)
                        return
                    self._write(location, self.token, replace=True)
                renewed, location, self._fault = time.monotonic(), single_try, None
            except StoreError as error:
                location = self._with_short_retries
                logger.info("the lease was not renewed: %s", error)
                if time.monotonic() - renewed > LONG_RETRY_SECONDS:
                    self._fault = error
