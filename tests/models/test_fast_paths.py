"""Each fast path, against the plain computation."""

import gc
import platform
import sys
import weakref
from contextlib import closing
from dataclasses import astuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import rlhf
from rlhf.config.schema import LearnerConfig, TrainConfig
from rlhf.engine.plain import PlainEngine
from rlhf.models.actor import load_language_model, make_trainable
from rlhf.models.batch import Span, group, micro_batches, read_spans
from rlhf.models.decoders import decoder_for
from rlhf.models.kv_cache import KVCache
from rlhf.models.loading import LoadOptions
from rlhf.models.lora import add_adapters
from rlhf.models.reference import WithoutAdapters
from rlhf.models.value import Head, ValueModel, output_width
from rlhf.rollout.content import Vocabulary
from tests.helpers import (
    CPU,
    FAMILIES,
    ROOT,
    answers_of,
    configure,
    function,
    placed,
    rows,
    run,
    tiny_model,
    trainer_for,
)

T = torch.tensor
CAUSAL = [family for family in FAMILIES if family != "bert"]
ONEDNN = torch.backends.cpu.get_cpu_capability().startswith("AVX")
SPANS = [
    Span([2, 300, 301, 302, 303, 304, 305, 306, 307], 3),
    Span([2, 310], 0),
    Span([2, 1, 2, 320, 321], 4),
]
# The CPU's own products and gradients start at a size that the tiny models do not reach.
WIDE = {
    "gpt2": {"n_embd": 384, "n_inner": 384, "initializer_range": 0.05},
    "opt": {"hidden_size": 384, "word_embed_proj_dim": 384, "ffn_dim": 384, "init_std": 0.05},
    "llama": {"hidden_size": 384, "intermediate_size": 384, "initializer_range": 0.05},
}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func)
        return func(*args, **(kwargs or {}))


def wide_model(world, folder, family):
    model = tiny_model(world, folder, family, **WIDE[family])
    for name, weight in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, where a dropped one would not show
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("path", ["static", "packed", "general"])
@pytest.mark.parametrize("family", CAUSAL)
def test_sampling_matches_a_plain_forward_pass_and_ignores_its_neighbours(
    world, tmp_path, vocabulary, family, path
):
    plain = tiny_model(world, tmp_path, family)
    often_ends = Vocabulary(vocabulary.tokenizer, vocabulary.size, set(range(2, 50)), [], CPU)
    model = placed(load_language_model(str(tmp_path), LoadOptions(fast_path=path != "general")))
    model.can_replay = path == "static"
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


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.by_token = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.searchsorted.Tensor:
            self.by_token.append([])
        if self.by_token:
            self.by_token[-1].append(str((func, tree_map_only(torch.Tensor, torch.Tensor.size, args))))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("stops", [[], ["\n\nHuman:"]])
@pytest.mark.parametrize("family", ["gpt2", "opt", "llama", "qwen3"])
def test_static_decoding_launches_the_same_kernels_for_every_token(
    world, tmp_path, monkeypatch, vocabulary, family, stops
):
    """That, and never waiting for a result, is what lets a CUDA graph replay it."""
    vocabulary = Vocabulary(vocabulary.tokenizer, vocabulary.size, {2}, [], CPU, stops)
    tiny_model(world, tmp_path, family)
    model = placed(load_language_model(str(tmp_path), LoadOptions()))
    model.can_replay = True
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # leaves out the CPU's shortcuts
    with Launches() as seen:
        answers_of(model, vocabulary, [span.tokens for span in SPANS], floor=3, max_answer_tokens=7, top_k=9)
    first, *others = seen.by_token[1:-1]
    assert others == [first] * 4
    assert not [launch for launch in first if "_local_scalar_dense" in launch or "nonzero" in launch]


