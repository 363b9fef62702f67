"""WebDataset tar shards: headers to members, members to an index, and the index to samples."""
