"""One rank of a real job: `two_ranks.py FRAMEWORK FOLDER [RANK]` writes FOLDER/<rank>.json.

It fits a linear model together with the other rank, and then alone on the same global batches.
"""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np

import feedline
from feedline.samplers import DistributedBatchSampler

SAMPLES, BATCH, EPOCHS, RATE = 43, 4, 3, 0.01
X = np.random.default_rng(0).normal(size=(SAMPLES, 3)).astype(np.float32)
Y = X @ np.array([[1], [-2], [3]], np.float32)


class Points:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return {"x": X[index], "y": Y[index], "index": index, "draw": random.random()}


def batches(loader, seen):
    """Each batch with a weight per row, which is 0 for padding."""
    for _ in range(EPOCHS):
        seen.append([])
        for batch in loader:
            real = len(batch["x"]) - loader.padding
            seen[-1] += zip(batch["index"].tolist()[:real], batch["draw"].tolist(), strict=False)
            yield batch["x"], batch["y"], np.float32(np.arange(len(batch["x"])) < real)[:, None]


def with_torch():
    import torch

    torch.distributed.init_process_group("gloo")

    def fit(steps, world):
        model = torch.nn.Linear(3, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        net = torch.nn.parallel.DistributedDataParallel(model) if world > 1 else model
        optimizer = torch.optim.SGD(net.parameters(), RATE)
        for x, y, real in steps:
            optimizer.zero_grad()
            (((net(x) - y) ** 2 * torch.tensor(real)).sum() * world).backward()
            optimizer.step()
        return model.weight.tolist()

    return torch.distributed.get_rank(), fit


def with_paddle():
    import paddle

    paddle.distributed.init_parallel_env()

    def fit(steps, world):
        model = paddle.nn.Linear(3, 1, paddle.nn.initializer.Constant(0), bias_attr=False)
        net = paddle.DataParallel(model) if world > 1 else model
        optimizer = paddle.optimizer.SGD(RATE, parameters=net.parameters())
        for x, y, real in steps:
            optimizer.clear_grad()
            (((net(x) - y) ** 2 * paddle.to_tensor(real)).sum() * world).backward()
            optimizer.step()
        return model.weight.tolist()

    return paddle.distributed.get_rank(), fit


def with_jax():
    import jax
    from jax.experimental.multihost_utils import process_allgather

    rank, address = int(sys.argv[3]), "127.0.0.1:29500"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    gradient = jax.jit(jax.grad(lambda w, x, y, real: ((x @ w - y) ** 2 * real).sum()))

    def fit(steps, world):
        weights = np.zeros((3, 1), np.float32)
        for step in steps:
            own = np.asarray(gradient(weights, *step))
            weights = weights - RATE * (process_allgather(own).sum(0) if world > 1 else own)
        return weights.tolist()

    return rank, fit


def main(framework, folder):
    from_launcher = DistributedBatchSampler(X, BATCH)
    rank, fit = {"torch": with_torch, "paddle": with_paddle, "jax": with_jax}[framework]()
    for name in ("RANK", "PADDLE_TRAINER_ID"):  # from here on, only the framework knows
        os.environ.pop(name, None)

    options = {"shuffle": True, "framework": framework}
    seen = []
    with feedline.DataLoader(Points(), BATCH, shard="auto", num_workers=rank, **options) as loader:
        together = fit(batches(loader, seen), 2)
    whole = feedline.DataLoader(Points(), 2 * BATCH, seed=loader.seed, num_workers=0, **options)
    started = DistributedBatchSampler(X, BATCH)
    result = {
        "launcher": [from_launcher.rank, from_launcher.num_replicas],
        "started": [started.rank, started.num_replicas],
        "seen": seen,
        "together": together,
        "alone": fit(batches(whole, []), 1),
    }
    Path(folder, f"{rank}.json").write_text(json.dumps(result))
    if framework == "torch":
        sys.modules["torch"].distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:3])
