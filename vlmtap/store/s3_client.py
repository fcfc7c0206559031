"""Calls to S3, with retries and one-line errors."""

import functools
import os
import random
import time
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from vlmtap.errors import StoreError

_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)
_PASSING_CODES = {"RequestTimeout", "SlowDown", "InternalError", "ConditionalRequestConflict", "BadDigest"}
_CREDENTIALS = "check the AWS credentials and what they allow"
_FIXES = {
    "NoSuchBucket": "create the bucket, or correct its name",
    "NoSuchUpload": "another job may have taken over this store",
    "507": "free some space, then run the same command again",
    "401": _CREDENTIALS,
    "403": _CREDENTIALS,
    "ExpiredToken": _CREDENTIALS,
    "InvalidToken": _CREDENTIALS,
}


class PreconditionFailedError(StoreError):
    """The object was not in the state that the request demanded."""


@functools.lru_cache(maxsize=8)
def _connect(read_timeout: float, process: int, aws_variables: tuple[tuple[str, str], ...]) -> Any:
    """The last two arguments only key the cache: a client must not outlive a fork or its settings."""
    config = Config(
        connect_timeout=3,
        read_timeout=read_timeout,
        retries={"total_max_attempts": 1},
        max_pool_connections=32,
        # Many S3 servers do not take the checksum trailers that boto3 sends by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", config=config)


class S3Client:
    """Retries by the clock rather than by count, as boto3 would, and covers a body that breaks off."""

    def __init__(self, bucket: str, patience: float) -> None:
        self.bucket = bucket
        self._patience = patience

    def call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        where = f"s3://{self.bucket}/{arguments.get('Key', arguments.get('Prefix', ''))}"
        deadline = time.monotonic() + self._patience
        pause = 0.1
        while True:
            try:
                return self._call_once(operation, arguments)
            except exceptions.ClientError as error:
                status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                code = error.response.get("Error", {}).get("Code", str(status))
                cause = " ".join(f"{code}: {error.response.get('Error', {}).get('Message')}".split())
                if code in ("NoSuchKey", "404"):
                    raise FileNotFoundError(where) from None
                if status == 412:
                    raise PreconditionFailedError(f"{where} changed while in use; open it again") from None
                if code not in _PASSING_CODES and status not in (408, 429, 500, 502, 503, 504):
                    fix = _FIXES.get(code) or _FIXES.get(str(status))
                    raise StoreError(f"{where}: {cause}" + (f"; {fix}" if fix else "")) from error
            except _NETWORK_ERRORS as error:
                cause = f"{error}; check the network and AWS_ENDPOINT_URL"
            except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
                raise StoreError(f"{where}: {error}; {_CREDENTIALS}") from error
            except (exceptions.BotoCoreError, ValueError) as error:
                raise StoreError(f"{where}: {' '.join(str(error).split())}") from error
            if time.monotonic() + pause > deadline:
                raise StoreError(f"{where}: {cause}")
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, 5)

    def _call_once(self, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
        variables = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
        client = _connect(min(max(self._patience, 5), 60), os.getpid(), variables)
        answer = getattr(client, operation)(Bucket=self.bucket, **arguments)
        if "Body" in answer:
            answer["Body"] = answer["Body"].read()
        return answer
