"""Finds data files and reads ranges of them, on disk or in object storage."""

from feedline.datasets._storage.file import File, Range, fetch
from feedline.datasets._storage.finder import Paths, find
from feedline.datasets._storage.urls import redact

__all__ = ["File", "Paths", "Range", "fetch", "find", "redact"]
