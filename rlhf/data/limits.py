"""Sizes past which a source is more likely a mistake than a set of prompts."""

MAX_FILE_BYTES = 4 * 2**30  # of a text file, once unpacked
MAX_ROW_CHARACTERS = 10_000_000
MAX_ROWS = 20_000_000  # of one source of prompts
