"""A function as verl calls one: for each answer, or for a batch with its arguments' names in the plural."""

from collections.abc import Collection
from copy import deepcopy
from typing import Any

from rlhf.data.cells import unpacked
from rlhf.data.prompt import Prompt
from rlhf.rewards.source import Context

COLUMNS = ("data_source", "reward_model", "ground_truth", "extra_info")
ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_ANSWER_NAMES = ("solution_str", "predict_str", "model_output")
"""The last two are those of some scorers that come with verl."""


def is_verls(parameters: Collection[str]) -> bool:
    """A function of a batch may have a column by one of these names, but it also takes the completions."""
    takes_batch = {"prompts", "completions", "completion_ids"}.intersection(parameters)
    return not takes_batch and bool({*_ANSWER_NAMES, "solution_strs"}.intersection(parameters))


def answer_arguments(prompt: Prompt, answer: str) -> dict[str, Any]:
    """Without `ground_truth` if the row has none."""
    rule, extra = (unpacked(prompt.columns.get(name)) for name in ("reward_model", "extra_info"))
    rule = rule if isinstance(rule, dict) else prompt.columns
    added: dict[str, Any] = {"num_turns": None, "rollout_reward_scores": {}}
    return {
        **dict.fromkeys(_ANSWER_NAMES, answer),
        **({"ground_truth": rule["ground_truth"]} if "ground_truth" in rule else {}),
        "data_source": prompt.columns.get("data_source"),
        "extra_info": added | deepcopy(extra) if isinstance(extra, dict) else extra or added,
    }


def score_of(reply: Any, context: Context) -> Any:
    if isinstance(reply, dict) and "score" in reply:
        for name in sorted(reply.keys() - {"score"}, key=str):
            context.log(name, reply[name])
        return reply["score"]
    return reply[0] if isinstance(reply, tuple) and reply else reply
