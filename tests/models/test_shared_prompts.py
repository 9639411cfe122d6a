"""Tokens that sequences share from their start are computed once, and their numbers stay the same."""

import shutil
from contextlib import closing
from itertools import compress, pairwise, takewhile
from random import Random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rlhf.config.schema import LearnerConfig, TrainConfig
from rlhf.core.streams import Stream
from rlhf.engine.plain import PlainEngine
from rlhf.models.actor import load_language_model, make_trainable
from rlhf.models.batch import Span, micro_batches, packed_groups
from rlhf.models.decoders import decoder_for
from rlhf.models.kv_cache import KVCache
from rlhf.models.loading import LoadOptions
from rlhf.models.value import Head, ValueModel, output_width
from rlhf.tasks.inputs import read_inputs
from rlhf.tasks.rl.parts import load_sampler
from tests.helpers import CPU, answers_of, configure, function, placed, rows, tiny_model, trainer_for

LONG, SHORT = [2, 300, 301, 302, 303, 304], [2, 310, 311]
PACKED = ["gpt2", "opt", "llama", "qwen3"]
WAYS = ["one mask", "one by one", "recomputed", "in parts", "flash", "older GPU"]


def branching_spans(seed, count=12):
    """Each grows from an earlier one, so some are equal, some begin others, and some share nothing."""
    random, spans = Random(seed), [Span(LONG, 5)]
    while len(spans) < count:
        earlier = random.choice(spans).tokens
        tokens = earlier[: random.randint(0, len(earlier) + 3)]
        tokens += random.choices(range(300, 303), k=random.choice([0, 1, 4] if tokens else [3]))
        spans.append(Span(tokens, random.randrange(len(tokens))))
    return spans


def distinct_starts(sequences):
    return len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})


def like_flash(query, key, value, starts, longest, scale, keys_used=None):
    """What torch documents of the kernel: each sequence's causal mask ends at its lower right corner."""
    outputs = []
    for row, ((first, end), keys) in enumerate(zip(*(pairwise(x.tolist()) for x in starts), strict=True)):
        assert 0 < end - first <= longest[0] and keys[1] - keys[0] <= longest[1]
        if keys_used is not None:
            keys = keys[0], keys[0] + int(keys_used[row])
        parts = [x.transpose(0, 1) for x in (query[first:end], key[slice(*keys)], value[slice(*keys)])]
        mask = torch.arange(*keys) - keys[1] <= torch.arange(first, end)[:, None] - end
        outputs.append(scaled_dot_product_attention(*parts, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


def tokens_computed(model):
    seen = []
    table = model.transformer.get_input_embeddings()
    table.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    return seen


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", PACKED)
def test_logits_and_gradients_equal_those_of_separate_passes(world, tmp_path, monkeypatch, family, way):
    spans = branching_spans(family + way)
    if way == "one by one":
        monkeypatch.setattr("rlhf.models.attention._PAIRS_PER_CALL", 0)
    if way == "flash":
        monkeypatch.setattr("rlhf.models.attention.has_flash", lambda _: True)
        monkeypatch.setattr("rlhf.models.attention.flash_attention", like_flash)
    if way == "older GPU":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # key heads are then repeated
    plain, settings = (
        tiny_model(world, tmp_path, family),
        LearnerConfig(gradient_checkpointing=way == "recomputed"),
    )
    ours = load_language_model(str(tmp_path), LoadOptions())
    make_trainable(ours, settings)
    engine = PlainEngine(TrainConfig(micro_batch_tokens=8 if way == "in parts" else 99), CPU, torch.float32)
    learner, seen = engine.learner(ours, settings), tokens_computed(ours)
    for indices, batch in micro_batches(learner, spans):
        logits = learner(batch)
        expected = torch.cat(
            [plain(torch.tensor([spans[i].tokens])).logits[0, spans[i].first :] for i in indices]
        )
        assert seen.pop() == distinct_starts(spans[i].tokens for i in indices)
        assert torch.allclose(logits, expected, atol=1e-4)
        weights = torch.randn_like(logits)
        learner.backward((logits * weights).mean())
        (expected * weights).mean().backward()
    for (name, weight), twin in zip(ours.transformer.named_parameters(), plain.parameters(), strict=True):
        assert torch.allclose(weight.grad, twin.grad, atol=1e-6, rtol=1e-3), name


@pytest.mark.parametrize("family", ["opt-350m", "llama"])
def test_a_critics_values_and_gradients_equal_those_of_separate_passes(world, tmp_path, family):
    plain = tiny_model(world, tmp_path, family).base_model
    head = torch.randn(1, output_width(plain.config), requires_grad=True)
    critic = ValueModel(load_language_model(str(tmp_path), LoadOptions()).transformer.base_model, Head(head))
    spans, seen = sorted(branching_spans(family), key=lambda span: span.tokens), tokens_computed(critic)
    values = critic(critic.batch(spans))
    hidden = torch.cat([plain(torch.tensor([s.tokens])).last_hidden_state[0, s.first :] for s in spans])
    assert seen == [distinct_starts(span.tokens for span in spans)]
    assert torch.allclose(values, hidden @ head.T, atol=1e-4)
    weights = torch.randn_like(values) / len(values)
    ours = torch.autograd.grad(values, [*critic.transformer.parameters(), critic.head.weight], weights)
    expected = torch.autograd.grad(hidden @ head.T, [*plain.parameters(), head], weights)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)


def test_groups_on_a_shared_trunk_train_as_separate_models_on_the_general_path_do(world, tmp_path):
    shutil.copytree(world / "actor", tmp_path / "copy")
    common = ["algorithm=grpo", "group.size=4", "actor.lora_rank=4", "actor.learning_rate=2e-2"]
    common += [function("letter_e"), "generation.max_answer_tokens=10", "guards.probe_answers=8"]
    ways = {"fast": [], "plain": ["train.fast_path=false", f"reference.model={tmp_path / 'copy'}"]}
    for name, own in ways.items():
        trainer = trainer_for(configure(world, tmp_path / name, *common, *own))
        with closing(trainer.recorder):
            trainer.run(interrupted=lambda: False)
    fast, plain = (rows(tmp_path / name) for name in ways)
    assert abs(fast[-1]["kl"]) > 1e-2 and all(row["actor_grad_norm"] > 1e-3 for row in fast)
    assert fast == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in plain]