@pytest.mark.parametrize("new_tokens", [4, 96], ids=["as they lie", "repacked"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "opt", "opt-350m", "qwen2", "qwen3"])
def test_lean_decoding_equals_transformers_with_adapters_biases_and_norms(
    world, tmp_path, monkeypatch, family, dtype, new_tokens
):
    monkeypatch.setattr("rlhf.engine.cpu.linear._LARGE_WEIGHT", 0)
    tiny_model(world, tmp_path, family)
    module = load_language_model(str(tmp_path), LoadOptions())
    make_trainable(module, LearnerConfig(lora_rank=4, lora_alpha=8))
    model = PlainEngine(TrainConfig(), CPU, dtype).learner(module, LearnerConfig())

    def logits(placed, is_lean):
        with placed.inference():
            decoder = decoder_for(placed, [span.tokens for span in SPANS], new_tokens)
            assert decoder.is_lean == is_lean
            decoder.start()
            running = torch.ones(len(SPANS), dtype=torch.bool)
            return torch.stack([decoder.step(running * token, running).float() for token in (300, 7, 301)])

    torch.manual_seed(0)
    for placed_model in (model, WithoutAdapters(model), model):
        # Many start at 0 or 1, where a dropped one would not show. A copy from before would show too.
        for weight in module.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
        lean = logits(placed_model, True)
        with module.transformer.register_forward_hook(lambda *_: None):
            plain = logits(placed_model, False)
        assert (lean - plain).norm() < (1e-4 if dtype == torch.float32 else 0.04) * plain.norm()


@pytest.mark.parametrize(
    "variant",
    [
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_weights": False},
        {"reorder_and_upcast_attn": True},
        {"add_cross_attention": True},
    ],
    ids=lambda variant: next(iter(variant)),
)
def test_gpt2s_variants_decode_as_a_plain_forward_pass(world, tmp_path, monkeypatch, vocabulary, variant):
    monkeypatch.setattr("rlhf.engine.cpu.linear._LARGE_WEIGHT", 0)
    monkeypatch.setattr("rlhf.models.lean._TOKENS_WORTH_REPACKING", {torch.float32: 1})
    plain = tiny_model(world, tmp_path, "gpt2", **variant)
    model = placed(load_language_model(str(tmp_path), LoadOptions()))
    with Operators() as called:
        answers = answers_of(model, vocabulary, [span.tokens for span in SPANS], max_answer_tokens=6)
    if ONEDNN and model.module.packed:
        assert torch.ops.mkldnn._reorder_linear_weight.default in called.seen
    for answer in answers:
        logprobs = plain(T([answer.span.tokens])).logits[0, answer.span.first :].log_softmax(-1)
        assert torch.allclose(answer.logprobs, logprobs[range(len(answer.tokens)), answer.tokens], atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 9, "temperature": 0.7}])
def test_a_cpus_shortcuts_in_sampling_change_no_answer(world, tmp_path, monkeypatch, vocabulary, settings):
    tiny_model(world, tmp_path, "llama")
    model, prompts = placed(load_language_model(str(tmp_path), LoadOptions())), [[2, 300], [2]] * 3
    short = answers_of(model, vocabulary, prompts, floor=4, **settings)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for ours, plain in zip(short, answers_of(model, vocabulary, prompts, floor=4, **settings), strict=True):
        assert (ours.tokens, ours.floored) == (plain.tokens, plain.floored)
        assert astuple(ours.stats) == pytest.approx(astuple(plain.stats), abs=1e-4)


def test_gradient_checkpointing_really_recomputes(world, tmp_path):
    tiny_model(world, tmp_path, "opt")
    model = load_language_model(str(tmp_path), LoadOptions())
    make_trainable(model, LearnerConfig(gradient_checkpointing=True))
    calls = []
    model.transformer.model.decoder.layers[0].fc1.register_forward_hook(lambda *_: calls.append(1))
    model(model.batch(SPANS)).sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize("count", [1, 3, 9, 100])
