"""Creates the boto3 client for an identity, which decides the server that its requests go to."""

import functools
import os
from typing import Any

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import InvalidConfigError

from vlmtap.io.s3.identity import S3Identity


class ProfileSession(botocore.session.Session):
    """A session whose requests go to the endpoint that its profile names, or else to AWS.

    botocore prefers AWS_ENDPOINT_URL, but that variable may describe the job's other bucket. This also
    covers the clients that botocore creates to assume the profile's role.
    """

    def __init__(self, profile: str) -> None:
        super().__init__(profile=profile)
        self.set_config_variable("ignore_configured_endpoint_urls", True)
        if region := self.get_scoped_config().get("region"):
            self.set_config_variable("region", region)

    def create_client(self, service_name: str, *args: Any, **kwargs: Any) -> Any:
        profile = self.get_scoped_config()
        services = self.full_config.get("services", {}).get(profile.get("services"), {})
        if "services" in profile and not services:
            raise InvalidConfigError(
                error_msg=f"the AWS config has no section [services {profile['services']}]"
            )
        kwargs["endpoint_url"] = services.get(service_name, {}).get(
            "endpoint_url", profile.get("endpoint_url")
        )
        return super().create_client(service_name, *args, **kwargs)


def connect(identity: S3Identity, read_timeout: float) -> Any:
    """A boto3 S3 client, which is reused until the process forks or its AWS variables change."""
    variables = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _cached_client(identity, read_timeout, os.getpid(), variables)


def reload_credentials() -> None:
    """A client reads the credentials file only once, so renewed keys need a new client."""
    _cached_client.cache_clear()


@functools.lru_cache(maxsize=8)
def _cached_client(
    identity: S3Identity, read_timeout: float, process: int, aws_variables: tuple[tuple[str, str], ...]
) -> Any:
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
    session = ProfileSession(identity.profile) if identity.profile else None
    return boto3.Session(botocore_session=session).client("s3", config=config)
