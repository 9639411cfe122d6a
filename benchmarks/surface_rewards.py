"""A reward that looks only at an answer's surface, and so costs a timed run nothing."""


def long_words(completions: list[str]) -> list[float]:
    return [len("".join(answer.split())) / max(1, len(answer.split())) for answer in completions]
