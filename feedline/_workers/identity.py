"""Shows a worker or a lane to the dataset, through our get_worker_info, torch's and Paddle's."""

from __future__ import annotations

import sys
from typing import Any

from feedline._random.context import WorkerInfo

_MODULES = ("torch.utils.data._utils.worker", "paddle.io.dataloader.worker")


class FrameworkIdentity:
    """A context in which the frameworks report `info`. They keep it in a module global."""

    def __init__(self, info: WorkerInfo) -> None:
        modules: list[Any] = [sys.modules[name] for name in _MODULES if name in sys.modules]
        self._infos = [(module, module.WorkerInfo(**vars(info))) for module in modules]

    def __enter__(self) -> None:
        self._before = [module._worker_info for module, _ in self._infos]
        self.show()

    def __exit__(self, *_: object) -> None:
        for (module, _info), before in zip(self._infos, self._before, strict=True):
            module._worker_info = before

    def show(self) -> None:
        for module, info in self._infos:
            module._worker_info = info


def keep_torch_out_of_dev_shm() -> None:
    """In a worker, torch's own collate stacks into /dev/shm, which may be tiny and we don't use."""
    if (collate := sys.modules.get("torch.utils.data._utils.collate")) is None:
        return
    tensor, worker = sys.modules["torch"].Tensor, sys.modules[_MODULES[0]]
    rule = collate.default_collate_fn_map[tensor]

    def outside_a_worker(*args: Any, **kwargs: Any) -> Any:
        info, vars(worker)["_worker_info"] = worker._worker_info, None
        try:
            return rule(*args, **kwargs)
        finally:
            vars(worker)["_worker_info"] = info

    if rule is collate.collate_tensor_fn:
        collate.default_collate_fn_map[tensor] = outside_a_worker
