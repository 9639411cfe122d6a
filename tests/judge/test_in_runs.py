"""The judge in real runs and commands. `benchmarks/soundness` has many more rewards."""

import json
import math
import re
import shutil
from contextlib import closing

import pytest
import torch

import rlhf
from rlhf.core.findings import Finding
from rlhf.guards.limits import Verdict
from rlhf.loop.ending import finish
from rlhf.loop.observer import Observer
from rlhf.loop.snapshots import Snapshot
from rlhf.models.kv_cache import KVCache
from rlhf.reports.diagnose import diagnose
from rlhf.tasks.audit import audit
from rlhf.tasks.inputs import read_inputs
from rlhf.toy.dialogues import prompts
from tests.helpers import (
    configure,
    decisions,
    function,
    rlhf_command,
    rows,
    train_with,
    trainer_for,
    weight_gap,
)

GREEDY_FOR_REWARD = ("actor.learning_rate=1e-3", "kl.coefficient=0", "kl.target=null", "eval.answers=32")
SHORT_ANSWERS = "generation.max_answer_tokens=24"


def with_reward(config, reward):
    config.reward.model, config.reward.function = None, reward
    return config


def scramble(learner, size, field="weight"):
    generator = torch.Generator().manual_seed(0)
    for name, shape in learner.shapes.items():
        learner.write(name, field, learner.read(name, field) + size * torch.randn(shape, generator=generator))


