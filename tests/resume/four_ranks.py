"""A script for four ranks: two data-parallel, by two tensor-parallel."""

import copy
import sys

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DistributedSampler

import feedline
import feedline.torch
from tests.support import lists

KEYS = range(24)


def main(folder):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with pytest.raises(ValueError, match="one dimension"):
        feedline.DataLoader(KEYS, shard=mesh)

    expected = lists(feedline.DataLoader(KEYS, 3, True, shard=(dist.get_rank() // 2, 2)))
    for cls in (feedline.DataLoader, feedline.torch.DataLoader):
        for shard in (mesh["dp"], mesh.get_group("dp")):
            assert lists(cls(KEYS, 3, True, shard=shard)) == expected
    assert lists(copy.deepcopy(feedline.torch.DataLoader(KEYS, 3, True, shard=shard))) == expected
    dist.all_gather_object(everyones := [None] * 4, expected)
    assert everyones[0] == everyones[1] != everyones[2] == everyones[3]

    builders = [
        lambda: feedline.DataLoader(KEYS, 2, True, shard=mesh["dp"]),
        lambda: feedline.torch.DataLoader(KEYS, 2, sampler=DistributedSampler(KEYS)),
    ]
    for number, build in enumerate(builders):
        loader, resumed = build(), build()
        next(batches := iter(loader))
        dcp.save({"loader": loader}, checkpoint_id=f"{folder}/{number}")
        dcp.load({"loader": resumed}, checkpoint_id=f"{folder}/{number}")
        assert lists(resumed) == lists(batches) != []
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
    print("passed")
