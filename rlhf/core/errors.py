"""Failures for which the command prints one message, and no traceback."""


class InputError(ValueError):
    """A config, file, model or service cannot be used. The message names the cause and the fix. Exit 2."""


class Outage(InputError):
    """Something that a step needs is gone. A run saves a checkpoint before it raises this."""


class RewardError(Outage):
    """The reward gave no usable reply."""


class ServerError(Outage):
    """The server that samples cannot be used."""


class StorageError(InputError):
    """The run's folder cannot be written to."""


class RankLost(RuntimeError):
    """Another rank has died, frozen or never come. The command exits 1, and a restart may well succeed."""

    status = 1

    def __init__(self, message: str, is_told: bool = False) -> None:
        super().__init__(message)
        self.is_told = is_told
        """Whether one of this node's ranks has printed it."""


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
