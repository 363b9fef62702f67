"""A loader's position as plain JSON."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline._loader import json_state
from feedline._sources.epoch_setter import Calls
from feedline.datasets._traits import PART_PREFIX

VERSION = 3


class Position(NamedTuple):
    seed: int
    epoch: int
    cursor: Any  # the place within the epoch, in whatever form the source's task queue gives it
    calls: Calls = ()  # of the dataset's `set_epoch`, which resuming makes again
    begun: bool = False  # The epoch has begun, so the calls include the one for it.
    version_1_epoch: int | None = None  # It began under version 1, and keeps that version's seeds.


def save(position: Position, fingerprint: dict[str, Any]) -> dict[str, Any]:
    state = {
        "version": VERSION,
        "seed": position.seed,
        "epoch": position.epoch,
        "cursor": json_state.encode(position.cursor, "cursor"),
        "fingerprint": fingerprint,
        "set_epoch_calls": position.calls,
        "begun": position.begun,
        "version_1_epoch": position.version_1_epoch,
    }
    state = json.loads(json.dumps(state))
    return {**state, "checksum": _checksum(state)}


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
    fields = ["version", "seed", "epoch", "cursor", "fingerprint"]
    fields += [] if version == 1 else ["set_epoch_calls", "begun", "version_1_epoch"]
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
        saved = _from_version_1(saved) if version == 1 else saved
        cursor = json_state.decode(saved["cursor"])
        calls = tuple(map(tuple, saved["set_epoch_calls"]))
        position = Position(
            saved["seed"], saved["epoch"], cursor, calls, saved["begun"], saved["version_1_epoch"]
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The checkpoint is damaged: {error}") from None
    return position, saved["fingerprint"]


def differences(version: int, saved: dict[str, Any], fingerprint: dict[str, Any]) -> list[str]:
    """Describe each way in which the loader's fingerprint differs from a checkpoint's."""
    ours = json.loads(json.dumps(fingerprint))
    if version < 3:  # Those versions knew nothing of the datasets inside a wrapper.
        ours = {key: value for key, value in ours.items() if not key.startswith(PART_PREFIX)}
    return [
        f"{key} was {saved.get(key)!r} and is now {ours.get(key)!r}"
        for key in {**saved, **ours}
        if saved.get(key) != ours.get(key)
    ]


def require_same(differences: list[str], saved_seed: int, asked_seed: int | None) -> None:
    """A loader that wasn't given a seed takes the checkpoint's."""
    if asked_seed not in (None, saved_seed):
        differences = [*differences, f"seed was {saved_seed} and is now {asked_seed}"]
    if differences:
        raise ValueError(
            f"The checkpoint is for other data or another order: {'; '.join(differences)}"
        )


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 undid each call of `set_epoch` before the next, so only the latest one counts."""
    latest = state["fingerprint"].pop("dataset_epoch", None)
    calls = [] if latest is None else [(state["seed"], latest, 1)]
    is_drop_ins = state["fingerprint"].get("loader") == "facade"
    cursor = state["cursor"]["place"] if is_drop_ins else state["cursor"]
    begun = latest == state["epoch"] or (latest is None and _is_within_epoch(cursor))
    epoch = state["epoch"] if begun else None
    return {**state, "set_epoch_calls": calls, "begun": begun, "version_1_epoch": epoch}


def _is_within_epoch(cursor: Any) -> bool:
    """Between epochs there is no cursor, or one at the first step of the user's sampler."""
    order = cursor.get("order") if isinstance(cursor, dict) else None
    return cursor is not None and not (isinstance(order, dict) and not order["step"])


def _checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())
