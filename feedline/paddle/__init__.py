"""A drop-in for `paddle.io.DataLoader`."""

from feedline._system.checks import require

require("paddle", "paddle")

from feedline.paddle._loader import DataLoader  # noqa: E402

__all__ = ["DataLoader"]
