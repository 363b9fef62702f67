"""Transforms that decode, crop, resize, flip and normalise an image in one step."""

from feedline.images._crops import CenterCrop, RandomResizedCrop

__all__ = ["CenterCrop", "RandomResizedCrop"]
