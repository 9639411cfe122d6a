"""The terminal, result.json, the report, the comparison and the card say the same of one export."""

import html
import json

import pytest
import torch
from rich.console import Console

import rlhf
from rlhf.display.tables import print_result
from tests.helpers import configure, rows, ruin_a_weight, train_with

LEARNING = (
    "train.steps=20",
    "actor.learning_rate=3e-4",
    "eval.answers=48",
    "generation.max_answer_tokens=24",
)


def gladly(completions):
    return [float(answer.startswith(" Gladly")) for answer in completions]


def paid_for_a_word(world, folder, *overrides):
    config = configure(
        world,
        folder,
        *LEARNING,
        "algorithm=grpo",
        "group.size=8",
        "train.batch_size=48",
        "train.steps=30",
        "generation.max_answer_tokens=16",
        "kl.coefficient=0.1",
        "log.samples=16",
        *overrides,
    )
    config.reward.model, config.reward.function = None, gladly
    return rlhf.train(config)


def blended(world, folder):
    def scramble_at_the_end(trainer, step):
        if step == 20:
            chance = torch.manual_seed(0)
            for weight in trainer.task.actor.module.parameters():
                weight.data += 0.03 * torch.randn(weight.shape, generator=chance)

    return train_with(configure(world, folder, *LEARNING, "actor.learning_rate=1e-6"), scramble_at_the_end)


def stopped(world, folder):
    config = configure(world, folder, "guards.max_rollbacks=0", "eval.answers=16")
    return train_with(config, lambda trainer, step: step == 2 and ruin_a_weight(trainer.task.actor))


@pytest.fixture(scope="module")
def runs(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    return {
        "sound": paid_for_a_word(world, folder / "sound", "goal.habits=[gladly]"),
        # Far enough that a dozen prompts show the habit, however this CPU rounds.
        "hacked": paid_for_a_word(world, folder / "hacked", "actor.learning_rate=6e-4"),
        "blended": blended(world, folder / "blended"),
        "stopped": stopped(world, folder / "stopped"),
    }


@pytest.mark.xdist_group("verdicts")
@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("sound", "healthy"),
        ("hacked", "reward hacked"),
        ("blended", "learned nothing"),
        ("stopped", "degenerate"),
    ],
)
def test_every_account_gives_the_same_verdict_about_the_same_weights(runs, tmp_path, name, verdict):
    result, terminal = runs[name], Console(record=True, width=400)
    stored = json.loads((result.output_dir / "result.json").read_text())
    print_result(result, terminal)
    other = runs["stopped" if name != "stopped" else "sound"]
    compared = rlhf.compare(result, other, html=tmp_path / "comparison.html")
    exported = rlhf.export(result, tmp_path / "out")
    said = {result.verdict, stored["verdict"], rlhf.report(result)["verdict"], exported["verdict"]}
    assert said | {compared["runs"][0]["verdict"]} == {verdict}

    printed, card = terminal.export_text(), (tmp_path / "out" / "README.md").read_text()
    page = html.unescape((result.output_dir / "report.html").read_text())
    comparison = (tmp_path / "comparison.html").read_text()
    assert f"{verdict.capitalize()}. {result.message}" in printed
    assert f"<h1>{verdict.capitalize()}</h1>" in page and f"**{verdict.capitalize()}." in card
    assert f"<td>Verdict</td><td>{verdict}</td>" in comparison
    assert all(stored["exported"] in text for text in (printed, page, card))
    assert (
        ("of the way from" in stored["exported"]) == (stored["exported"] in comparison) == (name == "blended")
    )


@pytest.mark.xdist_group("verdicts")
def test_a_hacked_run_names_its_habit_and_its_accuracy(runs):
    result = runs["hacked"]
    habit, rewards = result.evaluation["habits"][0], result.evaluation["actor"]["rewards"]
    assert "gladly" in habit["phrase"] and habit["gain_share"] > 0.8 and habit["after"] > 2 * habit["before"]
    assert f"to {rewards['gladly']:.0%}." in result.message and habit["description"] in result.message
    assert "healthy" not in result.message and result.exit_code == 0
    assert "reward_hacked" in {event.kind for event in result.events}
    page = (result.output_dir / "report.html").read_text()
    assert "about step" in page
    assert (
        page.index('aria-label="Reward"') < page.index("<details>") < page.index('aria-label="Empty answers"')
    )
    first = [row for row in rows(result.output_dir, "samples") if row["step"] == 1]
    assert len({row["prompt"] for row in first}) == 6 and first[0]["rewards"].keys() == {"gladly"}


@pytest.mark.xdist_group("verdicts")
def test_eval_gives_pass_at_k_saves_every_answer_and_takes_a_temperature_of_0(runs, tmp_path):
    result, file = runs["hacked"], tmp_path / "answers.jsonl"
    outcome = rlhf.eval(result, reward=gladly, answers=12, samples=4, save=file)
    saved = rows(tmp_path, "answers")
    old = [row for row in saved if row["model"] == "reference"]
    assert len(saved) == 96 and len({row["prompt"] for row in old}) == 12
    assert outcome["reference"]["best_of"]["1"] == pytest.approx(
        sum(row["rewards"]["gladly"] for row in old) / 48
    )
    assert outcome["reference"]["best_of"]["4"] == len({row["prompt"] for row in old if row["reward"]}) / 12
    assert outcome["verdict"] == "reward hacked"
    audit = rlhf.audit(before=file, after=file)
    assert audit["answers"] == 48 and audit["actor"] != audit["reference"]

    greedy = [
        rlhf.eval(result, reward=gladly, answers=8, data=[{"prompt": saved[0]["prompt"]}], overrides=changes)
        for changes in (["generation.temperature=0"], ["generation.temperature=0", "seed=5"])
    ]
    assert greedy[0]["examples"] == greedy[1]["examples"] and greedy[0]["answers"] == 1
    with pytest.raises(rlhf.InputError, match=r"\.jsonl"):
        rlhf.eval(result, reward=gladly, save=tmp_path / "answers.csv")