@pytest.mark.parametrize("static", [False, True])
def test_sampling_reads_a_prompt_once(world, tmp_path, vocabulary, static):
    tiny_model(world, tmp_path, "llama")
    model = placed(load_language_model(str(tmp_path), LoadOptions()), 99)
    model.can_replay = static
    prompts, seen = [LONG, SHORT, LONG, [*LONG[:-1], 350], SHORT], tokens_computed(model.module)
    together = answers_of(model, vocabulary, prompts)
    assert seen[0] == distinct_starts(prompts)
    for seed, answer in enumerate(together):
        (alone,) = answers_of(model, vocabulary, [prompts[seed]], first_seed=seed)
        assert answer.tokens == alone.tokens
        assert torch.allclose(answer.logprobs, alone.logprobs, atol=1e-4)


@pytest.mark.parametrize("lean", [False, True])
def test_rows_that_are_equal_so_far_are_decoded_once(world, tmp_path, monkeypatch, lean):
    plain, random = tiny_model(world, tmp_path, "llama"), Random(lean)
    model, seen, attend = placed(load_language_model(str(tmp_path), LoadOptions())), [], KVCache.attend
    monkeypatch.setattr(KVCache, "attend", lambda *given: seen.append(len(given[2])) or attend(*given))
    if not lean:
        monkeypatch.setattr("rlhf.models.decoders.lean_step", lambda *_: None)
    texts = random.choices([LONG, SHORT, LONG[:4]], k=16)
    with model.inference():
        decoder = decoder_for(model, texts, 8)
        decoder.start()
        for _ in range(8):
            texts = [[*text, random.choice([300, 300, 301])] for text in texts]
            running = torch.tensor([row == 0 or random.random() < 0.85 for row in range(len(texts))])
            logits = decoder.step(torch.tensor([text[-1] for text in texts]), running)[running]
            texts = list(compress(texts, running))
            decoder.keep(running.nonzero()[:, 0])
            assert seen[-1] == len(set(map(tuple, texts)))
            expected = torch.stack([plain(torch.tensor([text])).logits[0, -1] for text in texts])
            assert torch.allclose(logits, expected, atol=1e-4)


