"""The one error that the command prints without a traceback."""


class CommandError(Exception):
    """A mistake in how the command was called. A failure in the user's code keeps its traceback."""
