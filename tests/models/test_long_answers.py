"""Nothing grows as length times vocabulary, or as length squared, and the numbers stay the same."""

from contextlib import closing

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from rlhf.algorithms.advantages import gae, length_mask
from rlhf.config import with_overrides
from rlhf.config.schema import GenerationConfig, LearnerConfig, TrainConfig
from rlhf.engine.plain import PlainEngine
from rlhf.models import logits as blocks
from rlhf.models.actor import load_language_model, make_trainable
from rlhf.models.kv_cache import cached_per_token
from rlhf.models.loading import LoadOptions
from rlhf.models.lora import add_adapters
from rlhf.models.room import answers_at_once
from rlhf.rollout import kept
from rlhf.rollout.answer import replay_passes
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import Floor
from tests.helpers import (
    CPU,
    FAMILIES,
    answers_of,
    configure,
    function,
    placed,
    rows,
    tiny_model,
    train_with,
    trainer_for,
)
from tests.models.test_gpu_paths import LikeAGraph, often_ending
from tests.models.test_shared_prompts import branching_spans

BLOCK, CHUNK = 7, 3
"""In rows."""
_SMALL = FAMILIES["llama"][1] | {"head_dim": 8}
HEADS = {
    "capped": ("gemma2", _SMALL | {"final_logit_softcapping": 2.0}),
    "multiplied": ("cohere", _SMALL | {"logit_scale": 0.3}),
    "divided": ("granite", _SMALL | {"logits_scaling": 4.0}),
    "with a bias": ("phi", _SMALL),
    "after a layer": ("roberta", {"hidden_size": 32, "intermediate_size": 64, "is_decoder": True}),
}
SETTINGS = {"max_answer_tokens": 12, "temperature": 0.8, "top_k": 3}


class Tallest(TorchDispatchMode):
    """The most rows in any new tensor of logits, or of their gradients."""

    def __init__(self, vocabulary):
        super().__init__()
        self._vocabulary, self.rows = vocabulary, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            # A transposed weight has the vocabulary last too, and as many rows as the model is wide.
            if torch.is_tensor(tensor) and tensor.shape[-1:] == (self._vocabulary,) and not func.is_view:
                count = tensor.numel() // self._vocabulary
                self.rows = max(self.rows, count * (count not in (32, 64)))
        return result


@pytest.fixture
def small_blocks(monkeypatch, vocabulary):
    monkeypatch.setitem(blocks.BLOCK_ELEMENTS, True, BLOCK * vocabulary.size)
    monkeypatch.setitem(blocks.CHUNK_ELEMENTS, True, CHUNK * vocabulary.size)
    monkeypatch.setattr("rlhf.engine.cpu.linear._LARGE_WEIGHT", 0)


