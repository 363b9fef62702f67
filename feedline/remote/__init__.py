"""Workers on other machines."""

from feedline.remote._executor import RayExecutor

__all__ = ["RayExecutor"]
