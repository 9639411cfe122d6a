"""Sampling, the floor and the fast paths, against plain transformers."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf.config.schema import GenerationConfig, LearnerConfig, TrainConfig
from rlhf.data.prompt import Prompt
from rlhf.engine.plain import PlainEngine
from rlhf.guards.text import distinct_share, words
from rlhf.models.actor import load_language_model, make_trainable
from rlhf.models.batch import Span, group, read_spans
from rlhf.models.loading import LoadOptions
from rlhf.models.value import Head, ValueModel, output_width
from rlhf.rollout.content import ContentCounter, Vocabulary
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import Floor, default_floor
from rlhf.rollout.sampler import sample
from tests.helpers import FAMILIES, tiny_model

T = torch.tensor
CPU = torch.device("cpu")
CAUSAL = [family for family in FAMILIES if family != "bert"]
SPANS = [
    Span([2, 300, 301, 302, 303, 304, 305, 306, 307], 3),
    Span([2, 310], 0),
    Span([2, 1, 2, 320, 321], 4),
]


@pytest.fixture(scope="module")
def vocabulary(world):
    tokenizer = AutoTokenizer.from_pretrained(world / "actor")
    return Vocabulary(tokenizer, len(tokenizer), {2}, [], CPU)


def placed(module, tokens=12):
    return PlainEngine(TrainConfig(micro_batch_tokens=tokens), CPU, torch.float32).frozen(
        module, shard=False, offload=False
    )


def answers_of(model, vocabulary, prompts, floor=0, first_seed=0, markers=(), **settings):
    distribution = Distribution(
        GenerationConfig(**{"max_answer_tokens": 20, **settings}), Floor(vocabulary, floor, markers)
    )
    seeds = [(first_seed + index,) for index in range(len(prompts))]
    with model.inference():
        return sample(model, [Prompt("", tokens) for tokens in prompts], seeds, distribution, vocabulary)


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
        (" Well. Just dry the bike<|endoftext|>", 6),
        (" bike < boat", 3),
        ("e", 1),
        ("...", 3),
    ],
)
def test_length_means_content(vocabulary, text, content):
    counter = ContentCounter.start(vocabulary, 1)
    for token in vocabulary.tokenizer.encode(text, add_special_tokens=False):
        counter.push(T([token]))
    assert counter.content.tolist() == [content]


def test_a_marker_is_seven_ordinary_tokens_and_no_content_in_opts_vocabulary():
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    vocabulary = Vocabulary(tokenizer, 50272, {2}, [], CPU)
    assert len(tokenizer.encode("<|endoftext|>", add_special_tokens=False)) == 7
    for text, content in {
        "<|endoftext|><|endoftext|>oftext|>": 0,
        " The end of the text.": 6,
        " I<|endoftext|>": 1,
    }.items():
        counter = ContentCounter.start(vocabulary, 1)
        for token in [*tokenizer.encode(text, add_special_tokens=False), 50270]:
            counter.push(T([token]))
        assert counter.content.tolist() == [content], text


def test_repetition_shows_in_scripts_without_spaces():
    assert distinct_share(words("好好好好好好好好")) == 0.125
    assert distinct_share(words("今天天气很好")) == pytest.approx(5 / 6)
    assert distinct_share(words("gogogogo"), [7] * 21) == 0.05
    assert distinct_share(words("1000000"), [1, 0, 0, 0, 0, 0, 0]) == 1


@pytest.mark.parametrize(
    ("lengths", "floor"), [([1, 1, 2], 0), ([0, 12, 20, 20, 30], 5), ([200], 8), ([1] + [90] * 9, 1)]
)
def test_the_default_floor_follows_the_reference(lengths, floor):
    assert default_floor(lengths) == floor


@pytest.mark.parametrize("favourite", ["</s>", " ", "<pad>", "|"])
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


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("family", CAUSAL)
def test_sampling_matches_a_plain_forward_pass_and_ignores_its_neighbours(
    world, tmp_path, vocabulary, family, fast_path
):
    plain = tiny_model(world, tmp_path, family)
    often_ends = Vocabulary(vocabulary.tokenizer, vocabulary.size, set(range(2, 50)), [], CPU)
    model = placed(load_language_model(str(tmp_path), LoadOptions(fast_path=fast_path)))
    prompts = [span.tokens for span in SPANS] * 3
    answers = answers_of(model, often_ends, prompts)
    assert min(len(a.tokens) for a in answers) <= 8 < max(len(a.tokens) for a in answers)
    for seed, answer in enumerate(answers):
        logprobs = plain(T([answer.span.tokens])).logits[0, answer.span.first :].log_softmax(-1)
        assert torch.allclose(answer.logprobs, logprobs[range(len(answer.tokens)), answer.tokens], atol=1e-4)
        assert answers_of(model, often_ends, [prompts[seed]], first_seed=seed)[0].tokens == answer.tokens


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", CAUSAL)
def test_logits_values_and_gradients_match_the_plain_computation(world, tmp_path, family, recompute):
    plain = tiny_model(world, tmp_path, family)
    ours = load_language_model(str(tmp_path), LoadOptions())
    assert ours.packed == (family not in ("sliding", "neox", "bloom"))
    make_trainable(ours, LearnerConfig(gradient_checkpointing=recompute))
    head = Head(torch.randn(1, output_width(plain.config)))
    critic = ValueModel(ours.transformer.base_model, head)
    logits, values = ours(ours.batch(SPANS)), critic(critic.batch(SPANS))
    expected_logits = torch.cat([plain(T([span.tokens])).logits[0, span.first :] for span in SPANS])
    hidden = torch.cat(
        [plain.base_model(T([span.tokens])).last_hidden_state[0, span.first :] for span in SPANS]
    )
    assert torch.allclose(logits, expected_logits, atol=1e-4)
    assert torch.allclose(values, hidden @ head.weight.T, atol=1e-4)
    (logits.log_softmax(-1)[:, 7].mean() + values.mean()).backward()
    (expected_logits.log_softmax(-1)[:, 7].mean() + head(hidden).mean()).backward()
    for (name, weight), twin in zip(ours.transformer.named_parameters(), plain.parameters(), strict=True):
        assert torch.allclose(weight.grad, twin.grad, atol=1e-4, rtol=1e-3), name


def test_gradient_checkpointing_really_recomputes(world, tmp_path):
    tiny_model(world, tmp_path, "opt")
    model = load_language_model(str(tmp_path), LoadOptions())
    make_trainable(model, LearnerConfig(gradient_checkpointing=True))
    calls = []
    model.transformer.model.decoder.layers[0].fc1.register_forward_hook(lambda *_: calls.append(1))
    model(model.batch(SPANS)).sum().backward()
    assert len(calls) == 2


def test_the_decoding_product_equals_the_plain_one(world, tmp_path):
    tiny_model(world, tmp_path, "opt", hidden_size=256, word_embed_proj_dim=256, ffn_dim=512, init_std=0.02)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    ours = placed(load_language_model(str(tmp_path), LoadOptions()))
    assert type(ours.module.transformer.model.decoder.layers[0].fc1) is not torch.nn.Linear
    for span, logits in zip(SPANS, read_spans(ours, SPANS), strict=True):
        assert torch.allclose(logits, plain(T([span.tokens])).logits[0, span.first :], atol=1e-4)


def test_micro_batches_keep_to_their_budget():
    assert group([5, 5, 3, 20, 2], 10, packed=True) == [[0, 1], [2], [3], [4]]
    assert group([5, 2, 3, 20, 2], 10, packed=False) == [[3], [0, 2], [1, 4]]
