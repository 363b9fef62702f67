"""A drop-in for `torch.utils.data.DataLoader`."""

from feedline._system.checks import require

require("torch", "torch")

from feedline.torch._adopt import adopt  # noqa: E402
from feedline.torch._loader import DataLoader  # noqa: E402

__all__ = ["DataLoader", "adopt"]
