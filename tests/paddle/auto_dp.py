"""One rank of an auto data-parallel job. Prints the batches of Paddle's loader and of ours."""

import json

import numpy as np
import paddle
from paddle.distributed.auto_parallel import auto_dp_utils

from feedline.paddle import DataLoader


def epochs(cls, workers):
    loader = cls(np.arange(20)[:, None], batch_size=8, shuffle=True, num_workers=workers)
    return [[batch.numpy()[:, 0].tolist() for batch in loader] for _ in range(2)]


def rank_in(mesh, dim, process):
    """Paddle's own look-up, without the array-to-int conversion that recent NumPy refuses."""
    return np.where(mesh.mesh == process)[mesh.dim_names.index(dim)].item()


if __name__ == "__main__":
    auto_dp_utils._enable_auto_dp()
    seen = [epochs(DataLoader, 0), epochs(DataLoader, "auto")]
    paddle.distributed.ProcessMesh.get_rank_by_dim_and_process_id = rank_in
    seen.append(epochs(paddle.io.DataLoader, 0))
    mesh = paddle.distributed.ProcessMesh([[0], [1]], ["mp", "dp"])
    paddle.distributed.fleet.auto.set_mesh(mesh)
    assert epochs(DataLoader, 0) == (whole := epochs(paddle.io.DataLoader, 0))
    assert [len(batch) for batch in whole[0]] == [8, 8, 4]
    print(json.dumps(seen))
