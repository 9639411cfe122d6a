"""Answers that take the place of ended ones are those that one large batch gives."""

import pytest
import torch

from rlhf.models.actor import load_language_model
from rlhf.models.kv_cache import StaticKVCache
from rlhf.models.loading import LoadOptions
from rlhf.rollout.distribution import Distribution
from tests.helpers import answers_of, placed, tiny_model
from tests.models.test_gpu_paths import LikeAGraph, assert_same_answers, often_ending
from tests.models.test_shared_prompts import like_flash

PROMPTS = [[2, *range(300 + row, 300 + row + row * 5 % 11)] for row in [*range(20), 3, 3, 7]]
SETTINGS = {"floor": 3, "top_k": 200, "max_answer_tokens": 13}


def load(world, folder, family, fast_path=True):
    tiny_model(world, folder, family)
    model = placed(load_language_model(str(folder), LoadOptions(fast_path=fast_path)))
    model.can_replay = True  # as on a GPU
    return model


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "opt", "qwen3"])
def test_a_refilled_batch_gives_the_general_paths_answers(
    world, tmp_path, monkeypatch, vocabulary, family, flash
):
    vocabulary = often_ending(vocabulary, ["e a", "s "])
    expected = answers_of(load(world, tmp_path, family, fast_path=False), vocabulary, PROMPTS, **SETTINGS)
    assert {answer.stats.finished for answer in expected} == {True, False}
    model = load(world, tmp_path, family)
    if flash:
        monkeypatch.setattr("rlhf.models.kv_cache.has_flash", lambda _: True)
        monkeypatch.setattr("rlhf.models.kv_cache.flash_attention", like_flash)
    else:
        monkeypatch.setattr("rlhf.rollout.generate.Replayed", LikeAGraph)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # leaves out the CPU's shortcuts
    assert_same_answers(answers_of(model, vocabulary, PROMPTS, at_once=5, **SETTINGS), expected)


@pytest.mark.parametrize("limit", [1, 2, 9])
@pytest.mark.parametrize("fast_path", [False, True])
def test_no_answer_depends_on_the_size_of_the_batch(world, tmp_path, vocabulary, fast_path, limit):
    model, vocabulary = load(world, tmp_path, "llama", fast_path), often_ending(vocabulary)
    whole, *in_parts = (
        [a.tokens for a in answers_of(model, vocabulary, PROMPTS, at_once=rows, max_answer_tokens=limit)]
        for rows in (64, 1, 4)
    )
    assert in_parts == [whole, whole] and max(map(len, whole)) == limit


def test_refilling_takes_fewer_passes_and_no_more_rows(world, tmp_path, monkeypatch, vocabulary):
    rows, draw = [], Distribution.draw
    monkeypatch.setattr(Distribution, "draw", lambda *given: rows.append(len(given[1])) or draw(*given))
    model = load(world, tmp_path, "llama")
    answers = answers_of(model, often_ending(vocabulary), 4 * PROMPTS, at_once=8, max_answer_tokens=40)
    lengths = [len(answer.tokens) for answer in answers]
    one_batch_after_another = sum(max(lengths[start : start + 8]) for start in range(0, len(lengths), 8))
    assert max(rows) == 8 and len(rows) < 0.75 * one_batch_after_another


def test_an_overflow_in_an_ended_row_does_not_reach_the_next_answer(world, tmp_path, monkeypatch, vocabulary):
    model, vocabulary = load(world, tmp_path, "llama"), often_ending(vocabulary)
    expected, expect_token = answers_of(model, vocabulary, PROMPTS), StaticKVCache.expect_token

    def overflowing(cache, positions, running):
        expect_token(cache, positions, running)
        cache._layers[0].unflatten(1, (len(running), -1))[:, ~running] = torch.nan

    monkeypatch.setattr(StaticKVCache, "expect_token", overflowing)
    assert_same_answers(answers_of(model, vocabulary, PROMPTS, at_once=5), expected)
