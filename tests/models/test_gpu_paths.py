"""What only a GPU runs, on stand-ins for the flash kernel and the CUDA graph."""

from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlhf.config.schema import LearnerConfig, TrainConfig
from rlhf.engine.plain import PlainEngine
from rlhf.models.actor import load_language_model
from rlhf.models.attention import Packing
from rlhf.models.kv_cache import StaticKVCache
from rlhf.models.loading import LoadOptions
from rlhf.rollout.content import Vocabulary
from tests.helpers import CPU, answers_of, placed, tiny_model
from tests.models.test_shared_prompts import LONG, PACKED, SHORT, like_flash

META = torch.device("meta")
PROMPTS = [LONG, SHORT, LONG, [2], SHORT, LONG]
aten = torch.ops.aten


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.made.append((func, args, kwargs or {}, result))
        return result

    def of(self, operator):
        return [(args, kwargs) for func, args, kwargs, _ in self.made if func is operator]


class LikeAGraph:
    """From the third token on, the second one's operators run again on the same memory, with no Python."""

    def __init__(self, work, device):
        self._work, self._count, self._calls = work, 0, Calls()

    def __call__(self):
        self._count += 1
        if self._count == 1:
            self._work()
        elif self._count == 2:
            with self._calls:
                self._work()
            assert not self._calls.of(aten.lift_fresh.default)  # a copy from the host cannot be recorded
        else:
            for func, args, kwargs, result in self._calls.made:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def often_ending(vocabulary, stops=()):
    return Vocabulary(vocabulary.tokenizer, vocabulary.size, set(range(2, 50)), [], CPU, stops)


def assert_same_answers(ours, plain):
    assert len({len(answer.tokens) for answer in plain}) > 1
    for one, other in zip(ours, plain, strict=True):
        assert (one.tokens, one.floored, one.text) == (other.tokens, other.floored, other.text)
        assert one.stats.content == other.stats.content
        torch.testing.assert_close((one.logprobs, one.kept), (other.logprobs, other.kept), atol=1e-4, rtol=0)


@pytest.mark.parametrize("path", ["plain.PlainEngine", "zero.DeepSpeedEngine"])
def test_an_engine_on_a_gpu_turns_off_cudnns_attention(request, path):
    module, name = path.split(".")
    if module == "zero":
        pytest.importorskip("deepspeed")
    engine, cuda = getattr(import_module(f"rlhf.engine.{module}"), name), torch.backends.cuda
    before = cuda.cudnn_sdp_enabled()
    request.addfinalizer(lambda: cuda.enable_cudnn_sdp(before))
    cuda.enable_cudnn_sdp(True)
    engine(TrainConfig(fast_path=False), torch.device("cuda"), torch.bfloat16)
    assert not cuda.cudnn_sdp_enabled()


def test_torchs_flash_operator_is_called_once_with_what_its_kernel_requires(monkeypatch):
    for module in ("attention", "kv_cache"):
        monkeypatch.setattr(f"rlhf.models.{module}.has_flash", lambda _: True)

    def projected(rows, tokens):
        """Under autocast only the values are in 16 bits."""
        kinds = (4, torch.float32), (2, torch.float32), (2, torch.bfloat16)
        return [
            torch.empty(rows, tokens, heads, 8, dtype=dtype, device=META).transpose(1, 2).requires_grad_()
            for heads, dtype in kinds
        ]

    lengths, packed = [5, 6, 2], projected(1, 10)
    packing, positions = Packing(lengths, [0, 3, 0], META), torch.tensor(lengths, device=META)
    cache = StaticKVCache(positions, 6, 4)
    cache.expect_token(positions, positions > 0)
    with Calls() as calls:
        output = packing.attend(0, *packed, 0.5)
        gradients = torch.autograd.grad(output.sum(), packed)
        with torch.no_grad():
            assert cache.attend(0, *projected(3, 1), 0.5).shape == (3, 1, 4, 8)
    assert output.shape == (1, 10, 4, 8)
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in packed]
    training, decoding = calls.of(aten._flash_attention_forward.default)
    for (args, kwargs), longest in ((training, (5, 6)), (decoding, (1, 10))):
        assert all(x.dtype == torch.bfloat16 and x.ndim == 3 and x.stride(-1) == 1 for x in args[:3])
        assert all(x.dtype == torch.int32 and x.shape == (4,) and x.is_contiguous() for x in args[3:5])
        assert (*args[5:9], kwargs["scale"]) == (*longest, 0.0, True, 0.5)
    used = decoding[1]["seqused_k"]
    assert used.dtype == torch.int32 and used.shape == (3,) and used.is_contiguous()
    assert training[1].get("seqused_k") is None  # the backward pass would ignore it


