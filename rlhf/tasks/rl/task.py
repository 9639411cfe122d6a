"""One step of RL: sample answers, score them, shape the scores, update."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from rlhf.algorithms.kl import KLController
from rlhf.algorithms.registry import ALGORITHMS
from rlhf.core.estimate import Estimate
from rlhf.core.findings import Finding
from rlhf.core.stateful import Stateful
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Engine, Learner
from rlhf.guards.detectors import has_lost_its_weight
from rlhf.guards.history import StepNumbers
from rlhf.guards.limits import Verdict
from rlhf.guards.measures import summary
from rlhf.judge.evaluation import Evaluator
from rlhf.judge.judge import Judge, Look
from rlhf.loop.schedule import total_steps
from rlhf.loop.task import Evaluation, Step, StepPlan
from rlhf.loop.updates import Updates
from rlhf.rewards.junk import profile_reward
from rlhf.rewards.total import Scores
from rlhf.rollout.sampler import Rollout
from rlhf.runs.export import can_export_adapter, export, export_adapter, store_actors_adapter
from rlhf.serving.start import backend_for
from rlhf.tasks.inputs import Inputs
from rlhf.tasks.rl import origin
from rlhf.tasks.rl.baseline import Baseline
from rlhf.tasks.rl.batches import Batch, Draws, flat_group_share, replace_flat_groups, teaches
from rlhf.tasks.rl.gains import as_evaluation
from rlhf.tasks.rl.off_policy import off_policy_figures
from rlhf.tasks.rl.parts import load_parts
from rlhf.tasks.rl.stall_watch import StallWatch
from rlhf.tasks.rl.update import Updater

_QUICK_JUNK_PAIRS = 16


class RLTask:
    def __init__(self, inputs: Inputs, engine: Engine, note: Callable[[str], None]) -> None:
        config, prompts = inputs.config, inputs.prompts
        self.config, self.engine, self._note = config, engine, note
        self.examples = len(prompts.train) * config.answers_per_prompt
        parts = self.parts = load_parts(inputs, engine, note, trainable=True)
        self.actor = cast(Learner, parts.actor)
        self.algorithm = ALGORITHMS[config.algorithm](config, engine, self.actor)
        self.learners = {"actor": self.actor, **self.algorithm.learners}
        self.updater = Updater(inputs, engine, self.actor, self.algorithm)
        for line in self.updater.pretraining_text.notes if self.updater.pretraining_text else ():
            note(line)
        self.judge = Judge(config, parts.sampler, prompts.train, prompts.held_out)
        self.evaluator = Evaluator(
            parts.sampler, [parts.reward, *parts.second_opinions], prompts, config.eval.answers
        )
        self.kl = KLController(config.kl.coefficient, config.kl.target)
        self.states: dict[str, Stateful] = {"kl_factor": self.kl, **self.algorithm.states}
        self.states["auto_rate"] = self.updater.rates.controller
        self.rewound = list(self.algorithm.states)
        self.origin = origin.of_settings(config) | origin.of_contents(prompts, parts, self.learners)
        self._prompts, self._draws, self._held = prompts, Draws(config, prompts.train), ExitStack()

    def begin(self, stored: dict[str, Any] | None, junk_pairs: int = _QUICK_JUNK_PAIRS) -> list[Finding]:
        sampler = self.parts.sampler
        backend = backend_for(self.config, self.engine, self.actor, sampler, self._prompts, self._note)
        sampler.backend = self._held.enter_context(backend)
        self._note("Measuring the reference's answers")
        baseline = self.states["baseline"] = self.baseline = Baseline(self.config, self.judge)
        last_step = total_steps(self.config.train, self.examples)
        self._stalls = StallWatch(self.config, self.actor, self.engine.ranks, baseline.rollout, last_step)
        self.variation = self.states["variation"] = self._stalls.variation
        if stored:
            baseline.load_state_dict(stored["baseline"])
            if baseline.calibration.mean is None:
                baseline.calibrate(self.parts.reward)
            return []
        rollout, scores = baseline.rollout, baseline.calibrate(self.parts.reward)
        self.variation.observe(scores.sources)
        self.reference_scores = scores
        self.algorithm.calibrate(rollout.answers)

        def score(prompts: Sequence[Prompt], texts: Sequence[str]) -> list[float]:
            return self.parts.reward.score_texts(
                prompts, texts, self.parts.sampler.vocabulary.tokenizer
            ).total

        profile = profile_reward(
            score, rollout.prompts, rollout.texts, scores.total, junk_pairs, self.config.goal
        )
        self.reward_profile = profile
        return profile.findings(baseline.floor > 2 or baseline.holds_back_two_words) if profile else []

    def step(self, plan: StepPlan) -> Step:
        self.parts.reward.seed(plan.step)
        kl_coefficient = self.kl.coefficient(plan.tightness)
        self._look_ahead(plan)
        first, scores, calibrated = self._draw(plan, kl_coefficient)
        off_policy = off_policy_figures(
            first.rollout.answers, self.actor.version, self.config.vllm.max_weight, self.engine.ranks
        )
        redraws = (self._draw(plan, kl_coefficient, 1 + index)[0] for index in range(self._draws.redraws))
        batch = replace_flat_groups(first, redraws, self.config.answers_per_prompt)
        updates = self.updater.update(batch.rollout, batch.signals, kl_coefficient, plan)
        # What is logged and guarded is the first draw: a group of empty answers is flat, and gets replaced.
        rollout = first.rollout
        if updates.count:
            self.kl.observe(fmean(answer.kl for answer in rollout.stats), plan.tightness)
        row = {"step": plan.step, **self._measure(rollout, scores, updates, kl_coefficient), **off_policy}
        if (size := self.config.answers_per_prompt) > 1:
            row["flat_group_share"] = flat_group_share(scores.total, size)
        if self._draws.redraws:
            row["replaced_group_share"] = batch.replaced * size / len(batch.signals)
        numbers = StepNumbers(
            row,
            rollout.readings,
            [signal for signal in calibrated if math.isfinite(signal)],
            self.baseline.rollout.readings,
            updates.fault,
            updates.overflow,
            self._held_back(rollout, scores),
            self._sampler_disagrees(updates) or has_lost_its_weight(row),
            self._stalls.observe(plan, scores.sources, teaches(batch.signals, size), updates),
        )
        return Step(row, self._samples(plan.step, rollout, scores), numbers)

    def roll_out(self, position: int, redraw: int = 0, with_kl: bool = True) -> Rollout:
        # The floor is watched against the reference's wish to end, and PPO's rows always hold the KL.
        with_reference = with_kl or self.baseline.floor > 0 or self.config.has_critic
        draw = self._draws.at(position, redraw)
        return self.parts.sampler.roll_out(self.actor, *draw, self.baseline.distribution, with_reference)

    def score(self, rollout: Rollout) -> Scores:
        if rollout.fault:
            return Scores([math.nan] * len(rollout.texts), {})
        return self.parts.reward.score_answers(rollout.answers)

    def reference_figures(self) -> dict[str, Any]:
        return self.baseline.summary()

    def verdict(self, step: int, look: Look = "probe") -> Verdict:
        for learner in self.learners.values():
            learner.make_room()
        # Another model's damage counts against the present state, but not against an earlier actor's.
        for owner, learner in self.learners.items():
            if (learner is self.actor or look != "screen") and (name := learner.broken_weight()):
                return Verdict.non_finite(step, f"weights in the {owner}'s {name}")
        return self.judge.verdict(self.actor, step, look)

    def evaluate(self, admission: Verdict | None = None) -> Evaluation | None:
        if not self.config.eval.answers:
            return None
        admitted = admission.rollout if admission else None
        report, answers = self.evaluator.evaluate(self.actor, admitted, self.judge.held_out_reference)
        habits = partial(self.evaluator.habits, answers, self.config.goal, note=self._note)
        return replace(as_evaluation(report), habits=habits)

    def export(self, learner: str, folder: Path) -> None:
        model, vocabulary, ranks = self.learners[learner], self.parts.sampler.vocabulary, self.engine.ranks
        if folder.name == "actor":  # first: it is small, and is all that the run has learned
            store_actors_adapter(model, vocabulary, folder.parent, ranks)
        write = export_adapter if model is not self.actor and can_export_adapter(model) else export
        write(model, vocabulary, folder, ranks)

    def close(self) -> None:
        self._held.close()

    def _look_ahead(self, plan: StepPlan) -> None:
        """Before this step's batch is waited for, so that the next is sampled while that one is scored."""
        if not self.config.train.steps_ahead:
            return
        for ahead in (0,) if plan.is_last else (0, 1):
            draw = self._draws.at(plan.position + ahead * self.config.train.batch_size)
            then = partial(self.parts.reward.score_ahead, plan.step + ahead)
            self.parts.sampler.look_ahead(*draw, self.baseline.distribution, then)

    def _samples(self, step: int, rollout: Rollout, scores: Scores) -> list[dict[str, Any]]:
        """One answer from each group, before a second from any."""
        rows = sorted(range(len(rollout.prompts)), key=lambda row: row % self.config.answers_per_prompt)
        return [
            {"step": step, "prompt": rollout.prompts[row].text, "answer": rollout.texts[row]}
            | scores.of_answer(row)
            | {"columns": rollout.prompts[row].shown_columns()}
            for row in sorted(rows[: self.config.log.samples])
        ]

    def _held_back(self, rollout: Rollout, scores: Scores) -> list[tuple[float, str]]:
        held = zip(scores.total, map(self.baseline.held_back_for, rollout.readings), strict=True)
        return [(score, kind or "") for score, kind in held if math.isfinite(score)]

    def _sampler_disagrees(self, updates: Updates) -> bool:
        gap = updates.mean("logprob_mismatch") or 0.0
        if self.engine.dtype.itemsize == 4:
            return gap > 0.05
        return gap > 1 and updates.figures["approximate_kl"][0] > 0.02  # in 16 bits, single tokens do stray

    def _draw(
        self, plan: StepPlan, kl_coefficient: float, redraw: int = 0
    ) -> tuple[Batch, Scores, list[float]]:
        """With its scores: raw, and calibrated."""
        rollout = self.roll_out(plan.position, redraw, with_kl=kl_coefficient > 0)
        scores = self.score(rollout)
        calibrated = self.baseline.calibrated(scores.total)
        signals = self.baseline.with_penalties(calibrated, rollout.readings, plan.tightness)
        return Batch(rollout, signals), scores, calibrated

    def _measure(
        self, rollout: Rollout, scores: Scores, updates: Updates, kl_coefficient: float
    ) -> dict[str, Any]:
        stats = rollout.stats
        by_learner = [f"{name}_{figure}" for figure in ("loss", "grad_norm") for name in self.learners]
        return {
            "reward": _finite_mean(scores.total),
            "reward_std": _finite_spread(scores.total),
            **{f"reward/{name}": _finite_mean(part) for name, part in scores.parts.items()},
            "kl": fmean(answer.kl for answer in stats) if rollout.reference else None,
            **summary(stats),
            "entropy": sum(answer.entropy for answer in stats) / sum(answer.tokens for answer in stats),
            "early_end": fmean(answer.early_end for answer in stats),
            **{name: updates.mean(name) for name in ("logprob_mismatch", *by_learner, "clip_share")},
            **({"pretrain_loss": updates.mean("pretrain_loss")} if self.config.pretrain.path else {}),
            "kl_coefficient": kl_coefficient,
            "learning_rate": updates.rates["actor"],
            **({"step_kl": updates.mean("step_kl")} if "step_kl" in updates.figures else {}),
            "updates": updates.count,
            "applied": updates.count > 0,
        }


def _finite_mean(values: Iterable[float | None]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return fmean(finite) if finite else None


def _finite_spread(values: Iterable[float]) -> float | None:
    finite = list(filter(math.isfinite, values))
    return Estimate.of(finite).deviation if len(finite) > 1 else None
