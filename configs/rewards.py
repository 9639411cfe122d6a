"""The reward functions of chat-135m.yaml, grpo-135m.yaml and orders.yaml."""

ENOUGH_WORDS = 20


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
