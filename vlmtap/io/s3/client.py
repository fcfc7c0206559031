"""Calls to S3, with retries and one-line errors."""

import math
import random
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from botocore import exceptions

from vlmtap.errors import StoreError
from vlmtap.io.s3.connection import connect, reload_credentials
from vlmtap.io.s3.errors import (
    ConflictError,
    InvalidRangeError,
    PreconditionFailedError,
    RefusedError,
    UploadGoneError,
)
from vlmtap.io.s3.identity import split_bucket

LAPSE_SECONDS = 30.0
ANSWER_SECONDS = 30.0
"""A server that has accepted the connection gets this long to answer, however short the retry time is."""
_SINGLE_TRY_SECONDS = 5.0
"""It gets only this long from a client with no retry time, whose caller can do without the answer."""

# The answer to a HEAD has no body, so its code is its bare status.
_REFUSED_CODES = {"400", "ExpiredToken", "InvalidToken", "TokenRefreshRequired"}
_UNAVAILABLE = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.TokenRetrievalError,
    exceptions.SSOError,
)


@dataclass
class Access:
    """One process's record of its access to a bucket, to tell expired credentials from a denied object."""

    readable: str | None = None
    """The key that was read last. If it is still readable, a refusal concerns only the other object."""
    refused_since: float | None = None
    """When the refusals began. All calls share it, so bad credentials are waited for once, not per row."""


def is_refusal(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status in (401, 403) or error.response.get("Error", {}).get("Code") in _REFUSED_CODES
    # botocore has no class for credentials that it renewed and found still expired.
    return isinstance(error, _UNAVAILABLE) or (isinstance(error, RuntimeError) and "expired" in str(error))


_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)
_RETRYABLE_CODES = {"RequestTimeout", "SlowDown", "InternalError", "ConditionalRequestConflict", "BadDigest"}
_FIXES = {
    "NoSuchBucket": "create the bucket, or correct its name",
    "NoSuchUpload": "another job may have taken over this store",
    "NotImplemented": "a store needs a server with conditional writes and multipart uploads",
    "507": "free some space, then run the same command again",
}
_READS = ("get_object", "head_object")

_access: defaultdict[str, Access] = defaultdict(Access)


def write_condition(replace: bool) -> dict[str, str]:
    return {} if replace else {"IfNoneMatch": "*"}


class S3Client:
    """An S3 client that retries for a set time, not a set count, including when a body is cut off."""

    def __init__(self, bucket: str, retry_seconds: float) -> None:
        """`bucket` may start with `NAME@`."""
        self.bucket = bucket
        self._identity, self._bare_bucket = split_bucket(bucket)
        self._retry_seconds = retry_seconds
        self._answer_seconds = ANSWER_SECONDS if retry_seconds else _SINGLE_TRY_SECONDS

    def with_short_retries(self) -> "S3Client":
        return S3Client(self.bucket, retry_seconds=0)

    def call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        where = f"s3://{self.bucket}/{arguments.get('Key', arguments.get('Prefix', ''))}"
        access, is_read = _access[self.bucket], operation in _READS
        started = time.monotonic()
        deadline = started + self._retry_seconds
        lapse_ends, credentials_work = math.inf, False
        pause = 0.1
        while True:
            try:
                answer = self._call_once(operation, arguments)
            except (exceptions.ClientError, exceptions.BotoCoreError, ValueError, RuntimeError) as error:
                # A slow TLS handshake also raises this, after only the connect timeout, so keep retrying.
                if isinstance(error, exceptions.ReadTimeoutError):
                    deadline = max(deadline, started + self._answer_seconds)
                if is_refusal(error):
                    fault: StoreError = RefusedError(f"{where}: {_cause(error)}; {self._credentials_fix()}")
                else:
                    fault = _retryable_error(error, operation, where, self._identity.profile)
            else:
                access.refused_since = None
                if is_read:
                    access.readable = arguments["Key"]
                return answer
            if isinstance(fault, RefusedError):
                if credentials_work:
                    raise fault
                # Try once more even then, since the credentials may have been renewed just now.
                if credentials_work := is_read and self._can_read(access.readable):
                    access.refused_since = None
                    continue
                if (since := access.refused_since) is None:
                    since = access.refused_since = time.monotonic()
                lapse_ends = min(lapse_ends, since + LAPSE_SECONDS)
                reload_credentials()
                if time.monotonic() > lapse_ends:
                    raise fault
            if time.monotonic() + pause > deadline:
                raise fault
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, 5)

    def exists(self, key: str) -> bool:
        try:
            self.call("head_object", Key=key)
        except FileNotFoundError:
            return False
        return True

    def _credentials_fix(self) -> str:
        if profile := self._identity.profile:
            return (
                f"check the credentials of the profile {profile} and what they allow; "
                "its requests go to AWS unless it sets endpoint_url"
            )
        return "check the AWS credentials and what they allow, or name others as in s3://PROFILE@bucket"

    def _can_read(self, key: str | None) -> bool:
        if key is None:
            return False
        try:
            self._call_once("head_object", {"Key": key})
        except (exceptions.ClientError, exceptions.BotoCoreError, RuntimeError):
            return False
        return True

    def _call_once(self, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
        client = connect(self._identity, read_timeout=min(max(self._retry_seconds, self._answer_seconds), 60))
        payer = {"RequestPayer": "requester"} if self._identity.requester_pays else {}
        answer = getattr(client, operation)(Bucket=self._bare_bucket, **payer, **arguments)
        if "Body" in answer:
            answer["Body"] = answer["Body"].read()
        return answer


def _cause(error: Exception) -> str:
    if isinstance(error, exceptions.ClientError):
        about = error.response.get("Error", {})
        return " ".join(f"{about.get('Code')}: {about.get('Message')}".split())
    return " ".join(str(error).split())


def _retryable_error(error: Exception, operation: str, where: str, profile: str | None) -> StoreError:
    """Return the error to raise if retries fail. Raise at once if retrying cannot help."""
    message = f"{where}: {_cause(error)}"
    if isinstance(error, _NETWORK_ERRORS):
        endpoint = f"the endpoint_url of the profile {profile}" if profile else "AWS_ENDPOINT_URL"
        return StoreError(f"{message}; check the network and {endpoint}")
    if isinstance(error, exceptions.ProfileNotFound):
        raise StoreError(f"{message}; add it to ~/.aws/config on every node") from None
    if not isinstance(error, exceptions.ClientError):
        raise StoreError(message) from error
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = error.response.get("Error", {}).get("Code", str(status))
    if code in ("NoSuchKey", "404"):
        raise FileNotFoundError(where) from None
    if status == 412:
        raise PreconditionFailedError(f"{where} changed while in use; open it again") from None
    if (status, operation) == (409, "complete_multipart_upload"):
        raise ConflictError(message) from None
    if code in _RETRYABLE_CODES or status in (408, 429, 500, 502, 503, 504):
        return StoreError(message)
    fix = _FIXES.get(code) or _FIXES.get(str(status))
    kind = {"NoSuchUpload": UploadGoneError, "InvalidRange": InvalidRangeError}.get(code, StoreError)
    raise kind(message + (f"; {fix}" if fix else "")) from error
