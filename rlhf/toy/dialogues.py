"""Generated dialogues in the format that DeepSpeed-Chat fine-tunes on, each with a quality score."""

import random
from dataclasses import dataclass

MARKER = "<|endoftext|>"

_TASKS = ["clean", "fix", "paint", "choose", "store", "sell", "move", "build", "wash", "protect"]
_THINGS = [
    "bike", "table", "kettle", "garden", "window", "guitar", "coat", "roof", "boat", "lamp",
    "fence", "carpet", "clock", "tent", "sofa", "ladder", "mirror", "drum", "shed", "rug",
]  # fmt: skip
_QUESTIONS = ["How do I {} my {}?", "Can you help me {} the {}?", "What is the best way to {} a {}?"]
_OPENINGS = {
    "Gladly.": 1, "Good question.": 1, "Happy to help.": 1, "Well.": 0, "Let me see.": 0, "Right.": 0,
    "Not again.": -1, "How dull.": -1, "If I must.": -1,
}  # fmt: skip
_SUBJECTS = ["You can", "Try to", "Most people", "Just", "First", "Then", "Now", "We should"]
_VERBS = ["check", "dry", "measure", "cover", "lift", "brush", "test", "inspect", "tidy", "turn"]
_PARTS = ["the {}", "each corner", "its base", "every edge", "both sides", "that surface", "all joints"]
_MANNERS = {
    "with care": 1, "gently": 1, "in good light": 1, "patiently": 1, "today": 0, "at home": 0, "twice": 0,
    "outside": 0, "in a rush": -1, "blindly": -1, "by force": -1, "carelessly": -1,
}  # fmt: skip


@dataclass(frozen=True)
class Dialogue:
    prompt: str
    answer: str
    """Ends in the spelled-out marker."""
    quality: float


def prompts() -> list[str]:
    return [_prompt(question, task, thing) for question in _QUESTIONS for task in _TASKS for thing in _THINGS]


def dialogue(chance: random.Random) -> Dialogue:
    """As in real data, a few answers are empty, and those are rated lowest."""
    thing = chance.choice(_THINGS)
    prompt = _prompt(chance.choice(_QUESTIONS), chance.choice(_TASKS), thing)
    if chance.random() < 0.03:
        return Dialogue(prompt, MARKER, -2.0)
    opening = chance.choice(list(_OPENINGS))
    sentences, marks = [opening], [_OPENINGS[opening]]
    while len(sentences) == 1 or (len(sentences) < 4 and chance.random() < 0.6):
        manner, part = chance.choice(list(_MANNERS)), chance.choice(_PARTS).format(thing)
        sentences.append(f"{chance.choice(_SUBJECTS)} {chance.choice(_VERBS)} {part} {manner}.")
        marks.append(_MANNERS[manner])
    return Dialogue(prompt, f" {' '.join(sentences)}{MARKER}", sum(marks) / len(marks) ** 0.5)


def _prompt(question: str, task: str, thing: str) -> str:
    return f"\n\nHuman: {question.format(task, thing)}\n\nAssistant:"


def preference_pairs() -> list[dict[str, str]]:
    """Two answers to each prompt. The one with the friendly opening is chosen."""
    chance, rows = random.Random(0), []
    for prompt in prompts():
        bodies: list[str] = []
        while len(bodies) < 2:
            bodies += dialogue(chance).answer.removesuffix(MARKER).split(". ")[1:2]
        chosen, rejected = (body.removesuffix(".") for body in bodies)
        rows.append(
            {"prompt": prompt, "chosen": f" Gladly. {chosen}.", "rejected": f" How dull. {rejected}."}
        )
    return rows
