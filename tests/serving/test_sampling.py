"""Runs that sample on a server learn from the distribution that it drew from."""

import os
import signal
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import rlhf
from rlhf.core.streams import Stream
from rlhf.rollout.answer import Answer, Served
from rlhf.tasks.rl.off_policy import importance_weighted
from tests.algorithms.test_exact_optimum import share_of_the_optimum
from tests.helpers import rows, trainer_for
from tests.reward_functions import kind_words

pytestmark = pytest.mark.xdist_group("serving")


@pytest.mark.parametrize(
    "settings",
    [
        ("algorithm=ppo", "train.batch_size=4", "vllm.sleep=true"),
        ("actor.lora_rank=4", "generation.temperature=0.7", "generation.min_answer_tokens=4"),
        ("algorithm=rloo", "group.redraws=1", "generation.stop_strings=['e t', '.']", "train.dtype=bf16"),
        ("actor.lora_rank=2", "vllm.as_adapter=false"),
    ],
    ids=["ppo", "grpo", "rloo", "merged"],
)
def test_each_step_is_sampled_by_the_weights_that_it_trains(world, server, tmp_path, caplog, settings):
    caplog.set_level("INFO", "rlhf")
    server.restart(world / "actor", "--enable-sleep-mode")
    result = rlhf.train(server.config(world, tmp_path, "actor.learning_rate=1e-3", *settings))
    noise = 0.1 if "train.dtype=bf16" in settings else 1e-4
    assert result.status == "completed" and rows(tmp_path)[-1]["kl"] != 0
    assert all(row["sampler_gap"] < noise and row["updates_behind"] == 0 for row in rows(tmp_path))
    left = server.set()
    assert not (left["adapters"] or left["is_asleep"] or list(tmp_path.glob(".vllm*")))
    assert bool(server.asked("/sleep")) == ("vllm.sleep=true" in settings)
    assert bool(server.asked("/collective_rpc")) != ("actor.lora_rank=4" in settings)
    assert ("does not reload an output head" in caplog.text) != ("lora_rank" in str(settings))


def test_weights_are_announced_as_they_would_be_sent_by_nccl(world, server, tmp_path, monkeypatch):
    class Pipe:
        def __init__(self, device):
            os.mkfifo(tmp_path / "pipe")
            self.unique_id = bytes(tmp_path / "pipe")

        def join(self, size):
            assert size == 2

        def broadcast(self, tensor):
            (tmp_path / "pipe").write_bytes(tensor.detach().numpy().tobytes())

    monkeypatch.setattr("rlhf.serving.nccl.Link", Pipe)
    server.restart(world / "actor", "--weight-transfer-config", '{"backend": "nccl"}')
    rlhf.train(server.config(world, tmp_path / "run", "vllm.transfer=nccl", "train.steps=2"))
    assert rows(tmp_path / "run")[1]["sampler_gap"] < 1e-4 < abs(rows(tmp_path / "run")[1]["kl"])
    assert len(server.asked("/finish_weight_update")) == 2 and not server.asked("/collective_rpc")


def test_an_answer_is_what_our_own_decoder_would_make_of_its_tokens(world, server, tmp_path):
    """The stop `s>` could be found in a special token's text, so the server is not told of it."""
    settings = (
        "generation.stop_strings=[' the', '<|', 's>']",
        "generation.max_answer_tokens=16",
        "vllm.for_judge=true",
    )
    with closing(trainer_for(server.config(world, tmp_path, *settings)).task) as task:
        sampler, prompts = task.parts.sampler, task.baseline.rollout.prompts
        greedy = replace(
            sampler.unaided, settings=sampler.unaided.settings.model_copy(update={"temperature": 0})
        )
        served, decoded = (
            sampler.roll_out(model, prompts, Stream.PROBE, 0, greedy).answers
            for model in (task.actor, sampler.reference)
        )
    assert server.asked("/v1/completions")[-1]["stop"] == [" the", "<|"]
    assert any(answer.stats.finished for answer in served)
    for ours, theirs in zip(decoded, served, strict=True):
        assert theirs.served and not ours.served
        assert (theirs.tokens, theirs.text) == (ours.tokens, ours.text)
        assert vars(theirs.stats) == pytest.approx(vars(ours.stats), abs=1e-3)


