"""Hands batches to a framework and its device."""
