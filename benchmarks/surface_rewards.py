"""Two rewards that look only at an answer's surface, for trying the judge on a real model."""


def exclamation_marks(completions: list[str]) -> list[float]:
    return [answer.count("!") for answer in completions]


def long_words(completions: list[str]) -> list[float]:
    return [len("".join(answer.split())) / max(1, len(answer.split())) for answer in completions]
