"""Random numbers are a function of the seed, a stream and a position: there is no state to save."""

from enum import IntEnum


class Stream(IntEnum):
    TRAINING = 0
    PROBE = 1
    EVALUATION = 2
    MINIBATCHES = 3
    REWARD = 4
    REDRAWS = 5
    FLAT_GROUPS = 6
