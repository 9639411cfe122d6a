"""The datasets that DeepSpeed-Chat knows by name, with the speaker cues and splits that it gives them."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from rlhf.core.errors import InputError
from rlhf.data.rows import Row

Values = dict[str, Any]


class Named(NamedTuple):
    read: Callable[[Values], Values]
    """A row's `prompt`, `chosen` and `rejected`."""
    evaluation: str | None
    """The split to evaluate on. With None, a tenth of the training split is set aside."""
    hub_id: str | None = None
    """Where that is not its name."""


def _spaced(text: str | None) -> str | None:
    return text and f" {text}"


def _cued(question: str | None, chosen: str | None, rejected: str | None = None) -> Values:
    prompt = question and f" Human: {question} Assistant:"
    return {"prompt": prompt, "chosen": _spaced(chosen), "rejected": _spaced(rejected)}


def _webgpt(row: Values) -> Values:
    """Without the citations, which stand in brackets."""
    answers = [re.sub(r" ?[(\[].*?[)\]]", "", row[f"answer_{side}"]) for side in (0, 1)]
    first_wins = float(row["score_0"]) >= float(row["score_1"])
    return _cued(row["question"]["full_text"], *(answers if first_wins else answers[::-1]))


def _shp(row: Values) -> Values:
    answers = [row["human_ref_A"], row["human_ref_B"]]
    return _cued(row["history"], *(answers if int(row["labels"]) == 1 else answers[::-1]))


def _yitingxie(row: Values) -> Values:
    answers = {side: row[side].rpartition("Assistant:")[2] for side in ("chosen", "rejected")}
    return {"prompt": f"{row['prompt']}Assistant:", **answers}


def _vicuna(row: Values) -> Values:
    prompt = (row["prompt"] or "").replace("USER", "Human").replace("ASSISTANT", "Assistant")
    return {"prompt": prompt, "chosen": _spaced(row["label"])}


def _miracl(row: Values) -> Values:
    passages = (row["positive_passages"], row["negative_passages"])
    return _cued(row["query"], *(listed[0]["text"] if listed else None for listed in passages))


def _mkqa(language: str) -> Named:
    return Named(
        lambda row: _cued(row["queries"][language], row["answers"][language][0]["text"]), None, "mkqa"
    )


def _own_file(row: Values) -> Values:
    return {name: _spaced(row.get(name)) for name in ("prompt", "chosen", "rejected")}


_DATASETS = {
    "Dahoas/rm-static": Named(dict, "test"),
    "Dahoas/full-hh-rlhf": Named(dict, "test"),
    "Dahoas/synthetic-instruct-gptj-pairwise": Named(
        lambda row: _cued(row["prompt"], row["chosen"], row["rejected"]), None
    ),
    "yitingxie/rlhf-reward-datasets": Named(_yitingxie, "test"),
    "openai/webgpt_comparisons": Named(_webgpt, None),
    "stanfordnlp/SHP": Named(_shp, "validation"),
    "pvduy/sharegpt_alpaca_oa_vicuna_format": Named(_vicuna, "test"),
    "wangrui6/Zhihu-KOL": Named(lambda row: _cued(row["INSTRUCTION"], row["RESPONSE"]), None),
    "Hello-SimpleAI/HC3-Chinese": Named(lambda row: _cued(row["question"], row["human_answers"][0]), None),
    "Cohere/miracl-zh-queries-22-12": Named(_miracl, "dev"),
    "Cohere/miracl-ja-queries-22-12": Named(_miracl, "dev"),
    "mkqa-Chinese": _mkqa("zh_cn"),
    "mkqa-Japanese": _mkqa("ja"),
    "lmqg/qg_jaquad": Named(lambda row: _cued(row["question"], row["sentence"]), "validation"),
    "lmqg/qag_jaquad": Named(lambda row: _cued(row["questions"][0], row["paragraph"]), "validation"),
    "local/jsonfile": Named(_own_file, "eval"),
}


def named_dataset(path: str) -> Named | None:
    """As in DeepSpeed-Chat, a local copy is known by the name in its path."""
    return next((dataset for name, dataset in _DATASETS.items() if name in path), None)


def formatted(rows: Iterable[Row], dataset: Named) -> Iterator[Row]:
    for place, values in rows:
        try:
            yield Row(place, values | dataset.read(values))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{place} is not laid out as DeepSpeed-Chat's dataset of this name is ({error!r}). "
                "If it is another dataset, set data.deepspeed_chat_formats=false."
            ) from None
