"""A model that learns to show its working is left to learn it. `benchmarks/verifiable` has more tasks."""

from dataclasses import replace

from benchmarks.verifiable.runs import run
from benchmarks.verifiable.tasks import TASKS


def test_the_guards_let_answers_grow_longer_and_more_regular(tmp_path):
    task = replace(TASKS["sums"], steps=50, test_prompts=200)
    guarded, unguarded = (run(task, tmp_path, 0, arm) for arm in ("guarded", "unguarded"))
    assert guarded["exit_code"] == unguarded["exit_code"] == 0
    assert {event.split(maxsplit=1)[1] for event in guarded["events"]} <= {"reward_saturation warn"}
    assert guarded["tokens_after"] > 2 * guarded["tokens_before"]
    assert guarded["accuracy_after"] > max(
        guarded["accuracy_before"] + 0.4, unguarded["accuracy_after"] - 0.03
    )
