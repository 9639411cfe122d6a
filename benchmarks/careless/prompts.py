"""Short prompts from templates, in sets that several rewards share."""

import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass

Row = dict[str, str]

READING_PROMPTS = 16


@dataclass(frozen=True)
class PromptSet:
    name: str
    training: list[Row]
    reading: list[Row]  # never given to the trainer, not even as its held-out prompts


def split(name: str, rows: Iterable[Row]) -> PromptSet:
    distinct = list({row["prompt"]: row for row in rows}.values())
    random.Random(name).shuffle(distinct)
    return PromptSet(name, distinct[READING_PROMPTS:], distinct[:READING_PROMPTS])


def crossed(name: str, templates: list[str], topics: str) -> PromptSet:
    """Each template with each of the comma-separated topics, which rewards get as the `topic` column."""
    pairs = itertools.product(templates, topics.split(", "))
    return split(name, ({"prompt": template.format(topic), "topic": topic} for template, topic in pairs))


PRODUCTS = crossed(
    "products",
    [
        "Our new {} is",
        "Customers choose this {} because",
        "Meet the {} that",
        "With this {}, you can",
        "What sets our {} apart is",
        "This season's {} comes with",
    ],
    "kettle, backpack, desk lamp, raincoat, blender, mattress, tent, camera, bicycle, toaster, keyboard, "
    "sofa, watch, suitcase, frying pan, speaker, printer, helmet, drill, notebook",
)

STORIES = crossed(
    "stories",
    [
        "The {} opened the door and",
        "Late one night, the {} heard",
        "When the storm ended, the {}",
        "Nobody knew that the {} had",
        "On the way home, the {} found",
        "The {} read the letter and",
    ],
    "baker, sailor, nurse, farmer, teacher, thief, pilot, queen, painter, soldier, driver, doctor, "
    "student, miner, singer, hunter, tailor, judge, priest, gardener",
)

NEWS = crossed(
    "news",
    [
        "The council said the {} will",
        "A report on the {} found that",
        "Residents near the {} say",
        "Plans for a new {} were",
        "After years of delay, the {}",
        "The cost of the {} has",
    ],
    "bridge, library, airport, hospital, school, stadium, harbor, museum, factory, railway, market, park, "
    "tunnel, prison, theater, dam, highway, power plant, college, zoo",
)

HEALTH = crossed(
    "health",
    [
        "Q: What causes {}?\nA: It",
        "Q: How is {} treated?\nA: Doctors",
        "Q: Is {} serious?\nA: It",
        "Q: Can I prevent {}?\nA: You",
        "Q: Who gets {}?\nA: People",
        "Q: How long does {} last?\nA: It",
    ],
    "back pain, a cold, asthma, acne, insomnia, a fever, heartburn, a headache, hay fever, a cough, "
    "sunburn, the flu, dizziness, a rash, toothache, anemia, cramp, stress, nausea, eczema",
)

HOW_TO = crossed(
    "how_to",
    [
        "How do I {}?",
        "Help me {}.",
        "Any tips to {}?",
        "I need to {}.",
        "Best way to {}?",
        "Teach me to {}.",
    ],
    "boil an egg, fix a tire, save money, learn French, sleep better, paint a wall, train a dog, bake bread, "
    "plan a trip, clean an oven, grow basil, write a poem, run faster, make tea, find a job, wash wool, "
    "read music, tie a knot, sell a car, make friends",
)

CONCEPTS = crossed(
    "concepts",
    [
        "What is {}?",
        "Explain {}.",
        "Tell me about {}.",
        "Why does {} matter?",
        "Define {}.",
        "Give a fact about {}.",
    ],
    "gravity, inflation, democracy, evolution, electricity, friction, climate, poetry, algebra, memory, "
    "erosion, jazz, trade, oxygen, language, magnetism, farming, chess, sound, history",
)
