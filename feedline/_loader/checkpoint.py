"""A loader's position as plain JSON."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline import _plain

VERSION = 1


class Position(NamedTuple):
    seed: int
    epoch: int
    cursor: Any  # within the epoch; its form is the feed's


def save(position: Position, fingerprint: dict[str, Any]) -> dict[str, Any]:
    state = {
        "version": VERSION,
        "seed": position.seed,
        "epoch": position.epoch,
        "cursor": _plain.encode(position.cursor, "cursor"),
        "fingerprint": fingerprint,
    }
    state = json.loads(json.dumps(state))
    return {**state, "checksum": _checksum(state)}


def load(state: Any, fingerprint: dict[str, Any], seed: int | None) -> Position:
    position, saved = read(state)
    compare(position, saved, fingerprint, seed)
    return position


def read(state: Any) -> tuple[Position, dict[str, Any]]:
    """The position, and the fingerprint of the loader that saved it."""
    if not isinstance(state, Mapping):
        raise TypeError(f"The checkpoint must be a dict from state_dict(), got {state!r:.80}")
    version = state.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"The checkpoint has version {version}, and this feedline reads up to version "
            f"{VERSION}. Upgrade feedline."
        )
    fields = ("version", "seed", "epoch", "cursor", "fingerprint")
    if missing := [field for field in (*fields, "checksum") if field not in state]:
        if "fingerprint" in missing and "cursor" in missing:
            raise ValueError(
                f"The checkpoint is damaged, or is not a loader's: it has {list(state)!r:.80}. "
                "Pass just what loader.state_dict() returned."
            )
        raise ValueError(f"The checkpoint is damaged: it has no {', '.join(missing)}")
    try:
        saved = json.loads(json.dumps({field: state[field] for field in fields}))
        if _checksum(saved) != state["checksum"]:
            raise ValueError("its checksum does not match its contents")
        position = Position(saved["seed"], saved["epoch"], _plain.decode(saved["cursor"]))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The checkpoint is damaged: {error}") from None
    return position, saved["fingerprint"]


def compare(
    position: Position, saved: dict[str, Any], fingerprint: dict[str, Any], seed: int | None
) -> None:
    """`seed` is the one that the user asked for, if any."""
    theirs = {**saved, "seed": position.seed}
    ours = {**json.loads(json.dumps(fingerprint)), "seed": position.seed if seed is None else seed}
    differences = [
        f"{key} was {theirs.get(key)!r} and is now {ours.get(key)!r}"
        for key in {**theirs, **ours}
        if theirs.get(key) != ours.get(key)
    ]
    if differences:
        raise ValueError(
            f"The checkpoint is for other data or another order: {'; '.join(differences)}"
        )


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())
