"""A loader's position as plain JSON."""

from __future__ import annotations

import json
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline._loader import json_state
from feedline._sources.epoch_setter import Calls
from feedline.datasets._traits import PART_PREFIX

VERSION = 4


class Position(NamedTuple):
    seed: int
    epoch: int
    cursor: Any  # the place within the epoch, in whatever form the source's task queue gives it
    calls: Calls = ()  # of the dataset's `set_epoch`, which resuming makes again
    begun: bool = False  # The epoch has begun, so the calls include the one for it.
    version_1_epoch: int | None = None  # It began under version 1, and keeps that version's seeds.
    dataset_states: list[Any] | None = None  # what an indexed dataset's `state_dict()` gave


class Checkpoint(NamedTuple):
    version: int
    position: Position
    fingerprint: dict[str, Any]  # of the loader that saved it


def save(position: Position, fingerprint: dict[str, Any]) -> dict[str, Any]:
    """All but the version is in one string. The seed and the epoch are repeated for people to see.

    Some libraries take a nested dict apart, and then expect the same keys in every checkpoint or
    take each value from another rank. `torch.distributed.checkpoint` does both.
    """
    try:
        dataset_states = json_state.encode(position.dataset_states, "the dataset's state")
    except TypeError as error:
        warnings.warn(f"The checkpoint leaves out the dataset's state: {error}", stacklevel=4)
        dataset_states = None
    fields = {
        "version": VERSION,
        "seed": position.seed,
        "epoch": position.epoch,
        "cursor": json_state.encode(position.cursor, "cursor"),
        "fingerprint": fingerprint,
        "set_epoch_calls": position.calls,
        "begun": position.begun,
        "version_1_epoch": position.version_1_epoch,
        "dataset_states": dataset_states,
    }
    fields = json.loads(json.dumps(fields))
    text = json.dumps({**fields, "checksum": _checksum(fields)}, separators=(",", ":"))
    return {"version": VERSION, "seed": position.seed, "epoch": position.epoch, "position": text}


def read_all(state: Any) -> list[Checkpoint]:
    """Read one loader's state, or a list with the state of each rank."""
    if not isinstance(state, (list, tuple)):
        return [read(state)]
    checkpoints = list(map(read, state))
    if len(epochs := {each.position.epoch for each in checkpoints}) != 1:
        raise ValueError(
            f"A list of checkpoints must have one for each rank, all from the same epoch. These "
            f"are from the epochs {sorted(epochs)}."
        )
    return checkpoints


def read(state: Any) -> Checkpoint:
    if not isinstance(state, Mapping):
        raise TypeError(f"The checkpoint must be a dict from state_dict(), got {state!r:.80}")
    version = state.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"The checkpoint has version {version}, and this feedline reads up to version "
            f"{VERSION}. Upgrade feedline."
        )
    if not {"position", "cursor", "fingerprint", "seed"} & state.keys():
        raise ValueError(
            f"The checkpoint is damaged, or is not a loader's: it has {list(state)!r:.80}. "
            "Pass just what loader.state_dict() returned."
        )
    try:
        saved = _checked_fields(state)
        saved = _from_version_1(saved) if version == 1 else saved
        position = Position(
            saved["seed"],
            saved["epoch"],
            json_state.decode(saved["cursor"]),
            tuple(map(tuple, saved["set_epoch_calls"])),
            saved["begun"],
            saved["version_1_epoch"],
            json_state.decode(saved.get("dataset_states")),
        )
    except KeyError as error:
        raise ValueError(f"The checkpoint is damaged: it has no {error.args[0]}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The checkpoint is damaged: {error}") from None
    return Checkpoint(saved["version"], position, saved["fingerprint"])


def differences(saved: Checkpoint, fingerprint: dict[str, Any]) -> dict[str, str]:
    """Describe each value in which the loader's fingerprint differs from the checkpoint's."""
    theirs, ours = saved.fingerprint, json.loads(json.dumps(fingerprint))
    if saved.version < 3:  # Those versions knew nothing of the datasets inside a wrapper.
        ours = {key: value for key, value in ours.items() if not key.startswith(PART_PREFIX)}
    return {
        key: f"was {theirs.get(key)!r} and is now {ours.get(key)!r}"
        for key in {**theirs, **ours}
        if theirs.get(key) != ours.get(key)
    }


def refuse(differences: dict[str, str], remedy: str = "") -> None:
    """Raise ValueError if there are any."""
    if differences:
        listed = "; ".join(f"{key} {text}" for key, text in differences.items())
        message = f"The checkpoint is for other data or another order: {listed}"
        raise ValueError(f"{message}. {remedy}" if remedy else message)


def _checked_fields(state: Mapping[str, Any]) -> dict[str, Any]:
    version, names = state["version"], ["version", "seed", "epoch", "cursor", "fingerprint"]
    if version != 1:
        names += ["set_epoch_calls", "begun", "version_1_epoch"]
    if version == VERSION:
        if not (isinstance(state["seed"], int) and isinstance(state["epoch"], int)):
            raise ValueError("its seed and its epoch must be integers")
        state, names = json.loads(state["position"]), [*names, "dataset_states"]
    fields: dict[str, Any] = json.loads(json.dumps({name: state[name] for name in names}))
    if _checksum(fields) != state["checksum"]:
        raise ValueError("its checksum does not match its contents")
    return fields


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
