"""The failures that are reported as a message, without a traceback."""


class PufferError(Exception):
    """A failure whose message names its cause and its fix."""

    exit_status = 1


class UsageError(PufferError, ValueError):
    """The command or its input is wrong."""

    exit_status = 2


class RunError(PufferError, RuntimeError):
    """A run that began well could not go on."""
