"""Files of token ids, read as windows of equal length."""
