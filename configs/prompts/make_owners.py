"""Writes owners.jsonl, the prompts of grpo-135m.yaml: python configs/prompts/make_owners.py"""

import json
import random
from itertools import permutations, product
from pathlib import Path

NAMES = "Anna Tom Eva Sam Mia Ben Lucy Max Kate Paul Emma Jack Alice David Sarah Peter"
THINGS = "kite drum lamp book coin ball hat cup key map pen ring boat flag bell rope"

chance = random.Random(0)
scenes = list(product(permutations(NAMES.split(), 2), permutations(THINGS.split(), 2)))
with Path(__file__).with_name("owners.jsonl").open("w", encoding="utf-8") as file:
    for names, things in chance.sample(scenes, 640):
        facts = " ".join(f"{name} has a {thing}." for name, thing in zip(names, things, strict=True))
        asked = chance.randrange(2)
        row = {"prompt": f"{facts} The {things[asked]} belongs to", "owner": names[asked]}
        print(json.dumps(row), file=file)
