"""What the loader measured, and what it means."""

from feedline._report.recorder import Recorder
from feedline._report.report import Report

__all__ = ["Recorder", "Report"]
