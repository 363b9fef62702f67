"""Turns samples into batches, and walks the nested values that a batch is made of."""
