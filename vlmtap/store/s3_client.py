"""Calls to S3, with retries and one-line errors."""

import functools
import math
import os
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import boto3
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from vlmtap.errors import StoreError, UnavailableError
from vlmtap.store.location import RefusedError
from vlmtap.store.s3_access import LAPSE_SECONDS, Access, is_refusal
from vlmtap.store.s3_identity import Identity, split_bucket

_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)
_PASSING_CODES = {"RequestTimeout", "SlowDown", "InternalError", "ConditionalRequestConflict", "BadDigest"}
_CREDENTIALS = "check the AWS credentials and what they allow, or name others as in s3://PROFILE@bucket"
_FIXES = {
    "NoSuchBucket": "create the bucket, or correct its name",
    "NoSuchUpload": "another job may have taken over this store",
    "NotImplemented": "a store needs a server with conditional writes and multipart uploads",
    "507": "free some space, then run the same command again",
}
_READS = ("get_object", "head_object")

_access: defaultdict[str, Access] = defaultdict(Access)


class PreconditionFailedError(StoreError):
    """The object was not in the state that the request demanded."""


class UploadGoneError(StoreError):
    """It has been completed or aborted."""


class ConflictError(UnavailableError):
    """Another write to the key was under way. S3 will not complete this upload, so it takes a new one."""


def write_condition(replace: bool) -> dict[str, str]:
    return {} if replace else {"IfNoneMatch": "*"}


@functools.lru_cache(maxsize=8)
def _connect(
    identity: Identity, read_timeout: float, process: int, aws_variables: tuple[tuple[str, str], ...]
) -> Any:
    """The last two arguments only key the cache: a client must not outlive a fork or its settings."""
    config = Config(
        connect_timeout=3,
        read_timeout=read_timeout,
        retries={"total_max_attempts": 1},
        max_pool_connections=64,
        # Many S3 servers do not take the checksum trailers that boto3 sends by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        signature_version=UNSIGNED if identity.anonymous else None,
    )
    session = botocore.session.Session(profile=identity.profile)
    # The variables may describe the job's other bucket, so a profile that is named wins over them.
    own = session.get_scoped_config() if identity.profile else {}
    return boto3.Session(botocore_session=session).client(
        "s3", own.get("region"), endpoint_url=own.get("endpoint_url"), config=config
    )


class S3Client:
    """Retries by the clock rather than by count, as boto3 would, and covers a body that breaks off."""

    def __init__(self, bucket: str, patience: float) -> None:
        """`bucket` may start with `NAME@`."""
        self.bucket = bucket
        self._identity, self._bare_bucket = split_bucket(bucket)
        self._patience = patience

    def hasty(self) -> "S3Client":
        return S3Client(self.bucket, patience=0)

    def call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        where = f"s3://{self.bucket}/{arguments.get('Key', arguments.get('Prefix', ''))}"
        access, is_read = _access[self.bucket], operation in _READS
        deadline = time.monotonic() + self._patience
        lapse_ends, credentials_work = math.inf, False
        pause = 0.1
        while True:
            try:
                answer = self._call_once(operation, arguments)
            except (exceptions.ClientError, exceptions.BotoCoreError, ValueError, RuntimeError) as error:
                if is_refusal(error):
                    fault: StoreError = RefusedError(f"{where}: {_cause(error)}; {_CREDENTIALS}")
                else:
                    fault = _passing_fault(error, operation, where)
            else:
                access.refused_since = None
                if is_read:
                    access.readable = arguments["Key"]
                return answer
            if isinstance(fault, RefusedError):
                if credentials_work:
                    raise fault
                # One more try even then, since the lapse may have ended just now.
                if credentials_work := is_read and self._can_read(access.readable):
                    access.refused_since = None
                    continue
                if (since := access.refused_since) is None:
                    since = access.refused_since = time.monotonic()
                lapse_ends = min(lapse_ends, since + LAPSE_SECONDS)
                _connect.cache_clear()  # a client reads the credentials file only once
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

    def list_keys(self, prefix: str, recursive: bool = True, after: str = "") -> Iterator[tuple[str, int]]:
        """Keys and sizes. Unless `recursive`, a subfolder stands for its keys, and ends in a slash."""
        arguments = {"Prefix": prefix} if recursive else {"Prefix": prefix, "Delimiter": "/"}
        start = {"StartAfter": after} if after else {}
        while True:
            page = self.call("list_objects_v2", **arguments, **start)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # a marker that consoles write for a folder
                    yield item["Key"], item["Size"]
            yield from ((item["Prefix"], 0) for item in page.get("CommonPrefixes", ()))
            if not page.get("IsTruncated"):
                return
            start = {"ContinuationToken": page["NextContinuationToken"]}

    def _can_read(self, key: str | None) -> bool:
        if key is None:
            return False
        try:
            self._call_once("head_object", {"Key": key})
        except (exceptions.ClientError, exceptions.BotoCoreError, RuntimeError):
            return False
        return True

    def _call_once(self, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
        variables = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
        client = _connect(self._identity, min(max(self._patience, 5), 60), os.getpid(), variables)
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


def _passing_fault(error: Exception, operation: str, where: str) -> StoreError:
    """The error to give if retries do not help. Raises at once where they cannot."""
    message = f"{where}: {_cause(error)}"
    if isinstance(error, _NETWORK_ERRORS):
        return StoreError(f"{message}; check the network and AWS_ENDPOINT_URL")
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
    if code in _PASSING_CODES or status in (408, 429, 500, 502, 503, 504):
        return StoreError(message)
    fix = _FIXES.get(code) or _FIXES.get(str(status))
    kind = UploadGoneError if code == "NoSuchUpload" else StoreError
    raise kind(message + (f"; {fix}" if fix else "")) from error
