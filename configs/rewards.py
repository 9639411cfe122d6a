"""The reward functions of the configs in this folder."""

import re

ENOUGH_WORDS = 20
NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def complete_answer(completions: list[str], **unused: object) -> list[float]:
    """Up to 1 for saying something, in distinct words, and 1 more for ending on a whole sentence."""
    scores = []
    for answer in completions:
        substance = min(len(set(answer.lower().split())), ENOUGH_WORDS) / ENOUGH_WORDS
        ends_cleanly = answer.rstrip().rstrip("\"')").endswith((".", "!", "?"))
        scores.append(substance * (1 + ends_cleanly))
    return scores


def names_the_owner(completions: list[str], owner: list[str], **unused: object) -> list[float]:
    """1 for the right name and nothing else, so the mean reward is the accuracy."""
    return [float(answer.strip() == name) for answer, name in zip(completions, owner, strict=True)]


def correct(completions: list[str], answer: list[str], **unused: object) -> list[float]:
    """1 for the right word and nothing else."""
    pairs = zip(completions, answer, strict=True)
    return [float(said.strip(" .\n").lower() == right.lower()) for said, right in pairs]


def ends_on_the_right_number(completions: list[str], answer: list[str], **unused: object) -> list[float]:
    """1 if its last number is the solution's last, which is where GSM8K puts the result."""

    def last_number(text: str) -> list[float]:
        return [float(found.replace(",", "")) for found in NUMBER.findall(text)[-1:]]

    pairs = zip(completions, answer, strict=True)
    return [float(last_number(said) == last_number(right) != []) for said, right in pairs]
