"""A run's answers beside those of the model that it started from."""

from collections.abc import Sequence
from typing import Any

from rlhf.config.held import Held
from rlhf.config.yaml_file import Overrides, by_key
from rlhf.core.streams import Stream
from rlhf.data.prompt import Content
from rlhf.loop.observer import Observer
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import Floor
from rlhf.runs.from_memory import on_disk_for_now
from rlhf.tasks.rl.parts import load_sampler
from rlhf.tasks.stored_run import StoredRun, whole_of

_HELD_OUT_SHOWN = 4


def answer(
    run: StoredRun, asked: Sequence[Content], overrides: Overrides, observer: Observer
) -> dict[str, Any]:
    """To some held-out prompts if none is asked. Both models get the same random numbers, and no floor."""
    changes: dict[str, Any] = {"guards.enabled": False}  # which would refuse a temperature of 0
    if asked:
        rows = Held.of([{"prompt": prompt} for prompt in asked])
        changes |= whole_of(rows) | {"data.column": None, "data.overlong": "shorten"}
    with on_disk_for_now(run.config(changes | by_key(overrides))) as config:
        inputs, engine = run.start(config, observer.note)
        actor, sampler = load_sampler(inputs, engine, observer.note, trainable=run.needs_restoring)
        run.restore(actor)
    known = inputs.prompts
    prompts = list(known.train if asked else (known.held_out or known.train)[:_HELD_OUT_SHOWN])
    distribution = Distribution(inputs.config.generation, Floor(sampler.vocabulary, 0))
    before, after = (
        sampler.roll_out(model, prompts, Stream.EVALUATION, 0, distribution, with_reference=False).texts
        for model in (sampler.reference, actor)
    )
    rows_out = zip(prompts, before, after, strict=True)
    return {
        "findings": [],
        "examples": [{"prompt": prompt.text, "before": old, "after": new} for prompt, old, new in rows_out],
    }
