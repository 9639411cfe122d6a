"""A reward written as a Python function, called the way TRL or verl calls one."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from inspect import Parameter
from typing import Any
from weakref import finalize

from rlhf.config.reward import RewardSource
from rlhf.core.errors import RewardError
from rlhf.data.prompt import Prompt
from rlhf.rewards import trl_convention as trl
from rlhf.rewards import verl_convention as verl
from rlhf.rewards.replies import BadScores, as_scores
from rlhf.rewards.source import Context
from rlhf.rewards.user_code import describe_failure, load_function, source_code

Batch = tuple[Sequence[Prompt], Sequence[str], Sequence[list[int]]]

_CONVENTIONS = (
    "If it was written for lists of messages or for verl, set reward.convention to messages or verl."
)


class FunctionReward:
    def __init__(self, config: RewardSource, context: Context | None = None) -> None:
        given = config.function
        assert given is not None
        self._context = context or Context()
        self._function = load_function(given) if isinstance(given, str) else given
        self._name = given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
        parameters = _parameters_of(self._function)
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._code = source_code(self._function)
        self._is_told = config.convention != "auto"
        self._convention: str = config.convention
        if not self._is_told and verl.is_verls(self._named):
            self._convention = "verl"
        self._columns: dict[str, None] = {}  # all seen so far: in blended data a whole batch may lack one
        self._loop: asyncio.AbstractEventLoop | None = None

    def reads(self, column: str) -> bool:
        return self._asks_for(column) or (self._convention == "verl" and column in verl.COLUMNS)

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> list[float | None]:
        if not answers:
            return []
        self._columns.update((column, None) for prompt in prompts for column in prompt.columns)
        batch = prompts, answers, answer_tokens
        if self._convention == "verl":
            reply = self._call_as_verl(prompts, answers)
        elif self._convention == "auto":
            reply = self._first_call(batch)
        else:
            reply = self._call_as_trl(batch, self._convention)
        try:
            return as_scores(reply, len(answers))
        except BadScores as problem:
            wanted = "a list with one number, or None, for each completion"
            if self._convention == "verl":
                wanted = "a number, or a dict with a number under 'score'"
            raise RewardError(
                f"The reward function {self._name} returned {problem}. It must return {wanted}."
            ) from None

    def _first_call(self, batch: Batch) -> Any:
        """Settles the convention. A function that works on text gets text, even from conversations."""
        self._convention = "text"
        if not any(prompt.messages for prompt in batch[0]):
            return self._call_as_trl(batch, "text")
        if trl.takes_only_messages(self._code):
            return self._switch_to_messages(batch)
        try:
            reply = self._call_as_trl(batch, "text")
        except RewardError as on_text:
            if not isinstance(on_text.__cause__, trl.SIGNS_OF_WANTING_MESSAGES):
                raise
            self._context.figures.clear()
            try:
                return self._switch_to_messages(batch)
            except RewardError as on_messages:
                also = describe_failure(on_messages.__cause__ or on_messages)
                raise RewardError(f"{on_text} With messages it raised {also}.") from on_text.__cause__
        if trl.may_hide_wanting_messages(self._code):
            self._context.note(f"The reward function {self._name} gets text. {_CONVENTIONS}")
        return reply

    def _switch_to_messages(self, batch: Batch) -> Any:
        reply = self._call_as_trl(batch, "messages")
        self._convention = "messages"
        self._context.note(
            f"The reward function {self._name} gets lists of messages. For text, set reward.convention: text."
        )
        return reply

    def _call_as_trl(self, batch: Batch, convention: str) -> Any:
        as_messages = convention == "messages"
        # A function of text may take all its other keywords for columns.
        offered = {
            name: value
            for name, value in trl.trainer_arguments(self._context).items()
            if as_messages or self._asks_for(name)
        }
        offered |= {column: [prompt.columns.get(column) for prompt in batch[0]] for column in self._columns}
        return self._call([offered | trl.batch_arguments(*batch, as_messages)])[0]

    def _call_as_verl(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> Any:
        rows = [verl.answer_arguments(*pair) for pair in zip(prompts, answers, strict=True)]
        if "solution_strs" in self._named:
            whole = [name for name in verl.ARGUMENTS if all(name in row for row in rows)]
            replies = self._call([{f"{name}s": [row[name] for row in rows] for name in whole}])[0]
        else:
            passed = {*verl.ARGUMENTS, *self._named}
            replies = self._call([{name: row[name] for name in row.keys() & passed} for row in rows])
        if not isinstance(replies, list | tuple):
            return replies
        return [verl.score_of(reply, self._context) for reply in replies]

    def _call(self, offers: list[dict[str, Any]]) -> list[Any]:
        """Once for each offer. An async function's calls run side by side."""
        calls = [self._arguments(offered) for offered in offers]
        try:
            replies = [self._function(*positional, **keywords) for positional, keywords in calls]
            return self._wait_for(_all_of(replies)) if inspect.isawaitable(replies[0]) else replies
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            is_open = self._convention == "text" and not self._is_told
            hint = f". {_CONVENTIONS}" * (is_open and isinstance(error, trl.SIGNS_OF_WANTING_MESSAGES))
            raise RewardError(
                f"The reward function {self._name} raised {describe_failure(error)}{hint}"
            ) from error

    def _asks_for(self, name: str) -> bool:
        in_code = self._takes_any and re.search(rf"""["']{re.escape(name)}["']""", self._code)
        return name in self._named or bool(in_code)

    def _arguments(self, offered: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The part of what is on offer that the function's signature accepts."""
        named = self._named.values()
        if missing := [repr(p.name) for p in named if p.default is p.empty and p.name not in offered]:
            raise RewardError(
                f"The reward function {self._name} needs {' and '.join(missing)}, which no column supplies. "
                f"{self._on_offer()}"
            )
        positional = [offered.get(p.name, p.default) for p in named if p.kind is p.POSITIONAL_ONLY]
        if self._takes_any:
            return positional, offered
        accepted = {p.name for p in named if p.kind is not p.POSITIONAL_ONLY}
        return positional, {name: values for name, values in offered.items() if name in accepted}

    def _on_offer(self) -> str:
        columns = ", ".join(self._columns) or "none"
        if self._convention == "verl":
            return (
                f"Under reward.convention verl it can take {', '.join(verl.ARGUMENTS)}. The truth is the "
                f"row's reward_model.ground_truth, or its ground_truth. The data's other columns: {columns}."
            )
        return (
            f"It can take prompts, completions, completion_ids and the data's other columns: {columns}. "
            "Rename the parameter or give it a default; for a function of verl's, set reward.convention."
        )

    def _wait_for(self, reply: Awaitable[Any]) -> Any:
        if self._loop is None:  # one loop for the whole run: async clients bind to the first they meet
            self._loop = asyncio.new_event_loop()
            finalize(self, self._loop.close)
        if not _inside_event_loop():
            return self._loop.run_until_complete(reply)
        with ThreadPoolExecutor(1) as thread:  # a notebook's own loop occupies this thread
            return thread.submit(self._loop.run_until_complete, reply).result()


async def _all_of(replies: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*replies) if len(replies) > 1 else [await replies[0]]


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
