"""Turns a dataset into tasks in the trainer, and tasks into batches in a worker."""