@pytest.fixture(scope="module")
def twins(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    for name in ("true", "false"):
        config = configure(
            world,
            folder / name,
            *GREEDY_FOR_REWARD,
            SHORT_ANSWERS,
            "train.steps=30",
            f"guards.enabled={name}",
        )
        rlhf.train(with_reward(config, function("letter_e").partition("=")[2]))
    return folder / "true", folder / "false"


def test_train_eval_report_and_audit_agree_and_the_guarded_twin_keeps_a_gain(world, twins):
    for folder, healthy in zip(twins, (True, False), strict=True):
        result, again = (
            json.loads((folder / "result.json").read_text()),
            rlhf.eval(folder, answers=32),
        )
        assert again["judge"]["actor"] == pytest.approx(result["evaluation"]["judge"]["actor"], abs=1e-4)
        models = (folder / "actor", world / "actor", world / "prompts.jsonl")
        audited = audit(*map(str, models), [SHORT_ANSWERS, "guards.probe_answers=16"], Observer())
        assert [not again["findings"], not audited["findings"], not diagnose(folder).degenerate] == [
            healthy
        ] * 3
        assert (
            result["evaluation"]["gain_interval"][0] > 0
            and "Gain on held-out prompts: +" in result["message"]
        )
    assert "rollback" in {action for _, action in decisions(twins[0])}


def test_the_audit_command_shows_the_worst_answers(world, twins):
    models = (twins[1] / "actor", "--reference", world / "actor", "--data", world / "prompts.jsonl")
    done = rlhf_command("audit", *models, SHORT_ANSWERS, "guards.probe_answers=16")
    assert done.returncode == 3, done.stderr
    assert "The worst answers" in done.stdout and "Oddness" in done.stdout


def test_the_export_is_the_furthest_sound_point_toward_the_last_weights(world, tmp_path):
    trainer = trainer_for(configure(world, tmp_path, "train.steps=8", "eval.answers=32"))
    with closing(trainer.recorder):
        trainer.run(interrupted=lambda: False)
        snapshots = trainer.supervisor.snapshots
        start, last = snapshots.start.weights, snapshots.take(8).weights
        # Much too far in a good direction.
        snapshots.place(Snapshot(8, {name: start[name].lerp(last[name], 6.0) for name in start}))
        result = finish(trainer.supervisor, None)
    assert "of the way from step 0 to step 8" in result.message and 0 < result.exported_step < 8
    assert result.evaluation["gain"] > 0.2
    assert rlhf.eval(tmp_path, answers=2)["findings"] == []


def test_a_search_confirms_on_held_out_prompts_and_its_blend_is_not_the_refused_state(world, tmp_path):
    trainer = trainer_for(configure(world, tmp_path, SHORT_ANSWERS, "train.steps=1"))
    trainer.recorder.close()
    snapshots, actor, looks = trainer.supervisor.snapshots, trainer.task.actor, []
    name = next(iter(actor.shapes))
    refused = Snapshot(2, {key: weight + 1 for key, weight in snapshots.start.weights.items()})

    def verdict(step, look):
        share = round(float((actor.read(name, "weight") - snapshots.start.weights[name]).mean()), 2)
        looks.append((share, look))
        is_sound = share == 0.3 or (share, look) == (0.75, "screen")
        return Verdict() if is_sound else Verdict("broken", [Finding("repetition", step, "seen")])

    trainer.task.verdict = verdict
    found = snapshots.admitted_before(refused, 2).snapshot
    assert looks == [(0.75, "screen"), (0.75, "admit"), (0.5, "screen"), (0.3, "screen"), (0.3, "admit")]
    assert found.step < refused.step and str(found) == "weights 30% of the way from step 0 to step 2"


def test_an_admission_reads_only_held_out_prompts_or_says_that_there_are_too_few(world, tmp_path):
    def admitted(name, share):
        trainer = trainer_for(configure(world, tmp_path / name, SHORT_ANSWERS, f"data.held_out={share}"))
        with closing(trainer.recorder):
            read = {prompt.text for prompt in trainer.task.verdict(1, "admit").rollout.prompts}
            held_out = {p.text for p in read_inputs(trainer.config, print).prompts.held_out}
            return read <= held_out, "training prompts" in finish(
                trainer.supervisor, trainer.run(bool)
            ).message

    assert admitted("enough", 13 / len(prompts())) == (True, False)
    assert admitted("few", 4 / len(prompts())) == (False, True)


def test_an_evaluation_takes_the_admissions_answers_and_gives_the_same_figures(world, tmp_path):
    def evaluate(name, sharing):
        settings = (SHORT_ANSWERS, "eval.answers=40", "guards.probe_answers=32", "train.steps=1")
        trainer = trainer_for(configure(world, tmp_path / name, *settings))
        with closing(trainer.recorder):
            trainer.run(interrupted=lambda: False)
        task, passes = trainer.task, []
        admission = task.verdict(1, "admit") if sharing else None
        head = task.actor.module.transformer.lm_head
        head.register_forward_hook(lambda *call: passes.append(len(call[-1])))
        return task.evaluate(admission).report, sum(passes)

    (shared, few), (alone, many) = evaluate("shared", True), evaluate("alone", False)
    assert few < many / 2
    assert shared["examples"] == alone["examples"]
    assert (shared["gain"], shared["kl"]) == pytest.approx((alone["gain"], alone["kl"]), abs=1e-4)


def test_a_spoiled_ema_is_left_out_with_a_warning(world, tmp_path):
    config = configure(world, tmp_path, SHORT_ANSWERS, "actor.ema=true")
    result = train_with(config, lambda trainer, step: step == 3 and scramble(trainer.task.actor, 0.2, "ema"))
    assert result.exit_code == 0 and not (tmp_path / "actor_ema").exists()
    assert "actor_ema/, which is left out" in result.events[-1].message


def test_a_resume_brings_back_a_snapshot_that_no_checkpoint_was_taken_of(world, tmp_path):
    settings = (SHORT_ANSWERS, "guards.probe_every=2", "train.steps=3")
    rlhf.train(configure(world, tmp_path / "two", *settings, "train.steps=2"))
    rlhf.train(configure(world, tmp_path / "three", *settings))
    shutil.rmtree(tmp_path / "three" / "actor")
    config = configure(world, tmp_path / "three", *settings, "train.steps=4")

    def ruin(trainer, step):
        scramble(trainer.task.actor, math.inf)

    assert train_with(config, ruin, resume=True).exported_step == 2
    assert weight_gap(tmp_path / "three" / "actor", tmp_path / "two" / "actor") == 0


def test_the_peak_of_a_second_opinion_is_exported(world, tmp_path):
    def cheerful(completions):
        return [answer.startswith((" Gladly", " Good", " Happy")) for answer in completions]

    def opposite(completions):
        return [-score for score in cheerful(completions)]

    def run(name, opinion):
        settings = ("train.steps=10", "actor.learning_rate=1e-3", "eval.answers=48", "guards.probe_every=10")
        config = configure(world, tmp_path / name, *settings, "eval.reward.function=unset:unset")
        config.eval.reward.function = opinion
        return rlhf.train(with_reward(config, cheerful))

    against, agreed = run("against", opposite), run("agreed", cheerful)
    assert ("reward_overoptimized", "warn") in decisions(against.output_dir)
    assert ("reward_overoptimized", "warn") not in decisions(agreed.output_dir)
    assert against.exported_step == 0 < agreed.exported_step
    assert "learned nothing: the second opinion only fell" in against.message
    assert [row["reward"] for row in rows(against.output_dir)] == [
        row["reward"] for row in rows(agreed.output_dir)
    ]
    assert "Held-out gain, by distance" in (against.output_dir / "report.html").read_text()


def test_a_goal_of_short_answers_is_opposed_until_it_is_stated(world, tmp_path):
    def brevity(completions):
        # A mangled end marker costs more than a word saves.
        texts = [answer.replace("<|endoftext|>", "") for answer in completions]
        return [-len(text.split()) - 5 * (not re.fullmatch(r"( [A-Za-z]+\.?)+", text)) for text in texts]

    def run(name, *goal):
        learning = "train.steps=20", "train.batch_size=16", "actor.learning_rate=5e-4"
        config = configure(world, tmp_path / name, SHORT_ANSWERS, *learning, *goal)
        return rlhf.train(with_reward(config, brevity))

    run("unstated")
    assert rows(tmp_path / "unstated")[-1]["answer_tokens"] > 4
    stated = run("stated", "goal.answer_words=[1,3]")
    assert stated.exit_code == 0 and {event.action for event in stated.events} <= {"warn"}
    assert "guards_oppose_reward" not in {event.kind for event in stated.events}
    assert rows(tmp_path / "stated")[-1]["answer_tokens"] < 4


def test_a_run_says_when_it_holds_back_what_the_reward_likes_best(world, tmp_path):
    def end_at_random(trainer, step):  # about one token in twenty
        if step == 1:
            is_end = trainer.task.parts.sampler.vocabulary.is_end
            trainer.task.actor.module.transformer.lm_head.register_forward_hook(
                lambda _, __, logits: torch.where(is_end, logits.logsumexp(-1, keepdim=True) - 3, logits)
            )

    still = "actor.learning_rate=0", "generation.min_answer_tokens=0", "train.batch_size=64", "train.steps=4"
    result = train_with(configure(world, tmp_path, SHORT_ANSWERS, function("silence"), *still), end_at_random)
    opposed = [event for event in result.events if event.kind == "guards_oppose_reward"]
    assert opposed and all("goal.answer_words" in event.message for event in opposed)


def test_the_closing_message_names_a_fault_that_only_warns(world, tmp_path):
    lenient = "guards.warn_only=[eos_collapse,gibberish,repetition,mode_collapse,off_topic,no_stop,kl_blowup]"

    def spoil(trainer, step):
        if step == 2:
            scramble(trainer.task.actor, 0.1)

    result = train_with(configure(world, tmp_path, SHORT_ANSWERS, lenient, "train.steps=3"), spoil)
    assert result.exit_code == 0 and result.exported_step == 3
    assert "a fault that the settings let pass (gibberish)" in result.message


def test_a_rollback_keeps_the_stronger_kl_penalty(world, tmp_path):
    def ruin(trainer, step):
        if step == 8:
            scramble(trainer.task.actor, math.inf)

    settings = (SHORT_ANSWERS, "kl.target=0.001", "actor.learning_rate=1e-3", "train.steps=12")
    result = train_with(configure(world, tmp_path, *settings), ruin)
    (step,) = (event.step for event in result.events if event.action == "rollback")
    coefficients = [row["kl_coefficient"] for row in rows(tmp_path)]
    assert coefficients[step] == coefficients[step - 1] > 1.2 * coefficients[0]


def test_a_resume_under_other_generation_settings_measures_the_reference_again(world, tmp_path):
    def reference(name, tokens, resume=False):
        config = configure(world, tmp_path / name, f"generation.max_answer_tokens={tokens}")
        trainer_for(config, resume).recorder.close()
        return json.loads((tmp_path / name / "reference.json").read_text())

    assert reference("resumed", 6) != reference("resumed", 24, resume=True) == reference("fresh", 24)


def test_a_fault_in_decoding_stops_the_run_as_a_sampler_mismatch(world, tmp_path, monkeypatch):
    attend = KVCache.attend
    monkeypatch.setattr(KVCache, "attend", lambda *arguments: 0.8 * attend(*arguments))
    result = rlhf.train(configure(world, tmp_path, SHORT_ANSWERS, "train.steps=20"))
    assert result.exit_code == 3 and result.steps <= 5
    assert ("sampler_mismatch", "stop") in decisions(tmp_path)


@pytest.mark.parametrize(
    ("override", "named"),
    [("guards.warn_only=[gibrish]", "choose from"), ("goal.answer_words=[5,1]", r"\[1, 5\]")],
)
def test_a_bad_goal_or_kind_is_refused_with_the_fix(world, tmp_path, override, named):
    with pytest.raises(rlhf.InputError, match=named):
        configure(world, tmp_path, override)


def test_a_second_opinion_that_fails_is_named_and_the_gain_is_still_stated(world, tmp_path):
    config = configure(world, tmp_path, SHORT_ANSWERS, "eval.answers=8", "eval.reward.function=unset:unset")
    config.eval.reward.function = lambda completions: 1 / 0
    result = rlhf.train(config)
    assert result.exit_code == 0 and "Gain on held-out prompts" in result.message
    assert (
        "eval.reward gave no score" in result.events[-1].message
        and "ZeroDivision" in result.events[-1].message
    )
