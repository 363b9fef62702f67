"""Runs tasks: inline, in threads or in processes."""
