"""Which of the files under a folder, or matched by a glob, hold data."""

from __future__ import annotations

import re

GLOB = re.compile(r"[*?\[]")
_WILD = re.compile(r"[*?\[{]")
_NAME_WITH_BRACKETS = re.compile(r"[\[{][^/]*(?:/|$)")


def is_hidden(name: str, suffixes: tuple[str, ...]) -> bool:
    """As in Spark, `_SUCCESS`, `.crc` files and `_temporary/` are hidden, but `_column=1/` isn't.

    A name with one of the suffixes may start with an underscore, as a shard named for an id can.
    """
    if name.startswith("_"):
        return "=" not in name and not name.lower().endswith(suffixes)
    return name.startswith(".") or name == "@eaDir"


def has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    return not suffixes or name.lower().endswith(suffixes)


def fixed_folder(pattern: str) -> str:
    """The folders before the first wildcard or brace, with the closing slash."""
    fixed = _WILD.split(pattern, maxsplit=1)[0]
    return fixed[: fixed.rfind("/") + 1]


def folders_with_brackets(pattern: str) -> list[str]:
    """The starts of the pattern, longest first, that end in a name with a bracket or a brace.

    If one of them exists just as it is written, the user means it, and it is no pattern.
    """
    return [pattern[: name.end()] for name in _NAME_WITH_BRACKETS.finditer(pattern)][::-1]


def is_wanted_match(relative: str, pattern: str, suffixes: tuple[str, ...]) -> bool:
    """A glob leaves out hidden names too, unless it spells out their first character."""
    spelt = {part[:1] for part in pattern.split("/")}
    return all(part[0] in spelt for part in relative.split("/") if is_hidden(part, suffixes))


def nothing_at(name: str, pattern: str, suffixes: tuple[str, ...]) -> str:
    """`pattern` is the part of the name that was matched as a glob, if any."""
    message = f"found no {', '.join(suffixes) or 'data'} files at {name}"
    if "[" in pattern:
        message += ". In a pattern, [ab] matches a or b. Write [[] to match the bracket itself"
    return message