@pytest.mark.filterwarnings("ignore:The output head of Roberta")
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("family", "way"),
    [(family, "plain") for family in ("llama", "opt", "bloom", *HEADS)]
    + [(family, way) for family in ("opt", "capped") for way in ("general", "lora", "recomputed", "bf16")],
)
def test_figures_and_gradients_in_blocks_equal_the_plain_computations(
    world, tmp_path, monkeypatch, vocabulary, family, way
):
    for name, shape in HEADS.items():
        monkeypatch.setitem(FAMILIES, name, shape)
    plain = tiny_model(world, tmp_path, family)
    ours = load_language_model(str(tmp_path), LoadOptions(fast_path=way != "general"))
    settings = LearnerConfig(lora_rank=4 * (way == "lora"), gradient_checkpointing=way == "recomputed")
    make_trainable(ours, settings)
    if way == "lora":
        add_adapters(plain, settings)
        for weight in (w for name, w in plain.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.1)
        ours.transformer.load_state_dict(plain.state_dict())
    train = TrainConfig(micro_batch_tokens=99, fast_path=way != "general")
    learner = PlainEngine(train, CPU, torch.bfloat16 if way == "bf16" else torch.float32).learner(
        ours, settings
    )
    # With three tokens to choose from, answers share their openings, whose logits are computed once.
    answers = answers_of(learner, vocabulary, [[2, 300]] * 4 + [[2, 301, 302]], floor=4, **SETTINGS)
    distribution = Distribution(GenerationConfig(**SETTINGS), Floor(vocabulary, 4))

    with Tallest(vocabulary.size) as tallest:
        ((indices, now),) = replay_passes(learner, answers, distribution, with_entropy=True)
        found = torch.cat([now.logprobs, now.entropy, now.end_logits])
        weights = torch.randn_like(found) / len(found)
        learner.backward((found * weights).sum())
    assert (tallest.rows == BLOCK) == (family != "after a layer") and len(now.logprobs) > 4 * BLOCK

    answers = [answers[index] for index in indices]
    with torch.autocast("cpu", torch.bfloat16, enabled=way == "bf16"):
        logits = torch.cat([plain(torch.tensor([a.span.tokens])).logits[0, a.span.first :] for a in answers])
    levels, tokens = torch.cat([a.levels for a in answers]), [t for a in answers for t in a.tokens]
    every = distribution.logprobs(logits, levels, torch.cat([a.kept for a in answers]))
    ends = distribution.end_logits(logits[levels > 0], levels[levels > 0])
    expected = torch.cat([every[range(len(tokens)), tokens], -(every.exp() * every).sum(-1), ends])
    (expected * weights).sum().backward()
    tolerance = 0.05 if way == "bf16" else 1e-4
    assert (found - expected).norm() < tolerance * expected.norm()
    pairs = zip(ours.transformer.named_parameters(), plain.parameters(), strict=True)
    for (name, weight), twin in (pair for pair in pairs if pair[1].requires_grad):
        assert (weight.grad - twin.grad).norm() < tolerance * (twin.grad.norm() + 0.02), name


def test_a_head_that_cannot_be_run_apart_is_named(world, tmp_path, vocabulary, small_blocks):
    model = placed(load_language_model(str(world / "actor"), LoadOptions()), 99)
    model.module.transformer.lm_head.register_forward_hook(lambda *call: 2 * call[-1])
    answers = answers_of(model, vocabulary, [[2]] * 3)
    with pytest.warns(UserWarning, match="OPTForCausalLM cannot be run apart"):
        ((indices, now),) = replay_passes(
            model, answers, Distribution(GenerationConfig(), Floor(vocabulary, 0))
        )
    assert torch.allclose(now.logprobs, torch.cat([answers[i].logprobs for i in indices]), atol=1e-4)


@pytest.mark.parametrize("task", ["rl", "sft"])
def test_no_pass_of_a_run_holds_more_than_a_block(world, tmp_path, request, task):
    (tmp_path / "rows.jsonl").write_text(
        "".join(f'{{"prompt": "Count to {n}.", "completion": "{" one two" * n}"}}\n' for n in range(5, 13))
    )
    short = ["train.steps=1", "train.batch_size=2", "guards.probe_answers=2", "eval.answers=2"]
    if task == "rl":
        short += ["generation.max_answer_tokens=8", "actor.learning_rate=auto", function("letter_e")]
        short += [
            f"pretrain.path={world / 'prompts.jsonl'}",
            "pretrain.column=prompt",
            "guards.enabled=false",
        ]
    else:
        short += ["task=sft", f"data.path={tmp_path / 'rows.jsonl'}", "data.held_out=0.25"]
    train_with(configure(world, tmp_path / "whole", *short), lambda *_: None)
    request.getfixturevalue("small_blocks")
    with Tallest(AutoConfig.from_pretrained(world / "actor").vocab_size) as tallest:
        train_with(configure(world, tmp_path / "blocks", *short), lambda *_: None)
    assert 1 < tallest.rows <= BLOCK
    assert rows(tmp_path / "blocks") == [
        pytest.approx(row, rel=1e-3, abs=1e-4) for row in rows(tmp_path / "whole")
    ]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("settings", [{"top_k": 5}, {"top_p": 0.9}], ids=["few", "many"])
