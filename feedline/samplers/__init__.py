"""Samplers decide which samples make up each batch, from the seed and the epoch alone."""

from feedline.samplers._batches import BatchSampler, DistributedBatchSampler, InfiniteBatchSampler
from feedline.samplers._buckets import BucketBatchSampler
from feedline.samplers._indices import RandomSampler, SequentialSampler, SubsetRandomSampler
from feedline.samplers._weighted import WeightedRandomSampler

__all__ = [
    "BatchSampler",
    "BucketBatchSampler",
    "DistributedBatchSampler",
    "InfiniteBatchSampler",
    "RandomSampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]
