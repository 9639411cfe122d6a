"""Failures that the user can fix. The command prints their message, with no traceback, and exits 2."""


class InputError(ValueError):
    """A config, file, model or service cannot be used. The message names the cause and the fix."""


class RewardError(InputError):
    """The reward gave no usable reply. A run saves a checkpoint before it raises this."""


class StorageError(InputError):
    """The run's folder cannot be written to."""


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
