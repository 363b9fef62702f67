"""Ready-made datasets, and ways to combine them with your own."""

from feedline.datasets._arrays import ArrayDataset
from feedline.datasets._combine import ConcatDataset, Subset
from feedline.datasets._images import ImageFolder
from feedline.datasets._mixed import MixedDataset
from feedline.datasets._shared_list import SharedList

__all__ = ["ArrayDataset", "ConcatDataset", "ImageFolder", "MixedDataset", "SharedList", "Subset"]