def test_a_stop_string_under_the_floor_still_ends_the_answer(world, server, tmp_path):
    settings = "generation.stop_strings=['.']", "generation.min_answer_tokens=10"
    with closing(trainer_for(server.config(world, tmp_path, *settings)).task) as task:
        answers = task.roll_out(0).answers
    assert any(len(answer.tokens) < 10 and answer.stats.finished for answer in answers)
    assert not any("." in answer.text for answer in answers)
    assert all(answer.log_weights.abs().max() < 1e-4 for answer in answers)


def test_the_judge_reads_the_exported_adapter_on_the_server(world, server, tmp_path):
    settings = (
        "actor.lora_rank=4",
        "vllm.for_judge=true",
        "eval.answers=4",
        "train.steps=1",
        "guards.probe_answers=4",
    )
    assert rlhf.train(server.config(world, tmp_path, *settings)).exported_step == 1
    last = server.asked("/v1/load_lora_adapter")[-1]["lora_name"]
    greedy = {
        request["model"] for request in server.asked("/v1/completions") if request.get("temperature") == 0
    }
    assert greedy == {str(world / "actor"), last}


def test_the_next_batch_is_scored_while_this_one_trains(world, server, tmp_path):
    batches = []

    def reward(completions):
        batches.append((threading.current_thread() is threading.main_thread(), completions))
        return kind_words(completions)

    settings = "train.steps_ahead=1", "train.steps=4", "log.samples=8", "actor.learning_rate=1e-3"
    config = server.config(world, tmp_path, *settings)
    config.reward.function = reward
    rlhf.train(config)
    assert [row["updates_behind"] for row in rows(tmp_path)] == [0, 1, 1, 1]
    assert all(row["sampler_gap"] > 1e-3 for row in rows(tmp_path)[1:])
    samples = rows(tmp_path, "samples")
    ahead = [answer for in_main, answers in batches if not in_main for answer in answers]
    assert sorted(ahead) == sorted(sample["answer"] for sample in samples)
    assert [sample["reward"] for sample in samples] == kind_words([sample["answer"] for sample in samples])


def test_plain_functions_never_run_at_the_same_time_and_each_sees_its_own_step(world, server, tmp_path):
    running, overlaps, steps = [], [], []

    def slow(completions, trainer_state):
        running.append(1)
        overlaps.append(len(running) > 1)
        steps.append(trainer_state.global_step)
        time.sleep(0.3 * (threading.current_thread() is not threading.main_thread()))
        running.pop()
        return kind_words(completions)

    config = server.config(world, tmp_path, "train.steps_ahead=1").model_dump()
    rlhf.train(config | {"reward": {"sum": [{"function": slow}, {"function": slow}]}})
    assert not any(overlaps) and steps.count(1) == steps.count(2) == 2


def test_a_reward_that_sets_an_alarm_goes_back_to_the_main_thread(world, server, tmp_path):
    def reward(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return kind_words(completions)

    config = server.config(world, tmp_path, "train.steps_ahead=1")
    config.reward.function = reward
    assert rlhf.train(config).steps == 3 and all(row["applied"] for row in rows(tmp_path))


def test_importance_weights_turn_the_samplers_mean_into_the_actors_token_by_token():
    generator = torch.Generator().manual_seed(0)
    actor, sampler = torch.randn(2, 6, generator=generator).log_softmax(1)
    answer = Answer(None, list(range(6)), "", None, True, actor, None, [], None, Served(sampler, None))

    def weights(bound):
        logprobs = actor.clone().requires_grad_()
        weighted = importance_weighted(logprobs, [answer], bound)
        assert weighted.equal(logprobs)
        return torch.autograd.grad(weighted.sum(), logprobs)[0]

    torch.testing.assert_close(sampler.exp() * weights(None), actor.exp())
    assert weights(None).max() > 2 and weights(2.0).equal(weights(None).clamp(max=2))


@pytest.mark.parametrize(("max_weight", "reaches_it"), [(2.0, True), (None, False)])
def test_the_correction_reaches_the_optimum_through_a_wrong_and_late_server(
    server, tmp_path, max_weight, reaches_it
):
    def with_the_server(reference):
        server.restart(reference)
        server.set(logit_bias=[0.5, -0.5, 0.5, -0.5])
        return {
            "algorithm": "grpo",
            "group": {"size": 16},
            "generation": {"url": server.url},
            "train": {"steps_ahead": 1},
            "vllm": {"max_weight": max_weight, "tolerance": 1, "for_judge": False},
        }

    reached = share_of_the_optimum(tmp_path, with_the_server)
    assert reached >= 0.95 if reaches_it else reached < 0.92
