"""The private names of torch that feedline uses."""

from __future__ import annotations

import sys
from typing import Any

from feedline._system.libraries import private

CHECKED = "torch 2.13"
_WORKER = "torch.utils.data._utils.worker"


def worker_info(**fields: Any) -> Any:
    """Make what torch's `get_worker_info` returns. Return None if torch isn't imported."""
    is_imported = hasattr(sys.modules.get("torch.utils.data"), "get_worker_info")
    return private(_WORKER, "WorkerInfo", CHECKED)(**fields) if is_imported else None


def swap_worker_info(info: Any) -> Any:
    """Make torch's `get_worker_info` return `info`, and return what it returned before."""
    before = private(_WORKER, "_worker_info", CHECKED)
    vars(sys.modules[_WORKER])["_worker_info"] = info
    return before


def keep_torch_out_of_dev_shm() -> None:
    """Stop torch's collate function from stacking a worker's batches in /dev/shm.

    That folder may be tiny, and feedline has shared memory of its own. If torch keeps its rules
    elsewhere, this does nothing.
    """
    collate = sys.modules.get("torch.utils.data._utils.collate")
    rules = getattr(collate, "default_collate_fn_map", {})
    rule: Any = getattr(collate, "collate_tensor_fn", None)

    def outside_a_worker(*args: Any, **kwargs: Any) -> Any:
        info = swap_worker_info(None)
        try:
            return rule(*args, **kwargs)
        finally:
            swap_worker_info(info)

    if rule and rules.get(tensor := sys.modules["torch"].Tensor) is rule:
        rules[tensor] = outside_a_worker


def dataloader_helper(name: str) -> Any:
    """Return one of the functions with which torch's loader shards and seeds a datapipe."""
    return private("torch.utils.data.dataloader", name, CHECKED)


def has_default_collate_rules() -> bool:
    """Whether nobody has added or replaced a rule of torch's `default_collate`."""
    collate, numpy = vars(sys.modules["torch.utils.data._utils.collate"]), sys.modules["numpy"]
    names = {
        sys.modules["torch"].Tensor: "collate_tensor_fn",
        numpy.ndarray: "collate_numpy_array_fn",
        (numpy.bool_, numpy.number, numpy.object_): "collate_numpy_scalar_fn",
        float: "collate_float_fn",
        int: "collate_int_fn",
        str: "collate_str_fn",
        bytes: "collate_str_fn",
    }
    rules = collate.get("default_collate_fn_map", {})
    return bool(rules) and all(rule is collate.get(names.get(k, "")) for k, rule in rules.items())
