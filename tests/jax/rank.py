"""One of two processes with two CPU devices each. Run by test_jax.py."""

import socket
import sys

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import feedline
from feedline._workers.processes import can_fork
from feedline.jax import DataLoader


def whole(array):
    return multihost_utils.process_allgather(array, tiled=True).tolist()


def main(rank):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    address = "127.0.0.1:7001"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    assert not can_fork()
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("across", "within"))
    split = NamedSharding(mesh, P(("across", "within")))
    shared = NamedSharding(mesh, P("within"))
    data = list(range(24))

    for loader in (
        DataLoader(data, 4, True, sharding=split, shard="auto", num_workers=1),
        feedline.DataLoader(data, 4, True, framework="jax", device=split, shard="auto"),
    ):
        batches = [whole(batch) for batch in loader]
        assert np.shape(batches) == (3, 8)
        assert sorted(np.ravel(batches)) == data

    # Both processes hold every row, so both must load the same ones.
    for shard in ("auto", None):
        batches = list(DataLoader(data, 4, True, sharding=shared, shard=shard))
        ours, theirs = multihost_utils.process_allgather(np.array(batches)).tolist()
        assert ours == theirs
        assert sorted(np.ravel(ours)) == data
    with pytest.raises(ValueError, match="hold the same part"):
        DataLoader(data, 4, sharding=shared, shard=(rank, 2))
    with pytest.warns(UserWarning, match='shard="auto"'):
        DataLoader(data, 4, sharding=split)
    with pytest.raises(ValueError, match="no device in this process"):
        DataLoader(data, device=jax.devices()[2 * (1 - rank)])
    with pytest.raises(ValueError, match="doesn't divide over 2 devices"):
        list(DataLoader(data, 3, sharding=split, shard="auto"))

    # Whichever process comes second to a batch of another size finds out.
    uneven = iter(DataLoader(data[: 6 + 2 * rank], 4, sharding=split, shard=(0, 1)))
    assert next(uneven).shape == (8,)
    if rank == 0:
        next(uneven)
    multihost_utils.sync_global_devices("second batch")
    if rank == 1:
        with pytest.raises(ValueError, match=r"\(8,\) here, but batch \(4,\) in another"):
            next(uneven)
    print("passed")


if __name__ == "__main__":
    main(int(sys.argv[1]))
