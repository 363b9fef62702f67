"""A script for four ranks: two data-parallel, by two tensor-parallel."""

import copy
import sys

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DistributedSampler, IterableDataset

import feedline
import feedline.torch
from tests.support import lists

KEYS = range(24)


class OwnShare(IterableDataset):
    """Each rank's state is another number, so no rank can resume from that of another."""

    def __init__(self):
        self.next_key = dist.get_rank()

    def __iter__(self):
        while self.next_key < len(KEYS):
            self.next_key += 4
            yield self.next_key - 4

    def state_dict(self):
        return {"next_key": self.next_key}

    def load_state_dict(self, state):
        self.next_key = state["next_key"]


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
        ("loader", lambda: feedline.DataLoader(KEYS, 2, True, shard=mesh["dp"])),
        ("loader", lambda: feedline.torch.DataLoader(KEYS, 2, sampler=DistributedSampler(KEYS))),
        (f"loader_{dist.get_rank()}", lambda: feedline.DataLoader(OwnShare(), 2, shard=(0, 1))),
    ]
    for number, (key, build) in enumerate(builders):
        loader, resumed = build(), build()
        next(batches := iter(loader))
        dcp.save({key: loader}, checkpoint_id=f"{folder}/{number}")
        dcp.load({key: resumed}, checkpoint_id=f"{folder}/{number}")
        assert lists(resumed) == lists(batches) != []
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
    print("passed")
