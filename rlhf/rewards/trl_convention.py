"""A function that scores a batch, as TRL calls one: with text, or with lists of messages."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from rlhf.data.prompt import Prompt
from rlhf.rewards.source import Context

SIGNS_OF_WANTING_MESSAGES = (TypeError, AttributeError, AssertionError)
"""What text raises where it is taken for a list of messages. An IndexError may be only an empty answer."""
_CONTENT_OF_A_COMPLETION = re.compile(r"""completions?(\[\w+\])?\[(0|-1)\](\[|\.get\()["']content""")


@dataclass(frozen=True)
class TrainerState:
    global_step: int
    max_steps: int


def batch_arguments(
    prompts: Sequence[Prompt], answers: Sequence[str], tokens: Sequence[list[int]], as_messages: bool
) -> dict[str, Any]:
    return {
        "prompts": [deepcopy(p.conversation()) if as_messages else p.text for p in prompts],
        "completions": [[{"role": "assistant", "content": a}] if as_messages else a for a in answers],
        "completion_ids": [list(ids) for ids in tokens],
    }


def trainer_arguments(context: Context) -> dict[str, Any]:
    def log_extra(column: str, values: list[Any]) -> None:
        for value in values:
            context.log(column, value)

    state = TrainerState(context.steps_done, context.steps)
    return {"trainer_state": state, "log_metric": context.log, "log_extra": log_extra}


def takes_only_messages(code: str) -> bool:
    """Many functions catch every error and score 0, so on text they would run, and teach nothing."""
    code = re.sub(r"#.*", "", code)
    adapts_to_text = re.search(r"isinstance|type\(|\bcompletions? = ", code)
    return bool(_CONTENT_OF_A_COMPLETION.search(code)) and "except" in code and not adapts_to_text


def may_hide_wanting_messages(code: str) -> bool:
    return bool(re.search(r"""["']content["']""", code)) and "except" in code
