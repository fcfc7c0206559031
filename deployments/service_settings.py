"""The settings of the HTTP service."""

import os
import re
from typing import Any

from pydantic import Field, field_validator, model_validator

from vlmtap.settings import Settings

MEGABYTE = 1_000_000

_HOST = re.compile(r"(\*\.)?([a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(:[0-9]{1,5})?", re.IGNORECASE)


class ServiceSettings(Settings):
    """Where the service listens, who may call it, and how much one request may ask."""

    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="the port to listen on")
    api_key: str | None = Field(
        None, min_length=1, repr=False, description="a bearer token to require (or set VLMTAP_API_KEY)"
    )
    image_hosts: tuple[str, ...] = Field(
        (), description="HOST[:PORT] or *.DOMAIN from which image URLs may be fetched"
    )
    store_root: str | None = Field(
        None, min_length=1, description="a folder or s3://bucket/prefix under which requests may store rows"
    )
    max_body_mb: int = Field(64, ge=1, description="the largest request body, in megabytes")
    max_images: int = Field(16, ge=0, description="the most images in a request")
    max_pixels: int = Field(80_000_000, ge=1, description="the most pixels in a request's images together")
    max_inputs: int = Field(256, ge=1, description="the most inputs in a request to /v1/embeddings")
    max_taps: int = Field(256, ge=1, description="the most taps in a request, with ranges expanded")
    max_tokens: int | None = Field(
        None, ge=1, description="the most prompt and new tokens in a request, if fewer than the model's"
    )
    max_reply_mb: int = Field(256, ge=1, description="the most features in a reply, in megabytes")
    max_requests: int | None = Field(
        None,
        ge=1,
        description="requests in progress before more are refused; twice the engines' batch if unset",
    )

    @field_validator("image_hosts")
    @classmethod
    def _check_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if not _HOST.fullmatch(host):
                raise ValueError(f"write {host!r} as images.example.com, *.example.com or 10.0.0.5:9000")
        return tuple(host.lower() for host in hosts)

    @model_validator(mode="before")
    @classmethod
    def _key_from_environment(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("api_key") is None:
            return {**values, "api_key": os.environ.get("VLMTAP_API_KEY")}
        return values
