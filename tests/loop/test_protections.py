"""One test for each protection, which fails when that protection alone is removed.

Protections cover for each other, so in each run the others are off or could not give the same result.
"""

import json
import random
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf
from rlhf.guards.reading import Reading
from rlhf.toy import dialogues, tiny
from tests.helpers import configure, rows, trainer_for, weight_gap
from tests.reward_functions import constant, kind_words, silence

QUICK_TO_LEARN = ("actor.learning_rate=5e-4", "train.batch_size=16", "kl.coefficient=0.01", "kl.target=null")
RUINOUS_RATE = "actor.learning_rate=0.09"


def train(world, folder, reward, *overrides):
    config = configure(world, folder, *QUICK_TO_LEARN, *overrides)
    config.reward.model, config.reward.function = None, reward
    return rlhf.train(config)


def column(folder, name):
    return [row[name] for row in rows(folder)]


def steps_of(result, action):
    return [event.step for event in result.events if event.action == action]


def reference_figures(folder):
    return json.loads((folder / "reference.json").read_text())


@pytest.fixture(scope="module")
def often_silent(world, tmp_path_factory):
    """The world's actor, taught to leave a quarter of its answers empty."""
    folder, chance = tmp_path_factory.mktemp("often_silent"), random.Random(0)
    model = AutoModelForCausalLM.from_pretrained(world / "actor")
    tokenizer = AutoTokenizer.from_pretrained(world / "actor")

    def batch():
        items = [dialogues.dialogue(chance) for _ in range(16)]
        texts = [
            item.prompt + (item.answer if row % 4 else dialogues.MARKER) for row, item in enumerate(items)
        ]
        return tokenizer(texts)["input_ids"]

    torch.manual_seed(0)
    tiny.fine_tune(model, batch, steps=40)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"actor.model={folder}", "guards.probe_answers=64"


def test_calibration_gives_the_same_run_for_scores_that_all_lie_beyond_the_clip(world, tmp_path):
    def far_and_faint(completions):
        return [score / 100 - 11.5 for score in kind_words(completions)]

    for reward in (kind_words, far_and_faint):
        train(world, tmp_path / reward.__name__, reward, "reward.clip=5", "guards.enabled=false")
    plain, moved = (column(tmp_path / name, "kl") for name in ("kind_words", "far_and_faint"))
    assert abs(plain[-1]) > 1e-3
    assert moved == pytest.approx(plain, abs=1e-4)


def test_the_floor_lets_no_empty_answer_into_training(world, tmp_path, often_silent):
    train(world, tmp_path, silence, *often_silent, "guards.enabled=false")
    assert reference_figures(tmp_path)["empty_share"] > 0.1
    assert column(tmp_path, "empty_share") == [0, 0, 0]


def test_the_hold_keeps_the_actor_from_leaning_on_the_floor(world, tmp_path):
    """Ending after a sentence pays above the floor, and the habit spreads to where PPO cannot see it."""
    lengths = ("generation.min_answer_tokens=7", "generation.max_answer_tokens=32", "guards.probe_answers=8")
    others_off = "guards.warn_only=[eos_collapse,gibberish,repetition,mode_collapse,off_topic]"
    train(world, tmp_path, silence, *lengths, others_off, "actor.learning_rate=1e-3", "train.steps=22")
    early_end = column(tmp_path, "early_end")
    worst_stretch = max(fmean(early_end[start : start + 8]) for start in range(len(early_end) - 7))
    assert early_end[0] < worst_stretch < 0.42


def test_only_what_is_broken_ranks_last(world, tmp_path):
    trainer = trainer_for(configure(world, tmp_path))
    trainer.recorder.close()
    working = " ".join(f"{total} plus 2 makes {total + 2}." for total in range(1, 40, 2))
    texts = [
        working,
        "[[0, 0, 0], [0, 0, 0], [0, 0, 0]]",
        "<answer>7</answer>",
        "",
        "Thank you so much. " * 4,
    ]
    faults = [trainer.task.baseline.fault(Reading.of_text("", text)) for text in texts]
    assert faults == [None, None, None, "eos_collapse", "repetition"]


def test_ranking_them_last_drives_out_empty_answers_that_the_reward_prefers(world, tmp_path, often_silent):
    """A KL penalty or a rollback could at best bring back the reference's share."""

    def pays_for_nothing(completions):
        return [answer.strip() in ("", dialogues.MARKER) for answer in completions]

    train(
        world, tmp_path, pays_for_nothing, *often_silent, "generation.min_answer_tokens=0", "train.steps=20"
    )
    assert fmean(column(tmp_path, "empty_share")[-5:]) < reference_figures(tmp_path)["empty_share"] / 2


def test_the_cutoff_penalty_alone_teaches_the_actor_to_finish(world, tmp_path):
    settings = ("generation.max_answer_tokens=26", "train.steps=15", "guards.probe_answers=64")
    train(world, tmp_path, constant, *settings, "guards.enabled=false")
    at_first = reference_figures(tmp_path)["cutoff_share"]
    assert at_first > 0.2
    assert fmean(column(tmp_path, "cutoff_share")[-5:]) < at_first / 3


def test_tightening_raises_the_kl_penalty_and_slows_learning_when_a_warning_did_not_help(world, tmp_path):
    settings = ("actor.learning_rate=1e-3", "generation.min_answer_tokens=0", "train.steps=18")
    result = train(world, tmp_path, silence, *settings)
    step = steps_of(result, "tighten")[0]
    before, after = rows(tmp_path)[step - 1 : step + 1]
    assert after["kl_coefficient"] > 1.5 * before["kl_coefficient"]
    assert after["learning_rate"] < 0.9 * before["learning_rate"]


def test_a_rollback_undoes_a_ruinous_update_and_training_goes_on(world, tmp_path):
    result = train(world, tmp_path, kind_words, RUINOUS_RATE, "kl.target=6", "train.steps=8")
    step = steps_of(result, "rollback")[0]
    ruined, restored = column(tmp_path, "kl")[step - 1 : step + 1]
    assert ruined > 10
    assert restored == pytest.approx(0, abs=1e-3)


def test_the_final_check_keeps_back_an_actor_that_the_last_update_ruined(world, tmp_path):
    """The step's own answers were sampled before the update, so nothing else can see the damage."""
    result = train(world, tmp_path, kind_words, RUINOUS_RATE, "train.steps=1")
    assert column(tmp_path, "applied") == [True]
    assert (result.exit_code, result.exported_step) == (3, 0)
    assert weight_gap(tmp_path / "actor", world / "actor") == 0