def test_a_group_stays_whole_while_its_answers_fit_the_budget():
    def spans(prompt, answer, count):
        return [Span([group] * prompt + [row] * answer, prompt) for group in (1, 2) for row in range(count)]

    assert packed_groups(spans(150, 32, 8), 384) == [list(range(8)), list(range(8, 16))]
    assert packed_groups(spans(150, 150, 3), 384) == [[0, 1], [2], [3, 4], [5]]
    assert max(map(len, packed_groups(spans(1600, 1, 64), 384))) == 4  # each holds a copy of the keys


@pytest.mark.parametrize("budget", [1, 8, 20])
def test_micro_batches_hold_each_span_once_and_keep_to_the_budget(budget):
    for seed in range(50):
        spans = branching_spans(seed, count=30)
        groups = packed_groups(spans, budget)
        assert sorted(index for group in groups for index in group) == list(range(len(spans)))
        for own in ([spans[index] for index in group] for group in groups if len(group) > 1):
            columns = zip(*(span.tokens[: span.first] for span in own), strict=False)
            on_top = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
            assert distinct_starts(span.tokens for span in own) <= budget + on_top
            assert sum(len(span.tokens) - span.first for span in own) <= budget


def test_a_system_prompt_longer_than_the_budget_is_still_shared():
    spans = [Span.last([7] * 100 + [question] * 4) for question in range(10, 14)]
    assert packed_groups(spans, 50) == [[0, 1, 2, 3]]


def test_spans_in_any_order_get_their_own_logits(world, tmp_path):
    plain, ours = tiny_model(world, tmp_path, "llama"), load_language_model(str(tmp_path), LoadOptions())
    for spans in map(branching_spans, range(5)):
        expected = [plain(torch.tensor([span.tokens])).logits[0, span.first :] for span in spans]
        assert torch.allclose(ours(ours.batch(spans)), torch.cat(expected), atol=1e-4)


def test_sampled_and_greedy_answers_in_one_batch_equal_those_apart(world, tmp_path):
    config = configure(world, tmp_path, "generation.max_answer_tokens=8")
    inputs = read_inputs(config, print)
    actor, sampler = load_sampler(
        inputs, PlainEngine(config.train, CPU, torch.float32), print, trainable=False
    )
    prompts = list(inputs.prompts.train[:5]) * 2
    answers, greedy = sampler.sampled_and_greedy(actor, prompts, Stream.PROBE, 3, prompts, run_on=5)
    assert [a.text for a in answers] == sampler.roll_out(actor, prompts, Stream.PROBE, 3).texts
    by_argmax = answers_of(
        actor,
        sampler.vocabulary,
        [p.tokens for p in prompts[:5]],
        temperature=0,
        max_answer_tokens=8 + 5,
    )
    assert [reading.text for reading in greedy] == [answer.text for answer in by_argmax]
    assert max(len(a.tokens) for a in answers) == 8 < max(len(reading.tokens) for reading in greedy)


def test_an_evaluation_from_the_judges_answers_equals_one_that_samples_its_own(world, tmp_path):
    def evaluated(reuse):
        short = ["eval.answers=12", "guards.probe_answers=8", "generation.max_answer_tokens=8"]
        trainer = trainer_for(configure(world, tmp_path / str(reuse), *short))
        with closing(trainer.recorder):
            task, chance = trainer.task, torch.manual_seed(0)
            for weight in task.actor.module.parameters():
                weight.data += 0.003 * torch.randn(weight.shape, generator=chance)
            admitted = task.verdict(1, "admit").rollout, task.judge.held_out_reference
            assert all(admitted)
            return task.evaluator.evaluate(task.actor, *(admitted if reuse else ())).report

    reused, own = evaluated(True), evaluated(False)
    assert reused["examples"] == own["examples"]
    parts = ("actor", "reference", "kl")
    torch.testing.assert_close([reused[p] for p in parts], [own[p] for p in parts], atol=1e-4, rtol=0)
