"""Moves batches, datasets and exceptions between processes, mostly through shared memory."""