@pytest.mark.parametrize("family", WIDE)
def test_the_cpus_product_equals_the_plain_one(world, tmp_path, monkeypatch, family, count):
    monkeypatch.setattr("rlhf.engine.cpu.linear._CACHED_WEIGHT", 0)
    if ONEDNN and count == 100:  # many rows go to oneDNN only there
        monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX512")
    plain = wide_model(world, tmp_path, family)
    ours = placed(load_language_model(str(tmp_path), LoadOptions()), 128)
    tokens = torch.randint(3, 300, (count,)).tolist()
    with Operators() as called:
        (logits,) = read_spans(ours, [Span(tokens, 0)])
    assert torch.allclose(logits, plain(T([tokens])).logits[0], atol=1e-3)  # fp32 is off by 2e-4 here
    if ONEDNN and count > 3:
        assert torch.ops.mkldnn._linear_pointwise.default in called.seen


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}, {"lora_rank": 4}])
@pytest.mark.parametrize("role", ["actor", "critic"])
@pytest.mark.parametrize("family", CAUSAL)
def test_gradients_summed_in_place_equal_autograds(world, tmp_path, monkeypatch, family, role, options):
    monkeypatch.setattr("rlhf.engine.cpu.linear._LARGE_WEIGHT", 0)
    monkeypatch.setattr("rlhf.engine.cpu.linear._CACHED_WEIGHT", 0)
    plain, settings = tiny_model(world, tmp_path, family), LearnerConfig(**options)
    ours = load_language_model(str(tmp_path), LoadOptions())
    if role == "critic":
        plain, head = plain.base_model, torch.randn(1, output_width(plain.config))
        ours = ValueModel(ours.transformer.base_model, Head(head))
    make_trainable(ours, settings)
    if settings.lora_rank:
        add_adapters(plain, settings)
        for weight in (w for name, w in plain.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.1)
        ours.transformer.load_state_dict(plain.state_dict())
    learner = PlainEngine(TrainConfig(micro_batch_tokens=8), CPU, torch.float32).learner(ours, settings)

    def loss(output):
        return output.sum() if role == "critic" else output.log_softmax(-1)[:, 7].sum()

    for span in SPANS:
        output = plain(T([span.tokens]))[0][0, span.first :]
        loss(output @ head.T if role == "critic" else output).backward()
    for freed in (False, True, False):
        with Operators() as called:
            for _, batch in micro_batches(learner, SPANS):
                learner.backward(loss(learner(batch)))
        assert torch.ops.aten.addmm_.default in called.seen
        for (name, weight), twin in zip(ours.transformer.named_parameters(), plain.parameters(), strict=True):
            if twin.requires_grad:
                assert torch.allclose(weight.grad, twin.grad, atol=1e-4 * max(1, twin.grad.abs().max())), name
        block = weakref.ref(next(w for w in ours.parameters() if w.requires_grad).grad.untyped_storage())
        learner.step(0.0)
        if freed:
            learner.make_room()
        assert (block() is None) == freed


@pytest.mark.parametrize("family", ["opt", "llama"])
def test_gradients_in_bf16_equal_those_of_plain_autocast(world, tmp_path, family):
    plain = tiny_model(world, tmp_path, family)
    ours = load_language_model(str(tmp_path), LoadOptions())
    learner = PlainEngine(TrainConfig(micro_batch_tokens=8), CPU, torch.bfloat16).learner(
        ours, LearnerConfig()
    )
    for span in SPANS:
        with torch.autocast("cpu", torch.bfloat16):
            logits = plain(T([span.tokens])).logits[0, span.first :]
        logits.float().log_softmax(-1)[:, 7].sum().backward()
    for _, batch in micro_batches(learner, SPANS):
        learner.backward(learner(batch).float().log_softmax(-1)[:, 7].sum())
    found, expected = (torch.cat([w.grad.flatten() for w in model.parameters()]) for model in (ours, plain))
    assert (found - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}, {"lora_rank": 4}], ids=str)
@pytest.mark.parametrize("role", ["actor", "critic"])
def test_gradients_summed_in_place_in_bf16_equal_autograds(world, tmp_path, role, options):
    tiny_model(world, tmp_path, "opt")
    settings = LearnerConfig(**options)

    def gradients(in_place):
        torch.manual_seed(0)
        loaded_as = torch.bfloat16 if settings.lora_rank else torch.float32
        module = load_language_model(str(tmp_path), LoadOptions(loaded_as))
        if role == "critic":
            module = ValueModel(module.transformer.base_model, Head(torch.randn(1, 32)))
        make_trainable(module, settings)
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        for weight in trained:
            weight.data += 0.05 * torch.randn_like(weight)  # half of an adapter starts at 0
        engine = PlainEngine(TrainConfig(micro_batch_tokens=8, fast_path=in_place), CPU, torch.bfloat16)
        learner = engine.learner(module, settings)
        for _, batch in micro_batches(learner, SPANS):
            learner.backward(learner(batch).float().square().mean())
        return [weight.grad for weight in trained]

    torch.testing.assert_close(gradients(True), gradients(False), atol=1e-5, rtol=1e-4)


