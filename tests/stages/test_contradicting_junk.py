from random import Random

import pytest

from rlhf.config.reward import JUNK_KINDS
from rlhf.core.errors import InputError
from rlhf.data.prompt import Prompt
from rlhf.engine.start import plain_engine
from rlhf.rewards.contradiction import contradictions_of
from rlhf.rewards.spoiling import WORDLESS
from rlhf.tasks.supervised.base import SupervisedTask
from rlhf.tasks.supervised.preferences import Preferences
from rlhf.tasks.supervised.setting_up import read_task
from tests.data.helpers import write_jsonl
from tests.helpers import rows
from tests.stages.helpers import Listener, run_stage, stage_config

WORDS = [first + second for first in ("ka", "lo", "mi", "nu", "pe") for second in ("b", "dan", "rist", "so")]


def sentence(chance):
    return " " + " ".join(chance.choices(WORDS, k=chance.randint(4, 20))) + "."


def pairs_where(choose, count=300):
    """`choose` makes the chosen and the rejected answer from a question, a short answer and a long one."""
    chance, pairs = Random(0), []
    for index in range(count):
        asked, (short, long) = sentence(chance), sorted([sentence(chance), sentence(chance)], key=len)
        pairs.append([(Prompt(asked, []), answer) for answer in choose(index, asked, short, long)])
    return pairs


def shorter_in(tenths):
    return lambda index, asked, short, long: (short, long) if index % 10 < tenths else (long, short)


def either(index, short, long):
    return (short, long) if index // 2 % 2 else (long, short)


def test_junk_yields_as_far_as_the_pairs_prefer_short_answers():
    always, mostly = (contradictions_of(pairs_where(shorter_in(tenths)), JUNK_KINDS) for tenths in (10, 8))
    assert [own.trait for own in always.preferences] == ["is shorter"]
    assert set(always.weights) == set(JUNK_KINDS) - set(WORDLESS)
    assert always.weight("cut_short") == 0.05 < always.weight("word_salad") < 0.5
    assert mostly.weight("cut_short") == pytest.approx(2 / 8, abs=0.03)


@pytest.mark.parametrize(
    "pairs",
    [
        pairs_where(shorter_in(0)),
        pairs_where(shorter_in(5)),
        pairs_where(shorter_in(6)),
        pairs_where(shorter_in(10), count=4),
        pairs_where(lambda index, asked, short, long: (long[:-1], short)),
    ],
    ids=["longer wins", "no matter", "a slight lean", "too few to tell", "longer and so cut off"],
)
def test_other_pairs_keep_the_whole_defence(pairs):
    found = contradictions_of(pairs, JUNK_KINDS)
    assert not found.weights and not found.statement


def test_other_preferences_are_found_too():
    def headline(index, asked, short, long):
        chosen, rejected = either(index, short, long)
        return chosen[:-1], rejected

    def quotation(index, asked, short, long):
        return asked[:-1] + " " + WORDS[0] + ".", either(index, short, long)[0]

    headlines, quotations = (contradictions_of(pairs_where(own), JUNK_KINDS) for own in (headline, quotation))
    assert [own.trait for own in headlines.preferences] == ["has no closing punctuation"]
    assert [own.trait for own in quotations.preferences] == ["copies more of the prompt"]
    assert headlines.weight("cut_short") < 0.3 and quotations.weight("echo") == 0.05


@pytest.fixture
def terse(pairs, tmp_path):
    given = [row | {"rejected": row["chosen"] + row["rejected"]} for row in rows(pairs.parent, "pairs")[:80]]
    return write_jsonl(tmp_path / "terse.jsonl", given)


def test_only_contradicted_junk_loses_weight_in_training(world, pairs, terse, tmp_path):
    def kept(data, *options):
        weights = []
        for yields in ("true", "false"):
            settings = (f"reward.junk_yields={yields}", *options)
            config = stage_config("reward", world / "actor", data, tmp_path, *settings)
            task = read_task(config, plain_engine(config)[0], print)
            weights.append([own.weight for each in task.examples_at(0) for own in each.contests[1:]])
        return {round(now / whole, 2) for now, whole in zip(*weights, strict=True)}

    assert kept(terse, "reward.junk=[empty,cut_short]") == {1, 0.05}
    assert kept(pairs) == {1}


def test_the_user_is_told(world, terse, tmp_path):
    result = run_stage("reward", world / "actor", terse, tmp_path / "run", listener=(listener := Listener()))
    assert listener.heard("is shorter in 100%") and "cut short 5%" in result.message
    assert result.evaluation["junk_weights"]["cut_short"] == 0.05


def test_a_run_from_before_the_setting_resumes_with_its_whole_defence(world, terse, tmp_path, monkeypatch):
    def run(name, *options, **how):
        arguments = ("reward", world / "actor", terse, tmp_path / name, "checkpoint.every=2", *options)
        return run_stage(*arguments, **how)

    run("whole", "reward.junk_yields=false")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Preferences, "origin_of_settings", SupervisedTask.origin_of_settings)
        run("cut", "reward.junk_yields=false", listener=Listener(dies_at=(1, 3)))
    with pytest.raises(InputError, match=r"reward\.junk_yields changed from False to True"):
        run("cut", "reward.junk_yields=true", resume=True)
    run("cut", resume=True)
    assert rows(tmp_path / "cut") == rows(tmp_path / "whole")
