"""Which of a store's failures are worth another try, and how to report them safely."""

from __future__ import annotations

import http.client
import ssl
from collections.abc import Iterator
from typing import Any

from feedline.datasets._storage import descriptors
from feedline.datasets._storage.urls import redact

_BUSY = (408, 429)
_PERMANENT = (
    *(FileNotFoundError, PermissionError, IsADirectoryError, ssl.SSLCertVerificationError),
    *(ValueError, TypeError, AttributeError, ImportError, NotImplementedError),
)
_PERMANENT_BY_NAME = {"NoCredentialsError", "PartialCredentialsError", "ParamValidationError"}
_BY_STATUS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}


class PermanentError(OSError):
    """Trying again won't help. The message is feedline's own, so it is safe to show."""


class BadStatus(OSError):
    def __init__(self, status: int) -> None:
        self.status = status


def is_transient(error: BaseException) -> bool:
    status, code = _reply(error)
    if status:
        return status >= 500 or status in _BUSY or code == "RequestTimeout"
    return not any(
        isinstance(cause, (PermanentError, *_PERMANENT))
        or type(cause).__name__ in _PERMANENT_BY_NAME
        for cause in _causes(error)
    )


def reported(error: BaseException, doing: str, attempts: int, private: Any) -> Exception:
    """Make the error that the user sees. The client's own may quote a request's signature."""
    if isinstance(error, PermanentError):
        return OSError(str(error))
    status, code = _reply(error)
    if not status and (number := _shortage_behind(error)):
        return descriptors.shortage(doing, number)
    if status:
        kind: type[Exception] = _BY_STATUS.get(status, OSError)
        why = f"HTTP {status} {code or http.client.responses.get(status, '')}"
    else:
        kinds = (FileNotFoundError, PermissionError, ImportError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
        why = f"{type(error).__name__}: {error}".removesuffix(": ")
    tries = f" in {attempts} attempts" if attempts > 1 else ""
    return kind(f"can't {doing}{tries}: {redact(why, private):.500}")


def _shortage_behind(error: BaseException | None) -> int | None:
    """The error number, if the client failed for want of a descriptor."""
    while error is not None:
        if isinstance(error, OSError) and descriptors.is_shortage(error):
            return error.errno
        error = error.__cause__ or error.__context__
    try:
        descriptors.check_one_is_free()  # A failure to look up a host's name doesn't say why.
    except OSError as failure:
        return failure.errno if descriptors.is_shortage(failure) else None
    return None


def _reply(error: BaseException) -> tuple[int, str]:
    """The HTTP status behind an error, if any, and S3's word for it."""
    if any(type(cause).__module__ == "aiohttp.http_exceptions" for cause in _causes(error)):
        return 0, ""  # aiohttp calls a reply that broke off a 400
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore's
            code = str(response.get("Error", {}).get("Code", ""))
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, code if code.isalpha() else ""
        status = getattr(cause, "status", None) or getattr(cause, "code", None)
        if isinstance(status, int) and status >= 300:
            return status, ""
        if type(cause) is OSError and str(cause).startswith("Forbidden"):  # gcsfs's
            return 403, ""
    return 0, ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
