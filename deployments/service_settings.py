"""The settings of the HTTP service."""

import os
import re
from typing import Any, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from vlmtap.io.addresses import is_loopback
from vlmtap.types.settings import Settings

MEGABYTE = 1_000_000

_NAME = re.compile(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*", re.IGNORECASE)
_HOST = re.compile(rf"({_NAME.pattern}|\[[0-9a-f:]+\])(:[0-9]{{1,5}})?", re.IGNORECASE)


class ServiceSettings(Settings):
    """Where the service listens, who may call it, and how much one request may ask."""

    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="the port to listen on")
    api_key: str | None = Field(
        None, min_length=1, repr=False, description="a bearer token to require (or set VLMTAP_API_KEY)"
    )
    no_api_key: bool = Field(False, description="listen beyond loopback without a key")
    server_names: tuple[str, ...] = Field(
        (), description="a NAME or *.DOMAIN under which callers reach a service that has no key"
    )
    image_hosts: tuple[str, ...] = Field(
        (), description="HOST[:PORT] or *.DOMAIN from which image URLs may be fetched"
    )
    image_root: str | None = Field(
        None, min_length=1, description="a folder whose images any caller may name with file:// URLs"
    )
    store_root: str | None = Field(
        None, min_length=1, description="a folder or s3://bucket/prefix under which requests may store rows"
    )
    hidden_states_dir: str | None = Field(
        None,
        min_length=1,
        description="a folder in which speculators' draft-model trainer gets hidden states",
    )
    hidden_states_layers: tuple[int, ...] = Field(
        (), description="one of speculators' target layer ids; 2, n//2 and n-3 of n blocks if unset"
    )
    hidden_states_mb: int = Field(
        10_000, ge=1, description="the most that waits in that folder, in megabytes"
    )
    max_body_mb: int = Field(64, ge=1, description="the largest request body, in megabytes")
    max_images: int = Field(16, ge=0, description="the most images in a request")
    max_pixels: int = Field(80_000_000, ge=1, description="the most pixels in a request's images together")
    max_inputs: int = Field(256, ge=1, description="the most inputs, documents or answers in a request")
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

    @field_validator("server_names")
    @classmethod
    def _check_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not _NAME.fullmatch(name):
                raise ValueError(f"write {name!r} as vlmtap.example.com or *.example.com, with no port")
        return tuple(name.lower() for name in names)

    @model_validator(mode="before")
    @classmethod
    def _key_from_environment(cls, values: dict[str, Any]) -> dict[str, Any]:
        declined = TypeAdapter(bool).validate_python(values.get("no_api_key", False))
        if values.get("api_key") is None and not declined:
            return {**values, "api_key": os.environ.get("VLMTAP_API_KEY")}
        if values.get("api_key") is not None and declined:
            raise ValueError("give --api-key or --no-api-key, not both")
        return values

    @model_validator(mode="after")
    def _check_hidden_states(self) -> Self:
        if self.hidden_states_layers and self.hidden_states_dir is None:
            raise ValueError("--hidden-states-layer needs --hidden-states-dir")
        return self

    def is_safe_on(self, host: str) -> bool:
        """Whether the service may listen on this address."""
        return self.api_key is not None or self.no_api_key or is_loopback(host)
