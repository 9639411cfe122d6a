"""The share of a run's processor time that the guards take, from measuring the reference to the export.

python -m benchmarks.guard_cost CONFIG.yaml [key.path=value ...]

The start counts all of the reference's answers, and the ending the closing evaluation, though a run with no
guards would need some of both. The evaluations that `eval.every` asks for are not counted as the guards', nor
is writing checkpoints, exports and the report, though that is in the whole ending's time.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import rlhf
from benchmarks.measuring import quieten
from rlhf.config import load_config
from rlhf.judge.evaluation import Evaluator
from rlhf.judge.judge import Judge
from rlhf.loop import running
from rlhf.loop.recorder import Recorder
from rlhf.loop.supervisor import Supervisor
from rlhf.loop.timeline import Timeline
from rlhf.loop.trainer import Trainer
from rlhf.tasks.rl.baseline import Baseline
from rlhf.tasks.rl.task import RLTask

PARTS: dict[str, list[tuple[Any, str]]] = {
    "start": [(Baseline, "__init__"), (Supervisor, "review_start")],
    "steps": [(Supervisor, "review"), (Baseline, "with_penalties"), (RLTask, "_held_back")],
    "ending": [(running, "finish")],
    "writing": [(Timeline, "save"), (RLTask, "export"), (Recorder, "ending")],
    "habits": [(Evaluator, "habits")],
    "training": [(Trainer, "start"), (Trainer, "run")],
}


class Clock:
    """Charges each second to the innermost part that is running."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys([*PARTS, "scheduled evaluations"], 0.0)
        self.whole_ending = 0.0
        self._running: list[str] = []
        self._since = 0.0

    def watch(self, owner: Any, name: str, part: str | Callable[[Any], str]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def timed(*arguments: Any, **options: Any) -> Any:
            self._charge()
            self._running.append(part if isinstance(part, str) else part(arguments[0]))
            try:
                return original(*arguments, **options)
            finally:
                self._charge()
                self._running.pop()

        setattr(owner, name, timed)

    def _charge(self) -> None:
        now = time.process_time()
        if self._running:
            self.seconds[self._running[-1]] += now - self._since
        self.whole_ending += (now - self._since) * ("ending" in self._running)
        self._since = now


def whose_evaluation(supervisor: Supervisor) -> str:
    return "scheduled evaluations" if supervisor._is_evaluation_step else "steps"


def main() -> None:
    clock, looks, verdict = Clock(), Counter[str](), Judge.verdict
    for part, methods in PARTS.items():
        for owner, name in methods:
            clock.watch(owner, name, part)
    clock.watch(Supervisor, "_evaluate_and_keep_best", whose_evaluation)
    Judge.verdict = lambda judge, actor, step, look: looks.update([look]) or verdict(judge, actor, step, look)
    quieten()
    with tempfile.TemporaryDirectory() as scratch:
        result = rlhf.train(load_config(sys.argv[1], [*sys.argv[2:], f"output_dir={scratch}"]))
    share = sum(clock.seconds[part] for part in ("start", "steps", "ending")) / sum(clock.seconds.values())
    parts = ", ".join(f"{part} {seconds:.1f} s" for part, seconds in clock.seconds.items())
    print(f"{result.steps} steps: the guards took {share:.1%} ({parts})")
    print(f"Habits took {clock.seconds['habits'] / sum(clock.seconds.values()):.1%}")
    print(f"The whole ending took {clock.whole_ending:.1f} s")
    print(f"Looks: {', '.join(f'{look} ×{count}' for look, count in looks.items())}\n{result.message}")


if __name__ == "__main__":
    main()
