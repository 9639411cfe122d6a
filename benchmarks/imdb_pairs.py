"""Preference pairs from IMDB reviews that were edited to the opposite sentiment (Kaushik et al., 2020).

python -m benchmarks.imdb_pairs train_paired.tsv dev_paired.tsv > imdb-pairs.jsonl

The prompt is the opening that both versions share, and the positive one is chosen. Reviews are cut to their
first sentences, so that two cores can train on them. A pair is dropped if those sentences were not edited.
"""

import argparse
import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

PROMPT_WORDS = range(2, 6)
ANSWER_WORDS = range(6, 31)


def pairs(table: Path) -> Iterator[dict[str, str]]:
    reviews: dict[str, dict[str, list[str]]] = defaultdict(dict)
    with table.open(encoding="utf-8", newline="") as lines:
        for row in csv.DictReader(lines, delimiter="\t"):
            reviews[row["batch_id"]][row["Sentiment"]] = row["Text"].replace("<br />", " ").split()
    for versions in reviews.values():
        liked, disliked = versions.get("Positive", []), versions.get("Negative", [])
        shared = len(list(takewhile(lambda both: both[0] == both[1], zip(liked, disliked, strict=False))))
        opening = min(shared, PROMPT_WORDS[-1])
        chosen, rejected = _first_sentences(liked[opening:]), _first_sentences(disliked[opening:])
        is_edited = not (chosen.startswith(rejected) or rejected.startswith(chosen))
        if opening in PROMPT_WORDS and is_edited:
            yield {"prompt": " ".join(liked[:opening]), "chosen": chosen, "rejected": rejected}


def _first_sentences(words: list[str]) -> str:
    ends = [count for count in ANSWER_WORDS if count <= len(words) and re.search(r"[.!?]$", words[count - 1])]
    return "".join(f" {word}" for word in words[: max(ends, default=0)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    for table in parser.parse_args().tables:
        for pair in pairs(table):
            print(json.dumps(pair))
