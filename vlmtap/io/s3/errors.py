"""The S3 failures that callers tell apart. Importing them does not load boto3."""

from vlmtap.errors import StoreError, UnavailableError


class RefusedError(StoreError):
    """The credentials are missing or wrong, or do not allow this."""


class PreconditionFailedError(StoreError):
    """The object was not in the state that the request demanded."""


class InvalidRangeError(StoreError):
    """The range starts past the object's end, as every range of an empty object does."""


class UploadGoneError(StoreError):
    """The multipart upload has already been completed or aborted."""


class ConflictError(UnavailableError):
    """Another write to the key was in progress. S3 will not complete this upload, so start a new one."""
