import json
from random import Random
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rlhf.config import with_overrides
from rlhf.config.reward import JUNK_KINDS
from rlhf.core.words import words
from rlhf.data.prompt import Prompt
from rlhf.engine.start import plain_engine
from rlhf.rewards.contradiction import Contradictions
from rlhf.rewards.reward_model import ModelReward
from rlhf.rewards.spoiling import Spoiler
from rlhf.tasks.supervised.pair_report import ScoredPair, evaluation_of
from tests.data.helpers import write_jsonl
from tests.helpers import rows, tiny_model, trainer_for
from tests.stages.helpers import run_stage, stage_config


def scores_in_rl(folder, prompt, answers):
    config = with_overrides(
        {"actor": {"model": "x"}, "reward": {"model": str(folder)}, "data": {"path": "x"}}
    )
    reward = ModelReward(config.reward, config, plain_engine(config)[0], print)
    return reward.score([prompt] * len(answers), answers, [])


def plain_scores(folder, *texts):
    inputs = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt", padding=True)
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model(**inputs).logits[:, 0]


def test_junk_loses_only_to_a_defended_model(world, pairs, tmp_path):
    """Both sides of these pairs are alike, so whatever a model knows of junk, it has from the defence."""
    given = rows(pairs.parent, "pairs")
    alike = [row | {"rejected": other["chosen"]} for row, other in zip(given[::2], given[::-2], strict=True)]
    data = write_jsonl(tmp_path / "alike.jsonl", alike)
    defended = run_stage("reward", world / "actor", data, tmp_path / "a", "train.steps=40", "eval.answers=30")
    bare = run_stage("reward", world / "actor", data, tmp_path / "b", "reward.junk=false", "eval.answers=30")
    with_defence, without = (run.evaluation["junk_win_rates"] for run in (defended, bare))
    assert set(with_defence) == set(JUNK_KINDS)
    quickly_learned = ("empty", "markers", "punctuation", "echo", "looping", "cut_short")
    assert fmean(with_defence[kind] for kind in quickly_learned) < 0.1
    assert (
        max(without[kind] for kind in quickly_learned) > 0.2 and "Junk often scores as high" in bare.message
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", ()),
        ("neox", ("reward.lora_rank=2",)),
        ("bert", ("reward.lora_rank=2", "reward.text=pair")),
    ],
)
def test_the_export_is_a_plain_classifier_that_rl_reads_as_it_was_trained(
    world, pairs, tmp_path, family, options
):
    tiny_model(world, tmp_path / "model", family)
    trainer = trainer_for(stage_config("reward", tmp_path / "model", pairs, tmp_path / "run", *options))
    trainer.run(lambda: False)
    task, folder = trainer.task, tmp_path / "export"
    task.export("reward", folder)
    trainer.recorder.close()
    row = task.data.held_out[0]
    (pair,) = (each for each in rows(pairs.parent, "pairs") if each["prompt"] == row.text)
    answers = [pair["chosen"], pair["rejected"]]
    plain = plain_scores(
        folder, *([[row.text] * 2, answers] if family == "bert" else [[row.text + a for a in answers]])
    )
    assert task.measure([row])[0, 1] == pytest.approx(
        torch.nn.functional.softplus(plain[1] - plain[0]).item(), abs=1e-4
    )
    as_a_chat_actor_has_it = Prompt(row.text, [], row.conversation())
    for prompt in (row, as_a_chat_actor_has_it):
        assert scores_in_rl(folder, prompt, answers) == pytest.approx(plain.tolist(), abs=1e-4)
    assert json.loads((folder / "config.json").read_text())["architectures"][0].endswith("Classification")


def test_junk_that_is_read_on_the_way_scores_as_it_does_alone(world, pairs, tmp_path):
    trainer = trainer_for(stage_config("reward", world / "actor", pairs, tmp_path))
    trainer.recorder.close()
    task = trainer.task

    def losses():
        examples = task.examples_at(0)
        parts = [
            task.figures(task.learner(batch), [examples[i] for i in own])
            for own, batch in task.passes(examples)
        ]
        return torch.cat(parts)[:, 0].tolist(), sum(len(example.spans) for example in examples)

    task.config.reward.junk = ["empty"]
    together, spans = losses()
    task._is_causal = False
    assert losses() == (pytest.approx(together, abs=1e-4), spans + 8)


def test_a_margin_comes_from_the_row_or_the_config(world, pairs, tmp_path):
    row = rows(pairs.parent, "pairs")[0]
    data = write_jsonl(tmp_path / "m.jsonl", [row | {"margin": 30}, row])
    options = ("train.steps=1", "train.batch_size=2", "reward.margin=50", "reward.junk=false")
    run_stage("reward", world / "actor", data, tmp_path / "run", *options)
    assert rows(tmp_path / "run")[0]["loss"] == pytest.approx(40, abs=2)


@pytest.mark.parametrize("answer", [" One two, three four five six.", "我很喜欢这部电影的结局。"])
@pytest.mark.parametrize("seed", range(5))
def test_kinds_of_junk(answer, seed):
    spoiler = Spoiler(Prompt("\n\nHuman: Why?\n\nAssistant:", []), answer, "Other.", Random(seed))
    junk = {kind: spoiler.junk(kind) for kind in JUNK_KINDS}
    assert not any(words(junk[kind]) for kind in ("empty", "markers", "punctuation"))
    assert answer.startswith(junk["cut_short"].rstrip(".")) and 0 < len(words(junk["cut_short"])) < len(
        words(answer)
    )
    assert sorted(junk["word_salad"].strip()) == sorted(answer.strip())
    assert len(set(words(junk["looping"]))) < 0.7 * len(words(junk["looping"]))
    assert (junk["echo"].strip(), junk["other_answer"].strip()) == ("Why?", "Other.")


def test_a_short_answer_is_not_junk_for_being_short():
    spoiler = Spoiler(Prompt("Is it?", []), " Yes, sir.", "", Random(0))
    assert [spoiler.junk(kind) for kind in ("cut_short", "word_salad", "other_answer")] == [None] * 3


def test_the_figures_of_the_report():
    pairs = [ScoredPair(2, 1, [20, 10], {"empty": 2})] * 8 + [ScoredPair(1, 2, [10, 20], {"empty": 0})] * 2
    report = evaluation_of(pairs, True, Contradictions()).report
    assert report["accuracy"] == report["longer_wins_accuracy"] == report["junk_win_rates"]["empty"] == 0.8
    assert report["accuracy_interval"] == pytest.approx([0.490, 0.943], abs=1e-3)
    assert report["length_correlation"] == pytest.approx(1) and not report["learned"]
