"""What a member's name says about the sample that it belongs to."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from feedline._system.errors import located
from feedline.datasets._tar.headers import shown

KeyFunction = Callable[[str], str | Sequence[str] | None]
KeyAndExtension = tuple[bytes, bytes]

_HIDDEN_FOLDERS = (b"__MACOSX", b"@eaDir")  # besides those that start with a dot
_WHAT_TO_RETURN = "Return a key, a pair (key, extension), or None to leave the member out."


def text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def raw(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def normal(name: bytes) -> bytes:
    if name[:1] in b"./" or b"/." in name or b"//" in name:
        return posixpath.normpath(name).lstrip(b"/")
    return name


def split_name(name: bytes) -> KeyAndExtension | None:
    """A member's key and extension, or None if it is no part of a sample."""
    folder, slash, base = normal(name).rpartition(b"/")
    stem, _, extension = base.partition(b".")
    if stem and extension and not _is_metadata(folder):
        return folder + slash + stem, extension
    return None


def may_hold_data(name: bytes) -> bool:
    """Whether a `key=` function is asked about this member."""
    folder, _, base = normal(name).rpartition(b"/")
    return base[:1] not in (b"", b".") and not _is_metadata(folder)


def split_with(key: KeyFunction, name: bytes, shard: str) -> KeyAndExtension | None:
    """As `split_name`, but by the user's function."""
    given = text(normal(name))
    try:
        result: Any = key(given)
    except Exception as error:
        raise located(error, f"when key= was called with {shown(name)} of {shard}") from None

    def problem(what: str) -> str:
        return f"key= returned {result!r:.200} for {shown(name)} of {shard}. {what}"

    if result is None:
        return None
    parts = (result, _extension(given, result)) if isinstance(result, str) else result
    is_pair = isinstance(parts, tuple | list) and len(parts) == 2
    if not (is_pair and all(isinstance(part, str) for part in parts)):
        raise TypeError(problem(f"{_WHAT_TO_RETURN} Keys and extensions are strings."))
    extension = parts[1].removeprefix(".")  # as `os.path.splitext` gives it
    if not extension and "." not in posixpath.basename(given):
        return None  # A name with no extension, such as README, is left out without key= too.
    if not (parts[0] and extension) or extension.lower() == "__key__":
        raise ValueError(problem("Neither part may be empty, and no extension may be '__key__'."))
    try:
        return raw(parts[0]), raw(extension)
    except UnicodeEncodeError:
        raise ValueError(problem("That is not valid Unicode.")) from None


def shared_folders(names: Iterable[bytes]) -> list[bytes]:
    """The leading folders that all these names have in common."""
    paths = [folder.split(b"/") for folder in {name.rpartition(b"/")[0] for name in names}]
    return _common_start(min(paths), max(paths)) if paths else []


def is_hidden(name: bytes, root: Sequence[bytes] = ()) -> bool:
    """Whether a normal name has a hidden folder in it, other than the folders of `root`."""
    folders = name.split(b"/")[:-1]
    return any(
        (folder[:1] == b"." and folder != b"..") or folder in _HIDDEN_FOLDERS
        for folder in folders[len(_common_start(folders, root)) :]
    )


def may_be_hidden(joined: bytes) -> bool:
    """A quick test of many keys or folders, joined. If it is False, none of them is hidden."""
    return any(mark in joined for mark in (b".", *_HIDDEN_FOLDERS))


def _extension(name: str, key: str) -> str:
    if name.startswith(f"{key}."):
        return name[len(key) + 1 :]
    return posixpath.splitext(name)[1]


def _is_metadata(folder: bytes) -> bool:
    top = folder.partition(b"/")[0]
    return len(top) >= 4 and top[:2] == b"__" and (top[-2:] == b"__" or top == b"__MACOSX")


def _common_start(first: Sequence[bytes], second: Sequence[bytes]) -> list[bytes]:
    common = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        common.append(one)
    return common
