"""Turns a dataset into tasks in the training process, and tasks into batches in a worker."""