@pytest.mark.parametrize("family", PACKED)
def test_decoding_through_flash_equals_the_general_path(world, tmp_path, monkeypatch, vocabulary, family):
    tiny_model(world, tmp_path, family)
    ours, plain = (
        placed(load_language_model(str(tmp_path), LoadOptions(fast_path=on))) for on in (True, False)
    )
    ours.can_replay, vocabulary = True, often_ending(vocabulary)
    for module in ("attention", "kv_cache"):
        monkeypatch.setattr(f"rlhf.models.{module}.has_flash", lambda _: True)
        monkeypatch.setattr(f"rlhf.models.{module}.flash_attention", like_flash)
    assert_same_answers(answers_of(ours, vocabulary, PROMPTS), answers_of(plain, vocabulary, PROMPTS))


@pytest.mark.parametrize("family", PACKED)
def test_replayed_decoding_equals_the_general_path(world, tmp_path, monkeypatch, vocabulary, family):
    tiny_model(world, tmp_path, family)
    ours, plain = (
        placed(load_language_model(str(tmp_path), LoadOptions(fast_path=on))) for on in (True, False)
    )
    ours.can_replay, vocabulary = True, often_ending(vocabulary, ["e a", "s "])
    settings = {"floor": 5, "top_k": 200, "top_p": 0.95, "temperature": 0.9}
    expected = answers_of(plain, vocabulary, PROMPTS, **settings)
    monkeypatch.setattr("rlhf.rollout.generate.Replayed", LikeAGraph)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # leaves out the CPU's shortcuts
    assert_same_answers(answers_of(ours, vocabulary, PROMPTS, **settings), expected)


def test_a_gpu_that_cannot_replay_gives_the_same_answers(world, tmp_path, monkeypatch, vocabulary):
    tiny_model(world, tmp_path, "llama")
    model, vocabulary = placed(load_language_model(str(tmp_path), LoadOptions())), often_ending(vocabulary)
    prompts = [*PROMPTS, *PROMPTS[:2]] * 2
    expected = answers_of(model, vocabulary, prompts)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # leaves out the CPU's shortcuts
    assert_same_answers(answers_of(model, vocabulary, prompts), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["opt", "llama"])
def test_in_16_bits_the_error_is_at_most_twice_that_of_transformers(
    world, tmp_path, monkeypatch, vocabulary, family, dtype
):
    plain, ours = tiny_model(world, tmp_path, family), load_language_model(str(tmp_path), LoadOptions())
    actor = PlainEngine(TrainConfig(), CPU, dtype).learner(ours, LearnerConfig())
    actor.can_replay = True
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with Calls() as calls:
        answers = answers_of(actor, vocabulary, sorted(PROMPTS), max_answer_tokens=8)
    head = ours.transformer.lm_head.weight
    assert sum(args[0] is head for args, _ in calls.of(aten._to_copy.default)) == 1  # not once a token
    spans, tokens = [answer.span for answer in answers], [t for answer in answers for t in answer.tokens]

    def logprobs_and_gradient(model, logits):
        logprobs = logits.float().log_softmax(-1)[range(len(tokens)), tokens]
        gradients = torch.autograd.grad(logprobs.sum(), list(model.parameters()))
        return logprobs.detach(), torch.cat([gradient.to_dense().flatten() for gradient in gradients])

    def plainly(sixteen_bit):
        with torch.autocast("cpu", dtype, enabled=sixteen_bit):
            logits = [plain(torch.tensor([span.tokens])).logits[0, span.first :] for span in spans]
        return logprobs_and_gradient(plain, torch.cat(logits))

    exact, usual, trained = (
        plainly(False),
        plainly(True),
        logprobs_and_gradient(ours, actor(ours.batch(spans))),
    )
    sampled = torch.cat([answer.logprobs for answer in answers])
    for found, part in ((sampled, 0), (trained[0], 0), (trained[1], 1)):
        assert found.dist(exact[part]) <= 2 * usual[part].dist(exact[part])
