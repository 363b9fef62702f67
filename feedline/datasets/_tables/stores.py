"""Tables in object storage, whose libraries bring clients and option names of their own."""

from __future__ import annotations

import json
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from feedline._system.errors import summary
from feedline.datasets._storage import File, find, redact

StorageOptions = Mapping[str, Any] | None

_SECRET = re.compile(r"key|secret|token|password|credential|sas|auth", re.IGNORECASE)
# s3fs's and botocore's other spellings.
_SYNONYMS = {
    "aws_access_key_id": "key",
    "aws_secret_access_key": "secret",
    "aws_session_token": "token",
}
_OBJECT_STORE = {
    "s3": {
        "key": "aws_access_key_id",
        "secret": "aws_secret_access_key",
        "token": "aws_session_token",
        "endpoint_url": "aws_endpoint",
        "region_name": "aws_region",
        "anon": "aws_skip_signature",
    },
    "gs": {
        "token": "google_service_account",
        "account": "google_service_account_key",
        "endpoint_url": "google_base_url",
        "anon": "google_skip_signature",
        "project": "",
    },
}


def files_at(path: str, options: StorageOptions) -> list[File]:
    """Return [] if nothing is there. Some stores answer "forbidden" for a missing path."""
    try:
        return find(path, (), options)
    except (FileNotFoundError, PermissionError):
        return []


def translated(
    url: str, options: StorageOptions, names: Mapping[str, Mapping[str, str]]
) -> dict[str, str]:
    """fsspec's options under a library's `names`, by protocol. One named "" has no effect."""
    protocol, is_url, _ = url.partition("://")
    if not is_url:
        return {}
    given = dict(options or {})
    given |= given.pop("client_kwargs", None) or {}
    given = {_SYNONYMS.get(key, key): value for key, value in given.items() if value}
    protocol = {"s3a": "s3", "gcs": "gs"}.get(protocol, protocol)
    if protocol == "gs" and (token := given.pop("token", None)):  # gcsfs's has many meanings.
        if isinstance(token, Mapping):
            given["account"] = json.dumps(token)
        elif token not in ("google_default", "cloud"):  # which the libraries try anyway
            given |= {"anon": True} if token == "anon" else {"token": token}
    known = names.get(protocol, {})
    unknown = [key for key in given if key not in known or not isinstance(given[key], str | bool)]
    if unknown:
        raise ValueError(
            f"This table's library has no counterpart to storage_options {unknown}. Open the "
            "table with that library, and pass it in place of the URL"
        )
    return {known[k]: "true" if v is True else v for k, v in given.items() if known[k]}


def for_object_store(url: str, options: StorageOptions) -> dict[str, str]:
    """For the Rust crate that Delta and Lance both use."""
    settings = translated(url, options, _OBJECT_STORE)
    if any(value.startswith("http://") for value in settings.values()):
        settings["allow_http"] = "true"
    return settings


@contextmanager
def redacting_errors(options: StorageOptions) -> Iterator[None]:
    """Replace any error that quotes credentials, as a store's may, unless `options` is None."""
    try:
        yield
    except Exception as error:
        if options is None:
            raise
        secrets = [value for key, value in options.items() if _SECRET.search(key)]
        whole = "".join(traceback.format_exception(error, limit=0))
        if redact(whole, secrets) == whole:
            raise
        raise OSError(redact(summary(error), secrets)) from None
