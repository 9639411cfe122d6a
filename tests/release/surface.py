"""What programs can rely on, one fact a line, as seen from outside.

released/ holds the facts of a402854: `python -m tests.release.surface`, with this folder copied into it.
"""

import dataclasses
import inspect
import math
import re
import signal
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import yaml
from pydantic import BaseModel

import rlhf
from tests.release.stored_runs import CHECKOUT, STORED, python

RELEASED = Path(__file__).parent / "released"
_LAUNCHER = CHECKOUT / "launch" / "main.py"
_ACTOR, _REWARD, _PROMPTS = STORED / "models" / "actor", STORED / "models" / "reward", STORED / "prompts.txt"


def commands(folder):
    listing = python(folder, "-m", "rlhf", "--help").stdout.partition("Commands:")[2]
    for name in re.findall(r"^  (\w+)", listing, re.MULTILINE):
        text = python(folder, "-m", "rlhf", name, "--help").stdout
        usage = text.partition("\n\n")[0].partition("[OPTIONS]")[2].split()
        yield f"rlhf {name} needs {sum(not word.startswith('[') for word in usage)} arguments"
        if any("KEY.PATH=VALUE" in word for word in usage):
            yield f"rlhf {name} takes overrides"
        for flag, value, meaning in _options(text):
            yield f"rlhf {name} {flag} {'takes a value' if value else 'is a switch'}"
            for default in re.findall(r"\[default:\s+([^;\]]+)", meaning):
                yield f"rlhf {name} {flag} defaults to {default}"


def deepspeed_chat(folder):
    for flag, value, _ in _options(python(folder, _LAUNCHER, "--help").stdout):
        kind = "takes values" if "..." in value else "takes a value" if value else "is a switch"
        yield f"launch/main.py {flag} {kind}"
        for choice in value.strip(" {}").split(",") if "{" in value else ():
            yield f"launch/main.py {flag} accepts {choice}"
    models = ("--actor_model_name_or_path", _ACTOR, "--critic_model_name_or_path", _REWARD)
    quick = ("guards.probe_answers=16", "eval.answers=0")
    done = python(folder, _LAUNCHER, *models, "--data_path", _PROMPTS, "--output_dir", "launched", *quick)
    yield f"launch/main.py exits {done.returncode} after a healthy run"
    plain = dict(_leaves(_config().model_dump()))
    for key, value in _leaves(yaml.safe_load((folder / "launched" / "config.yaml").read_text())):
        is_ours = key.endswith(("model", "function", "path", "output_dir")) or f"{key}={value}" in quick
        if not is_ours and value != plain[key]:
            yield f"launch/main.py by default sets {key} to {value!r}"


def config_keys(folder):
    _config()  # no further key has become required
    yield from _keys(rlhf.Config, "")


def exit_statuses(folder):
    def train(name, reward):
        return rlhf.train(_config(folder / name, reward))

    def interrupting(name):
        def reward(completions):
            if (folder / name / "metrics.jsonl").exists():
                signal.raise_signal(getattr(signal, name))
            return [len(answer) for answer in completions]

        return reward

    def status(*arguments):
        return python(folder, "-m", "rlhf", *arguments).returncode

    results = {
        "healthy": train("healthy", lambda completions: [answer.count("cat") for answer in completions]),
        "broken": train("broken", lambda completions: [math.nan] * len(completions)),
        **{name: train(name, interrupting(name)) for name in ("SIGINT", "SIGTERM")},
    }
    for name, result in results.items():
        yield f"a {name} run ends as {result.status} with exit code {result.exit_code}"
    for path in (folder / "healthy").iterdir():
        if not path.name.startswith("."):
            yield f"a healthy run writes {path.name}"
    for name in ("healthy", "broken"):
        yield f"rlhf report exits {status('report', name)} on a {name} run"
    for name in ("train", "check", "report"):
        yield f"rlhf {name} exits {status(name, 'missing')} on a missing file"
    yield f"launch/main.py exits {python(folder, _LAUNCHER, '--unheard_of').returncode} on an unknown flag"


def python_names(folder):
    for name in rlhf.__all__:
        yield f"rlhf.{name} is exported"
        for base in getattr(getattr(rlhf, name), "__mro__", ()):
            if base.__name__ in ("ValueError", "BaseModel", "TrainerCallback"):
                yield f"rlhf.{name} is a {base.__name__}"
    for name in ("train", "GuardCallback", "Result"):
        parameters = inspect.signature(getattr(rlhf, name)).parameters.values()
        if name != "Result":  # which only train makes
            yield f"rlhf.{name} needs {[p.name for p in parameters if p.default is p.empty]}"
        for place, parameter in enumerate(parameters):
            yield f"rlhf.{name} has {parameter.name}"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and name != "Result":
                yield f"rlhf.{name} has {parameter.name} in place {place}"
            if parameter.default is not parameter.empty:
                yield f"rlhf.{name} has {parameter.name} with default {parameter.default!r}"
    hints = get_type_hints(rlhf.Result)
    for status in _choices(hints["status"]):
        yield f"rlhf.Result.status may be {status}"
    for field in dataclasses.fields(get_args(hints["events"])[0]):
        yield f"each of rlhf.Result.events has {field.name}"
    callback = rlhf.GuardCallback()
    for name in ("findings", "stopped_by", "skipped_steps"):
        yield f"rlhf.GuardCallback().{name} starts as {getattr(callback, name)!r}"


PARTS = (commands, deepspeed_chat, config_keys, exit_statuses, python_names)


def _options(help_text):
    """Each flag, what stands for its value, and the words about it."""
    return re.findall(r"^  (--[\w-]+)((?: \S+)*)(.*(?:\n   .*)*)", help_text, re.MULTILINE)


def _config(output_dir=None, reward="rewards.py:score"):
    needed = {"actor": {"model": _ACTOR}, "reward": {"function": reward}, "data": {"path": _PROMPTS}}
    short = {"train": {"steps": 3}, "generation": {"max_answer_tokens": 10}, "output_dir": output_dir}
    return rlhf.Config(**needed, **(short if output_dir else {}))


def _leaves(settings, prefix=""):
    for key, value in settings.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _types(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from _types(argument)


def _choices(annotation):
    return [choice for kind in _types(annotation) if get_origin(kind) is Literal for choice in get_args(kind)]


def _keys(section, prefix):
    for name, field in section.model_fields.items():
        key = prefix + name
        yield f"{key} is a key"
        if not field.is_required():
            default = field.get_default(call_default_factory=True)
            if not isinstance(default, BaseModel):
                yield f"{key} defaults to {default!r}"
        for choice in _choices(field.annotation):
            yield f"{key} accepts {choice!r}"
        for kind in _types(field.annotation):
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from _keys(kind, f"{key}.")


if __name__ == "__main__":
    RELEASED.mkdir()
    for part in PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            facts = sorted(part(Path(scratch)))
        (RELEASED / f"{part.__name__}.txt").write_text("".join(f"{fact}\n" for fact in facts))
