"""JSON Lines files, read through an index of their lines."""
