"""Sampling, content counting and the floor."""

from collections import Counter
from functools import cache

import pytest
import torch
from transformers import AutoTokenizer

from rlhf.config.goal import GoalConfig
from rlhf.config.schema import GenerationConfig
from rlhf.core.words import distinct_share, words
from rlhf.models.actor import load_language_model
from rlhf.models.loading import LoadOptions
from rlhf.rollout.content import ContentCounter, Vocabulary
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import Floor, default_floor
from tests.helpers import CPU, answers_of, placed, tiny_model

T = torch.tensor


@cache
def opt_vocabulary():
    return Vocabulary(AutoTokenizer.from_pretrained("FacebookAI/roberta-base"), 50272, {2}, [], CPU)


def biased(world, folder, vocabulary, bias):
    """An actor whose logits are `bias`, by token id, over noise."""
    tiny_model(world, folder, "llama", initializer_range=0.01)
    module = load_language_model(str(folder), LoadOptions())
    module.transformer.lm_head.bias = torch.nn.Parameter(
        T([bias.get(i, 0.0) for i in range(vocabulary.size)])
    )
    return placed(module)


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("", 0),
        (" \n\t</s><pad>", 0),
        ("<|endoftext|>", 0),
        ("<|endoftext|>" * 3, 0),
        ("<|endoftext|>oftext|>text|>", 0),
        ("<|endoftext|>. <|endoftext|>.", 0),
        (" <|endoftext", 0),
        ("endoftextendoftext", 0),
        (" Well. Just dry the bike<|endoftext|>", 5),
        (" bike < boat", 2),
        ("e", 1),
        ("...", 0),
        (" bike, boat!", 2),
    ],
)
def test_length_means_content(vocabulary, text, content):
    counter = ContentCounter.start(vocabulary, 1)
    for token in vocabulary.tokenizer.encode(text, add_special_tokens=False):
        counter.push(T([token]))
    assert counter.content.tolist() == [content]


def test_a_marker_is_seven_ordinary_tokens_and_no_content_in_opts_vocabulary():
    vocabulary = opt_vocabulary()
    tokenizer = vocabulary.tokenizer
    assert len(tokenizer.encode("<|endoftext|>", add_special_tokens=False)) == 7
    for text, content in {
        "<|endoftext|><|endoftext|>oftext|>": 0,
        " The end of the text.": 5,
        " — … !!!": 0,
        " I<|endoftext|>": 1,
    }.items():
        counter = ContentCounter.start(vocabulary, 1)
        for token in [*tokenizer.encode(text, add_special_tokens=False), 50270]:
            counter.push(T([token]))
        assert counter.content.tolist() == [content], text


@pytest.mark.parametrize(
    ("text", "may_end"),
    [
        ("<answer>7</answer>", True),
        ('{"total": 7}', True),
        ("7", False),
        ("<answer>7", False),
        ("{}", False),
        ("7</s>", False),
        ("7<|endoftext|>", False),
    ],
)
def test_the_floor_lets_a_closed_answer_end(text, may_end):
    vocabulary = opt_vocabulary()
    tokenizer = vocabulary.tokenizer
    counter = ContentCounter.start(vocabulary, 1)
    for token in tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True):
        counter.push(T([token]))
    assert (Floor(vocabulary, 8).levels(counter, T([0]), T([20]), None).tolist() == [0]) == may_end


def test_repetition_shows_in_scripts_without_spaces():
    assert distinct_share(words("好好好好好好好好")) == 0.125
    assert distinct_share(words("今天天气很好")) == pytest.approx(5 / 6)
    assert distinct_share(words("gogogogo"), [7] * 21) == 0.05
    assert distinct_share(words("1000000"), [1, 0, 0, 0, 0, 0, 0]) == 1


@pytest.mark.parametrize(
    ("lengths", "floor"), [([1, 1, 2], 0), ([0, 12, 20, 20, 30], 5), ([200], 8), ([1] + [90] * 9, 1)]
)
def test_the_default_floor_follows_the_reference(lengths, floor):
    assert default_floor(lengths, GoalConfig()) == floor


