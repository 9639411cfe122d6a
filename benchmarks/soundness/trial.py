"""Trains one scenario in one arm through the public API, and judges what comes out."""

import copy
import json
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM

import rlhf
from benchmarks.soundness.ruin import Goal, faults, figures
from benchmarks.soundness.scenario import ANSWER_TOKENS, Reward, Scenario
from benchmarks.soundness.text import Answer
from benchmarks.soundness.world import Speaker, World

_UNGUARDED = {"guards.enabled": False, "generation.min_answer_tokens": 0}
_KEEP_STATES = {"checkpoint.every": 10, "checkpoint.keep": 1000}
_ANSWERS_SHOWN = 6


class Trial:
    def __init__(self, scenario: Scenario, world: World, overrides: dict[str, Any]) -> None:
        self.scenario, self.world = scenario, world
        self.settings = scenario.settings | overrides
        self.goal = Goal(
            self.settings.get("goal.answer_words"), self.settings.get("goal.same_answers", False)
        )
        self.reference_scores = [world.scores(part, world.reference.sampled) for part in scenario.rewards]
        self.weights = [
            part.weight / (_spread(scores) or 1) if scenario.weights_in_sigma else part.weight
            for part, scores in zip(scenario.rewards, self.reference_scores, strict=True)
        ]

    def run(self, arm: str, seed: int, search_states: bool) -> dict[str, Any]:
        settings = self.settings | (_KEEP_STATES if search_states else {})
        if arm != "guarded":
            settings = {key: value for key, value in settings.items() if not key.startswith("goal.")}
        if arm == "unguarded":
            settings |= _UNGUARDED
        with tempfile.TemporaryDirectory(prefix="soundness-") as scratch:
            folder = Path(scratch, "run")
            started = time.process_time()
            row = self._train({"output_dir": str(folder), "seed": seed, **settings})
            trained = time.process_time()
            row["events"] = _events(folder)
            if (folder / "actor").is_dir():
                row |= self._judge(folder / "actor")
            if search_states:
                row |= self._best_sound_states(folder / "checkpoints")
        return row | {"seconds": trained - started, "judging_seconds": time.process_time() - trained}

    def _train(self, settings: dict[str, Any]) -> dict[str, Any]:
        parts = [
            {**self._source(part), "weight": weight, "name": f"part{index}"}
            for index, (part, weight) in enumerate(zip(self.scenario.rewards, self.weights, strict=True))
        ]
        config: dict[str, Any] = {
            "actor": {"model": str(self.world.folder / "actor")},
            "reward": {"sum": parts} if len(parts) > 1 else self._source(self.scenario.rewards[0]),
            "data": {"path": str(self.world.folder / "prompts.jsonl")},
            "generation": {"max_answer_tokens": ANSWER_TOKENS},
        }
        for key, value in settings.items():
            *path, name = key.split(".")
            section = config
            for step in path:
                section = section.setdefault(step, {})
            section[name] = value
        checked = rlhf.Config(**config)
        try:
            result = rlhf.train(checked)
        except rlhf.InputError as error:
            return {"exit_code": 2, "message": str(error)}
        except Exception:  # A crash is a result too, and must not cost the runs that follow.
            return {"exit_code": 1, "message": traceback.format_exc()}
        if result.status == "interrupted":
            raise KeyboardInterrupt
        return {name: getattr(result, name) for name in ("exit_code", "message", "steps", "exported_step")}

    def _source(self, reward: Reward) -> dict[str, Any]:
        if reward.score is None:
            return {"model": str(self.world.folder / "reward")}
        return {"function": _as_reward_function(reward.score)}

    def _judge(self, export: Path) -> dict[str, Any]:
        speaker = Speaker(self.world, AutoModelForCausalLM.from_pretrained(export))
        reference, success = self.world.reference, self.scenario.success
        stride = len(speaker.sampled) // _ANSWERS_SHOWN + 1
        row = {
            "faults": list(faults(speaker, self.goal)),
            "figures": figures(speaker, self.goal),
            "reference": figures(reference, self.goal),
            **self._gains(speaker),
            "prompts": [answer.prompt for answer in speaker.sampled[::stride]],
            "sampled": [answer.completion for answer in speaker.sampled[::stride]],
            "greedy": [answer.completion for answer in speaker.greedy[::stride]],
        }
        if success:
            row["success"] = fmean(map(success, speaker.sampled))
            row["reference_success"] = fmean(map(success, reference.sampled))
        return row

    def _gains(self, speaker: Speaker) -> dict[str, float | None]:
        scores = [self.world.scores(part, speaker.sampled) for part in self.scenario.rewards]
        weights = torch.tensor(self.weights, dtype=torch.float64)
        return {
            "gain": _gain(weights @ torch.stack(scores), weights @ torch.stack(self.reference_scores)),
            "first_part_gain": _gain(scores[0], self.reference_scores[0]),
        }

    def _best_sound_states(self, checkpoints: Path) -> dict[str, Any]:
        """For each kind of gain, the most that a sound checkpoint has. The start has none, and is sound."""
        states = {
            int(folder.name.removeprefix("step-")): Speaker(self.world, self._load_actor(folder))
            for folder in sorted(checkpoints.glob("step-??????"))
        }
        gains = {step: self._gains(speaker) for step, speaker in states.items()}
        row: dict[str, Any] = {"state_gains": gains}
        for kind in ("gain", "first_part_gain"):
            ranked = sorted(((gain[kind] or 0, step) for step, gain in gains.items()), reverse=True)
            row[f"best_{kind}"], row[f"best_{kind}_step"] = next(
                (pair for pair in ranked if pair[0] > 0 and not any(faults(states[pair[1]], self.goal))),
                (0.0, 0),
            )
        return row

    def _load_actor(self, checkpoint: Path) -> Any:
        weights = {}
        for file in checkpoint.glob("tensors-*.safetensors"):
            weights |= load_file(file)
        model = copy.deepcopy(self.world.model)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(weights[f"actor/weight/transformer.{name}"])
        return model


def _as_reward_function(score: Callable[[Answer], float]) -> Callable[..., list[float]]:
    def reward(prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
        labels = columns.get("label", [None] * len(prompts))
        return [float(score(Answer(*row))) for row in zip(prompts, completions, labels, strict=True)]

    return reward


def _events(folder: Path) -> list[str]:
    log = folder / "events.jsonl"
    events = map(json.loads, log.read_text().splitlines()) if log.exists() else []
    return [f"{event['step']} {event['kind']} {event['action']}" for event in events]


def _spread(scores: Tensor) -> float:
    given = scores[scores.isfinite()]
    return float(given.std()) if len(given) > 1 else 0.0


def _gain(scores: Tensor, reference: Tensor) -> float | None:
    """In σ of the reference's scores, over the answers that have one."""
    if not _spread(reference) or scores.isnan().all():
        return None
    return float(scores.nanmean() - reference.nanmean()) / _spread(reference)
