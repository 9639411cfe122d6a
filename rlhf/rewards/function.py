"""A reward written as a Python function, called the way TRL calls one."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from inspect import Parameter
from typing import Any
from weakref import finalize

from rlhf.config.reward import RewardSource
from rlhf.core.errors import RewardError
from rlhf.data.prompt import Prompt
from rlhf.rewards.replies import BadScores, as_scores
from rlhf.rewards.user_code import describe_failure, load_function


class FunctionReward:
    def __init__(self, config: RewardSource) -> None:
        given = config.function
        assert given is not None
        self._function = load_function(given) if isinstance(given, str) else given
        self._name = given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
        self._parameters = _parameters_of(self._function)
        self._columns: dict[
            str, None
        ] = {}  # every one seen so far: in blended data a whole batch may lack one
        self._loop: asyncio.AbstractEventLoop | None = None

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> list[float | None]:
        if not answers:
            return []
        self._columns.update((column, None) for prompt in prompts for column in prompt.columns)
        offered = {column: [prompt.columns.get(column) for prompt in prompts] for column in self._columns}
        offered["prompts"] = [prompt.text for prompt in prompts]
        offered["completions"] = list(answers)
        offered["completion_ids"] = [list(tokens) for tokens in answer_tokens]
        positional, keywords = self._arguments(offered)
        try:
            reply = self._function(*positional, **keywords)
            if inspect.isawaitable(reply):
                reply = self._wait_for(reply)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise RewardError(f"The reward function {self._name} raised {describe_failure(error)}") from error
        try:
            return as_scores(reply, len(answers))
        except BadScores as problem:
            raise RewardError(
                f"The reward function {self._name} returned {problem}. "
                "It must return a list with one number, or None, for each completion."
            ) from None

    def _arguments(self, offered: dict[str, list[Any]]) -> tuple[list[Any], dict[str, Any]]:
        """The part of what is on offer that the function's signature accepts."""
        named = [p for p in self._parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        missing = [repr(p.name) for p in named if p.default is p.empty and p.name not in offered]
        if missing:
            raise RewardError(
                f"The reward function {self._name} needs {' and '.join(missing)}, which no column supplies. "
                "It can take prompts, completions, completion_ids and the data's other columns: "
                f"{', '.join(self._columns) or 'none'}. Rename the parameter or give it a default."
            )
        positional = [offered.get(p.name, p.default) for p in named if p.kind is p.POSITIONAL_ONLY]
        if any(p.kind is p.VAR_KEYWORD for p in self._parameters):
            return positional, offered
        accepted = {p.name for p in named if p.kind is not p.POSITIONAL_ONLY}
        return positional, {name: values for name, values in offered.items() if name in accepted}

    def _wait_for(self, reply: Awaitable[Any]) -> Any:
        if self._loop is None:  # one loop for the whole run: async clients bind to the first they meet
            self._loop = asyncio.new_event_loop()
            finalize(self, self._loop.close)
        if not _inside_event_loop():
            return self._loop.run_until_complete(reply)
        with ThreadPoolExecutor(1) as thread:  # a notebook's own loop occupies this thread
            return thread.submit(self._loop.run_until_complete, reply).result()


def _parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    try:
        # A torch module's __call__ takes anything and hands it to forward.
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):  # compiled functions may publish no signature
        return [Parameter(name, Parameter.KEYWORD_ONLY) for name in ("prompts", "completions")]


def _inside_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
