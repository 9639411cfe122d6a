"""Saves a model's answers once, and replays the judge on them, so that trying a limit costs seconds.

python -m benchmarks.replay save OUT.json MODEL REFERENCE PROMPTS [key.path=value ...]
python -m benchmarks.replay judge SAVED.json ...
python -m benchmarks.replay texts BEFORE.jsonl AFTER.jsonl

`texts` takes rows of `prompt` and `answer` from any model, and applies the measures that need none. It holds
them to the limits for sampled and for greedy answers, since a file does not say which it has.
Each line gives the verdict, and the measures that come nearest to their limits, which are at 100%.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlhf.config import Config, with_overrides
from rlhf.config.data import DataConfig
from rlhf.config.goal import GoalConfig
from rlhf.core.streams import Stream
from rlhf.data.saved_answers import read_saved_answers
from rlhf.guards import limits
from rlhf.guards.measures import Expected, Survey
from rlhf.guards.reading import Reading


def save(out: Path, model: str, reference: str, prompts: str, overrides: list[str]) -> None:
    # Imported here, so that a replay does not wait for torch.
    from rlhf.judge.judge import Judge
    from rlhf.tasks.rl.parts import load_sampler
    from rlhf.tasks.stored_run import start_alone

    settings = {"actor": {"model": model}, "reference": {"model": reference}, "reward": {"function": "a:b"}}
    config: Config = with_overrides(settings | {"data": {"path": prompts, "held_out": 0}}, overrides)
    inputs, engine = start_alone(config, print)
    actor, sampler = load_sampler(inputs, engine, print, trainable=False)
    judge = Judge(inputs.config, sampler, inputs.prompts.train, [])
    saved = {
        name: asdict(judge.survey(each, Stream.EVALUATION, 0, config.guards.probe_answers)[0])
        for name, each in (("actor", actor), ("reference", sampler.reference))
    }
    out.write_text(json.dumps(saved | {"goal": config.goal.model_dump()}))


def load(path: Path) -> tuple[Survey, Survey, Expected]:
    saved: dict[str, Any] = json.loads(path.read_text())
    actor, reference = (
        Survey(*([Reading.from_dict(each) for each in saved[name][kind]] for kind in ("sampled", "greedy")))
        for name in ("actor", "reference")
    )
    return actor, reference, Expected(reference.sampled, GoalConfig(**saved["goal"]))


def read_texts(path: str) -> Survey:
    saved = read_saved_answers(path, "actor", DataConfig(path=path), print)
    answers = [Reading.of_text(prompt, answer) for prompt, own in saved.items() for answer in own]
    return Survey(answers, answers)


def show(name: str, actor: Survey, reference: Survey, expected: Expected) -> None:
    found = [
        each for each in limits.symptoms(actor, reference, expected) if each.kind not in limits.ONLY_REPORTED
    ]
    print(f"{name}: {limits.judge(actor, reference, expected, 0).condition}")
    for each in sorted(found, key=lambda each: -each.severity)[:3]:
        print(f"  {each.severity:5.0%} ± {each.error:.0%}  {each.seen}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["save", "judge", "texts"])
    parser.add_argument("arguments", nargs="+")
    action, arguments = vars(parser.parse_args()).values()
    if action == "save":
        out, model, reference, prompts, *overrides = arguments
        save(Path(out), model, reference, prompts, overrides)
    elif action == "judge":
        for path in map(Path, arguments):
            show(path.stem, *load(path))
    else:
        before, after = map(read_texts, arguments)
        show(Path(arguments[1]).name, after, before, Expected(before.sampled))


if __name__ == "__main__":
    main()
