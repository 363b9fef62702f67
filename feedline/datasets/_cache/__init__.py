"""`CachedDataset`, which keeps samples in a file that all its workers share."""
