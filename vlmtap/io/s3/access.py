"""Telling credentials that have lapsed for a moment from a refusal that will last."""

from dataclasses import dataclass

from botocore import exceptions

LAPSE_SECONDS = 30.0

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
    """What one process has seen of one bucket."""

    readable: str | None = None
    """The key last read. While it can still be read, a refused read is about its own object."""
    refused_since: float | None = None
    """Shared by all calls, so that credentials that stay wrong are waited for once, not for each row."""


def is_refusal(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status in (401, 403) or error.response.get("Error", {}).get("Code") in _REFUSED_CODES
    # botocore has no class for credentials that it renewed and found still expired.
    return isinstance(error, _UNAVAILABLE) or (isinstance(error, RuntimeError) and "expired" in str(error))
