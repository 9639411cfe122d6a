"""A reward written as a Python function, called the way TRL or verl calls one."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from inspect import Parameter
from typing import Any

from rlhf.config.reward import RewardSource
from rlhf.core.errors import RewardError
from rlhf.data.prompt import Prompt
from rlhf.rewards import trl_convention as trl
from rlhf.rewards import verl_convention as verl
from rlhf.rewards.bisection import CallFailed, after_failure
from rlhf.rewards.event_loop import await_all
from rlhf.rewards.replies import BadScores, as_scores
from rlhf.rewards.source import Batch, Context, Failure, Score
from rlhf.rewards.threads import side_by_side
from rlhf.rewards.user_code import describe_failure, load_function, signature_of, source_code

_RAISED = (Exception, SystemExit, asyncio.CancelledError)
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

    def reads(self, column: str) -> bool:
        return self._asks_for(column) or (self._convention == "verl" and column in verl.COLUMNS)

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> Sequence[Score]:
        if not answers:
            return []
        self._columns.update((column, None) for prompt in prompts for column in prompt.columns)
        batch = Batch(prompts, answers, answer_tokens)
        if self._convention == "verl" and "solution_strs" not in self._named:
            return self._score_each(batch)
        try:
            return self._score_together(batch)
        except CallFailed as error:
            return after_failure(error, self._score_together, batch, self._context)

    def _score_each(self, batch: Batch) -> list[Score]:
        pairs, at_once = list(zip(batch.prompts, batch.answers, strict=True)), self._context.concurrency
        passed = {*verl.ARGUMENTS, *self._named}

        def call(prompt: Prompt, answer: str) -> Any:
            offered = verl.answer_arguments(prompt, answer)
            bound = self._bound({name: offered[name] for name in offered.keys() & passed})
            try:
                return bound()
            except _RAISED as error:
                return self._context.fail(self._failed(error), prompt, answer)

        async def finish(reply: Any, prompt: Prompt, answer: str) -> Any:
            try:
                return await reply if inspect.isawaitable(reply) else reply
            except _RAISED as error:
                return self._context.fail(self._failed(error), prompt, answer)

        replies = side_by_side([partial(call, *pair) for pair in pairs], at_once or 1)
        if any(map(inspect.isawaitable, replies)):
            replies = await_all([finish(r, *pair) for r, pair in zip(replies, pairs, strict=True)], at_once)
        numbers = [None if isinstance(r, Failure) else verl.score_of(r, self._context) for r in replies]
        scores = self._checked(numbers, len(pairs))
        return [r if isinstance(r, Failure) else score for r, score in zip(replies, scores, strict=True)]

    def _score_together(self, batch: Batch) -> list[float | None]:
        logged = {name: list(values) for name, values in self._context.figures.items()}
        was_open = self._convention == "auto"
        try:
            if self._convention == "verl":
                reply = self._call_as_verl(batch)
            else:
                reply = self._first_call(batch) if was_open else self._call_as_trl(batch, self._convention)
        except CallFailed:  # a call that failed has logged nothing, and settled nothing
            self._context.figures = logged
            if was_open:
                self._convention = "auto"
            raise
        return self._checked(reply, len(batch.answers))

    def _checked(self, reply: Any, count: int) -> list[float | None]:
        try:
            return as_scores(reply, count)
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
        if not any(prompt.messages for prompt in batch.prompts):
            return self._call_as_trl(batch, "text")
        if trl.takes_only_messages(self._code):
            return self._switch_to_messages(batch)
        try:
            reply = self._call_as_trl(batch, "text")
        except CallFailed as on_text:
            if not isinstance(on_text.__cause__, trl.SIGNS_OF_WANTING_MESSAGES):
                raise
            self._context.figures.clear()
            try:
                return self._switch_to_messages(batch)
            except CallFailed as on_messages:
                also = describe_failure(on_messages.__cause__ or on_messages)
                both = f"{on_text} With messages it raised {also}."
                raise CallFailed(both, on_messages.signature) from on_text.__cause__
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
        offered |= {
            column: [prompt.columns.get(column) for prompt in batch.prompts] for column in self._columns
        }
        return self._call(offered | trl.batch_arguments(*batch, as_messages))

    def _call_as_verl(self, batch: Batch) -> Any:
        rows = [verl.answer_arguments(*pair) for pair in zip(batch.prompts, batch.answers, strict=True)]
        whole = [name for name in verl.ARGUMENTS if all(name in row for row in rows)]
        replies = self._call({f"{name}s": [row[name] for row in rows] for name in whole})
        if not isinstance(replies, list | tuple):
            return replies
        return [verl.score_of(reply, self._context) for reply in replies]

    def _call(self, offered: dict[str, Any]) -> Any:
        async def finish(reply: Awaitable[Any]) -> Any:
            try:
                return await reply
            except _RAISED as error:  # a SystemExit must not reach the loop
                raise self._failed(error) from error

        bound = self._bound(offered)
        try:
            reply = bound()
        except _RAISED as error:
            raise self._failed(error) from error
        return await_all([finish(reply)], 1)[0] if inspect.isawaitable(reply) else reply

    def _failed(self, error: BaseException) -> CallFailed:
        hint = ""
        if (
            self._convention == "text"
            and not self._is_told
            and isinstance(error, trl.SIGNS_OF_WANTING_MESSAGES)
        ):
            hint = f". {_CONVENTIONS}"
        elif (self._context.concurrency or 1) > 1 and "thread" in str(error):
            hint = f". If it cannot run in a thread, set {self._context.section}.concurrency: 1."
        message = f"The reward function {self._name} raised {describe_failure(error)}{hint}"
        failed = CallFailed(message, signature_of(error))
        failed.__cause__ = error
        return failed

    def _asks_for(self, name: str) -> bool:
        in_code = self._takes_any and re.search(rf"""["']{re.escape(name)}["']""", self._code)
        return name in self._named or bool(in_code)

    def _bound(self, offered: dict[str, Any]) -> Callable[[], Any]:
        """The function, with the part of what is on offer that its signature accepts."""
        named = self._named.values()
        if missing := [repr(p.name) for p in named if p.default is p.empty and p.name not in offered]:
            raise RewardError(
                f"The reward function {self._name} needs {' and '.join(missing)}, which no column supplies. "
                f"{self._on_offer()}"
            )
        positional = [offered.get(p.name, p.default) for p in named if p.kind is p.POSITIONAL_ONLY]
        if self._takes_any:
            return partial(self._function, *positional, **offered)
        accepted = {p.name for p in named if p.kind is not p.POSITIONAL_ONLY}
        return partial(
            self._function, *positional, **{name: offered[name] for name in offered.keys() & accepted}
        )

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


def _parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    try:
        # A torch module's __call__ takes anything and hands it to forward.
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):  # compiled functions may publish no signature
        return [Parameter(name, Parameter.KEYWORD_ONLY) for name in ("prompts", "completions")]
