"""Datasets that are read by iterating over them."""