def test_allowed_tokens_come_back_from_the_file_as_they_were(
    world, tmp_path, monkeypatch, vocabulary, settings, static
):
    tiny_model(world, tmp_path, "llama")
    model, vocabulary = (
        placed(load_language_model(str(tmp_path), LoadOptions()), 99),
        often_ending(vocabulary),
    )
    model.can_replay, prompts = static, [[2, 300 + row] for row in range(9)]
    held = answers_of(model, vocabulary, prompts, at_once=4, **settings)
    monkeypatch.setitem(kept.HELD_BYTES, True, 20 * vocabulary.size // 8)
    monkeypatch.setitem(kept.HELD_BYTES, False, 0)
    if static:
        monkeypatch.setattr("rlhf.rollout.generate.Replayed", LikeAGraph)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # leaves out the CPU's shortcuts
    spooled = answers_of(model, vocabulary, prompts, at_once=4, **settings)
    assert len({len(answer.tokens) for answer in held}) > 1
    for one, other in zip(spooled, held, strict=True):
        positions = torch.randperm(len(other.tokens)).tolist()
        assert isinstance(one.kept, kept.Spooled) and one.kept[positions].equal(other.kept[positions])
    distribution = Distribution(GenerationConfig(**settings), Floor(vocabulary, 0))
    for indices, now in replay_passes(model, spooled, distribution):
        assert torch.allclose(now.logprobs, torch.cat([held[i].logprobs for i in indices]), atol=1e-4)


def test_long_branches_of_a_prompt_attend_without_a_mask(world, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.models.attention._PAIRS_PER_CALL", 0)
    monkeypatch.setattr("rlhf.models.attention._LARGE_MASK", 0)
    plain, ours = tiny_model(world, tmp_path, "llama"), load_language_model(str(tmp_path), LoadOptions())
    spans = [
        type(span)([2, *span.tokens, *range(row, 2 * row)], 0) for row, span in enumerate(branching_spans(0))
    ]
    batch = ours.batch(spans)
    assert sum(mask is None for mask in batch.inputs["layout"]._masks) > 3
    found, expected = ours(batch), torch.cat([plain(torch.tensor([span.tokens])).logits[0] for span in spans])
    assert torch.allclose(found, expected, atol=1e-4)
    gradients = (
        torch.autograd.grad(logits.square().mean(), list(model.parameters()))
        for logits, model in ((found, ours), (expected, plain))
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_advantages_of_an_answer_whose_square_no_memory_holds():
    length = 2**20 + 3
    mask = length_mask(torch.tensor([length]), length)
    advantages, _ = gae(torch.ones(1, length), torch.zeros(1, length), mask, 1.0, 0.5)
    assert advantages[0, [0, -3, -2, -1]].tolist() == pytest.approx([2, 1.75, 1.5, 1])


def test_a_batch_is_split_only_where_its_cache_outgrows_a_training_step(world, tmp_path):
    shape = AutoConfig.for_model(
        "qwen2", hidden_size=3584, intermediate_size=18944, num_hidden_layers=28, num_attention_heads=28
    )
    shape.num_key_value_heads = 4
    lean = ["actor.lora_rank=16", "actor.gradient_checkpointing=true", "train.batch_size=32"]

    def at_once(answer, *more):
        given = with_overrides(configure(world, tmp_path, *lean).model_dump(), list(more))
        given.generation.max_answer_tokens = answer
        return answers_at_once(given, shape, False, 1, 256, True)

    assert at_once(256) >= 32 > at_once(4096) > 1
    assert at_once(4096) * 4352 * 2 * cached_per_token(shape) < 4e9
    assert at_once(4096, "train.micro_batch_tokens=40000") >= 32


def test_a_run_in_parts_equals_one_that_decodes_its_batch_whole(world, tmp_path, monkeypatch):
    def logged(name):
        short = ["train.steps=1", "guards.probe_answers=4", "generation.max_answer_tokens=8"]
        trainer = trainer_for(configure(world, tmp_path / name, *short))
        with closing(trainer.recorder):
            trainer.run(interrupted=lambda: False)
        return rows(tmp_path / name)

    whole, sizes, draw = logged("whole"), [], Distribution.draw
    monkeypatch.setattr(Distribution, "draw", lambda *given: sizes.append(len(given[1])) or draw(*given))
    for name in ("_LEAST_ROOM", "_ROOM_OF_A_WHOLE_BATCH"):
        monkeypatch.setattr(f"rlhf.models.room.{name}", 0)
    monkeypatch.setattr("rlhf.models.room._training_bytes", lambda *_: (100_000, 0))
    assert logged("parts") == [pytest.approx(row, abs=1e-4) for row in whole]
    assert 1 < max(sizes) < 8