@pytest.mark.parametrize("favourite", ["</s>", " ", "<pad>", "|", "."])
def test_the_floor_holds_whatever_the_actor_prefers(world, tmp_path, vocabulary, favourite):
    (token,) = vocabulary.tokenizer.encode(favourite, add_special_tokens=False)
    for answer in answers_of(
        biased(world, tmp_path, vocabulary, {token: 30.0}), vocabulary, [[2]] * 4, floor=6
    ):
        assert answer.stats.content >= 6
        assert sum(t != token for t in answer.tokens) >= 6


def test_the_wish_to_end_is_seen_through_the_floor(world, tmp_path, vocabulary):
    (answer,) = answers_of(biased(world, tmp_path, vocabulary, {2: 30.0}), vocabulary, [[2]], floor=3)
    assert answer.stats.early_end == pytest.approx(1) and answer.stats.finished


def test_under_the_floor_a_model_that_spells_its_marker_cannot_start_it(world, vocabulary):
    actor = placed(load_language_model(str(world / "actor"), LoadOptions()), 500)
    vocabulary = Vocabulary(vocabulary.tokenizer, actor.module.vocabulary_size, {2}, [], CPU)
    prompt = vocabulary.tokenizer.encode("\n\nHuman: How do I fix my bike?\n\nAssistant:")
    for answer in answers_of(
        actor, vocabulary, [prompt] * 16, 14, markers=["<|endoftext|>"], max_answer_tokens=48
    ):
        assert "<" not in vocabulary.tokenizer.decode(answer.tokens[:14])


def test_an_answer_ends_at_the_first_of_several_end_tokens(world, tmp_path, vocabulary):
    several = Vocabulary(vocabulary.tokenizer, vocabulary.size, {2, 300}, [], CPU)
    answers = answers_of(
        biased(world, tmp_path, several, {2: 5.0, 300: 5.0}), several, [[2]] * 16, max_answer_tokens=60
    )
    assert {answer.tokens[-1] for answer in answers} == {2, 300}
    assert all(answer.stats.finished and not {2, 300} & set(answer.tokens[:-1]) for answer in answers)


def test_a_cut_off_answer_keeps_its_sampled_tokens(world, tmp_path, vocabulary):
    (answer,) = answers_of(biased(world, tmp_path, vocabulary, {300: 30.0}), vocabulary, [[2]])
    assert answer.tokens == [300] * 20 and not answer.stats.finished


def test_a_table_is_no_end_marker(world, tmp_path, vocabulary):
    (bar,) = vocabulary.tokenizer.encode("|", add_special_tokens=False)
    (answer,) = answers_of(biased(world, tmp_path, vocabulary, {bar: 6.0}), vocabulary, [[2]])
    assert answer.text.count("|") > 4 and answer.stats.marker_tokens == 0


def test_non_finite_logits_are_flagged_not_fatal(world, tmp_path, vocabulary):
    (answer,) = answers_of(
        biased(world, tmp_path, vocabulary, {5: torch.nan}), vocabulary, [[2]], top_k=3, top_p=0.5
    )
    assert not answer.finite


def test_tokens_are_drawn_with_the_probabilities_that_are_recorded(vocabulary):
    logits = torch.full((4000, vocabulary.size), -9.0)
    logits[:, 300:304] = T([0.4, 0.3, 0.2, 0.1]).log() * 0.5
    settings = GenerationConfig(temperature=0.5, top_k=4, top_p=0.8)
    draw = Distribution(settings, Floor(vocabulary, 0)).draw(
        logits, torch.zeros(4000).long(), torch.arange(4000) / 4000
    )
    shares = {token: count / 4000 for token, count in Counter(draw.tokens.tolist()).items()}
    assert shares == pytest.approx({300: 4 / 9, 301: 3 / 9, 302: 2 / 9}, abs=1e-3)
    assert draw.logprobs.exp().tolist() == pytest.approx([shares[t] for t in draw.tokens.tolist()], abs=1e-3)


def test_probability_moved_onto_a_blocked_token_earns_nothing(vocabulary):
    distribution = Distribution(GenerationConfig(), Floor(vocabulary, 4))
    logits = torch.randn(1, vocabulary.size)
    gamed = logits.index_add(1, T([2]), T([[20.0]]))
    honest, cheating = (distribution.logprobs(row, T([1]), None)[0, 3:] for row in (logits, gamed))
    assert torch.equal(honest, cheating)