def test_a_weight_that_is_never_used_does_not_decay(world):
    actor = load_language_model(str(world / "actor"), LoadOptions())
    actor.unused = torch.nn.Linear(400, 400)
    before = actor.unused.weight.clone()
    learner = PlainEngine(TrainConfig(), CPU, torch.float32).learner(actor, LearnerConfig(weight_decay=0.1))
    learner.backward(learner(actor.batch(SPANS)).sum())
    learner.step(1.0)
    assert torch.equal(actor.unused.weight, before)


def test_a_finished_run_leaves_no_model_in_memory(world, tmp_path):
    def weights():
        return sum(type(thing) is torch.nn.Parameter for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = weights()
        rlhf.train(configure(world, tmp_path, "train.steps=1", "actor.gradient_checkpointing=true"))
        assert weights() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("family", WIDE)
def test_training_on_the_fast_paths_equals_training_without(world, tmp_path, family):
    wide_model(world, tmp_path / "actor", family)
    shared = [f"actor.model={tmp_path / 'actor'}", "reward.model=null", function("kind_words")]
    shared += ["generation.max_answer_tokens=10", "train.micro_batch_tokens=64", "guards.probe_answers=8"]
    for fast in (True, False):
        trainer = trainer_for(configure(world, tmp_path / str(fast), *shared, f"train.fast_path={fast}"))
        with closing(trainer.recorder):
            trainer.run(interrupted=lambda: False)
    for fast, plain in zip(rows(tmp_path / "True"), rows(tmp_path / "False"), strict=True):
        assert fast["logprob_mismatch"] < 1e-3
        for name in ("reward", "kl", "actor_loss", "critic_loss", "actor_grad_norm", "critic_grad_norm"):
            assert fast[name] == pytest.approx(plain[name], rel=1e-2, abs=1e-3), name


def test_a_fault_in_the_kv_cache_shows_in_logprob_mismatch(world, tmp_path, monkeypatch):
    def mismatch(name):
        trainer = trainer_for(configure(world, tmp_path / name, "train.steps=1"))
        with closing(trainer.recorder):
            trainer.run(interrupted=lambda: False)
        return rows(tmp_path / name)[0]["logprob_mismatch"]

    assert mismatch("sound") < 1e-3
    attend = KVCache.attend
    monkeypatch.setattr(KVCache, "attend", lambda *arguments: 0.8 * attend(*arguments))
    assert mismatch("faulty") > 0.05


def test_kernels_for_ever_new_lengths_do_not_pile_up():
    program = """
import os, psutil, torch
from rlhf.engine.cpu.linear import limit_kernel_caches, speed_up_linear_layers
for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.pop(cache, None)
layer = torch.nn.Linear(384, 768).requires_grad_(False)
torch.backends.cpu.get_cpu_capability = lambda: 'AVX512'
limit_kernel_caches()
speed_up_linear_layers(layer, None)
sizes = []
for rows in range(600, 0, -1):
    layer(torch.zeros(rows, 384))
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[50])
"""
    assert int(run(sys.executable, "-c", program).stdout) < 50_000_000


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
@pytest.mark.parametrize(("users", "reused"), [({}, True), ({"MALLOC_TRIM_THRESHOLD_": "0"}, False)])
def test_freed_memory_is_reused_unless_the_user_has_tuned_malloc(users, reused):
    program = """
import psutil, runpy
runpy.run_path("rlhf/engine/cpu/heap.py")["keep_freed_memory"]()
before = psutil.Process().memory_info().rss
block = b"x" * 20_000_000
del block
print(psutil.Process().memory_info().rss - before)
"""
    assert (int(run(sys.executable, "-c", program, cwd=ROOT, **users).stdout) > 10_000_000) == reused


def test_micro_batches_keep_to_their_budget():
    assert group([5, 5, 3, 20, 2], 10, packed=True) == [[0, 1], [2], [3], [4]]
    assert group([5, 2, 3, 20, 2], 10, packed=False) == [[3], [0, 2], [1, 4]]
