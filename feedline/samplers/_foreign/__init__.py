"""Pulls batches from someone else's sampler, splits them over ranks, and resumes it."""
