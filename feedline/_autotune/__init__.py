"""Measurements in, settings and explanations out."""
