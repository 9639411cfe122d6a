"""What a finished run gained, in a sentence or two."""

import math
from collections.abc import Callable
from typing import Any

_CAUSES = {
    "guards_oppose_reward": "the guards held back the answers that the reward likes best",
    "reward_overoptimized": "the second opinion only fell",
    "reward_saturation": "nearly all answers got the same reward",
    "no_signal": "the answers to a prompt nearly always got the same reward",
}


def describe_gain(
    evaluation: dict[str, Any] | None, has_warned: Callable[[str], bool], lost_steps: bool
) -> str:
    if evaluation is None:
        return "Its gain was not measured: `rlhf eval` does that."
    if not evaluation["answers"]:
        return "It learned nothing that can be measured: the reward scored none of the held-out answers."
    prompts = "held-out" if evaluation["held_out"] else "training"
    gain, (low, high) = evaluation["gain"], evaluation["gain_interval"]
    unit = "σ"
    if not math.isfinite(gain):  # the reference's scores have no spread
        gain, (low, high), unit = evaluation["raw_gain"], evaluation["raw_gain_interval"], " points"
    stated = f"Gain on {prompts} prompts: {gain:+.2f}{unit} (95%: {low:+.2f} to {high:+.2f})."
    if low > 0:
        return stated
    causes = [cause for kind, cause in _CAUSES.items() if has_warned(kind)]
    if lost_steps:
        causes.append("its steps were skipped, or undone for the faults in events.jsonl")
    why = causes[0] if causes else "there may have been too few steps, or too low a learning rate"
    return f"{stated} It learned nothing{' that these answers can show' * (gain > 0)}: {why}."
