"""Finds the answers on which a call for a whole batch fails, by calling again on halves."""

from collections.abc import Callable, Sequence

from rlhf.core.errors import RewardError
from rlhf.rewards.source import Batch, Context, Score

Call = Callable[[Batch], Sequence[Score]]


class CallFailed(RewardError):
    """One answer may be to blame."""

    def __init__(self, message: str, signature: str = "") -> None:
        super().__init__(message)
        self.signature = signature
        """Equal for two failures of the same kind at the same place."""


def after_failure(error: CallFailed, call: Call, batch: Batch, context: Context) -> list[Score]:
    """The scores of a batch on which `call` has raised `error`. Raises, unless answers are skipped."""
    if len(batch.answers) == 1:
        return [context.fail(error, batch.prompts[0], batch.answers[0])]
    if not context.skips:
        return _blame(error, call, batch, context)
    scores: list[Score] = []
    has_recurred = False
    for half in _halves(batch):
        try:
            scores += call(half)
        except CallFailed as again:
            has_recurred = True
            scores += after_failure(again, call, half, context)
    if not has_recurred:
        context.count("transient_errors")
    return scores


def _blame(error: CallFailed, call: Call, batch: Batch, context: Context) -> list[Score]:
    for half in _halves(batch):
        try:
            call(half)
        except CallFailed as again:
            # A function that needs whole groups fails on a half too, but in another way.
            if again.signature == error.signature:
                return after_failure(again, call, half, context)
        except RewardError:
            break
    raise RewardError(
        f"{str(error).removesuffix('.')}. It did not fail in this way on any one answer alone. "
        f"To go on after such errors, set {context.section}.on_error: skip."
    ) from error.__cause__


def _halves(batch: Batch) -> tuple[Batch, Batch]:
    """Cut between prompts where it can be, so that the other groups are scored whole."""
    prompts, count = batch.prompts, len(batch.prompts)
    cuts = [row for row in range(1, count) if prompts[row].tokens != prompts[row - 1].tokens]
    cut = min(cuts, key=lambda row: abs(2 * row - count), default=count // 2)
    return batch.rows(0, cut), batch.rows(cut, count)
