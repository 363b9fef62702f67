"""Takes URLs apart, and keeps their credentials out of everything that is shown or saved."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

# A password may hold any character, and AWS's often hold a slash. A port is no password.
_LOGIN = r"[^/?#\s]*(?=@)|[^/?#:@\[\s]*:(?!\d+(?:[/?#]|$)).*?(?=@)"
_URL = re.compile(rf"([A-Za-z][\w+-]*)://(?:({_LOGIN})@)?(.*)", re.DOTALL)
_LOGINS = re.compile(rf"(?<=://)(?:{_LOGIN})@")
_QUERIES = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_STORE_QUERY = re.compile(r"\?(?=\w+=)")  # Elsewhere in a key, `?` is a wildcard.
_FLATTENED = re.compile(r"(s3a?|gc?s|https?):/(?!/)", re.IGNORECASE)
_PUBLIC_OPTIONS = {"endpoint_url", "region_name", "project", "profile"}
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SHORTEST_SECRET = 4  # Blotting out anything shorter would garble messages.


class Url(NamedTuple):
    protocol: str
    login: str  # `user:password`, or empty
    path: str  # from the host or bucket on
    query: str

    def __repr__(self) -> str:
        return f"{self.protocol}://{self.path}"


def parse(text: str, argument: str) -> Url | None:
    """None for a path on disk."""
    if match := _URL.fullmatch(text.strip()):
        protocol, rest = match[1].lower(), match[3]
        is_web = protocol in ("http", "https")
        mark = re.compile(r"\?") if is_web else _STORE_QUERY
        path, *query = mark.split(rest.partition("#")[0] if is_web else rest, maxsplit=1)
        return Url(protocol, match[2] or "", path, "".join(query))
    if os.path.exists(text):
        return None
    if _FLATTENED.match(text):
        raise ValueError(
            f"{argument} holds a URL with one slash after its colon, which is what pathlib.Path "
            "makes of a URL. Pass the URL as a str."
        )
    if "://" in text or text.startswith("pipe:"):
        raise ValueError(
            f"{argument} holds a command or a chained URL, which feedline doesn't read. Give the "
            "plain URL, such as s3://bucket/train-000.tar."
        )
    return None


def redact(text: str, *private: Any) -> str:
    """Remove the logins and queries of URLs from the text, and every string inside `private`."""
    text = _QUERIES.sub("", _LOGINS.sub("", text))
    known = [*_strings(private), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    words = {word for secret in known for word in [secret, *re.split(r"[\s:&]", secret)]}
    for word in sorted(words | set(map(unquote, words)), key=len, reverse=True):
        if len(word) >= _SHORTEST_SECRET:
            text = text.replace(word, "***")
    return text


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str | bytes):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _strings(str(item).rpartition("@")[0] if key in _PUBLIC_OPTIONS else item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
