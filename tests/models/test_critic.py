from contextlib import closing

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

import rlhf
from rlhf.config import load_config
from rlhf.engine.sharing import FrozenWeights
from rlhf.models.batch import Span
from rlhf.models.critic import load_critic
from rlhf.models.loading import LoadOptions
from tests.helpers import configure, function, rows, train_with, trainer_for, weight_gap

LORA = ("actor.lora_rank=2", function("kind_words"))


@pytest.mark.parametrize(
    ("overrides", "rank"),
    [([], 2), (["critic.lora_rank=null"], 2), (["critic.lora_rank=0"], 0), (["critic.lora_rank=4"], 4)],
)
def test_the_critics_rank_follows_the_actors_unless_set(world, tmp_path, overrides, rank):
    assert configure(world, tmp_path, *LORA, *overrides).critic.lora_rank == rank


@pytest.mark.parametrize(
    ("overrides", "owner"),
    [
        ([*LORA, "critic.lora_modules=fc1"], lambda task: task.actor),
        (["critic.lora_rank=2", function("kind_words")], lambda task: task.parts.sampler.reference),
        (["actor.lora_rank=2"], lambda task: task.parts.reward.models[0]),
    ],
    ids=["the actor's", "the reference's", "the reward model's"],
)
def test_a_lora_critic_shares_the_trunk_that_it_starts_from(world, tmp_path, overrides, owner):
    trainer = trainer_for(configure(world, tmp_path, *overrides))
    trainer.recorder.close()
    owned = {weight.data_ptr() for weight in owner(trainer.task).module.parameters()}
    critics = {t.data_ptr() for _, t in trainer.task.learners["critic"].frozen_tensors() if t.ndim > 1}
    assert critics and critics <= owned


def test_weights_that_only_start_alike_are_not_shared():
    first, second = (torch.nn.Linear(20, 20).requires_grad_(False) for _ in range(2))
    second.weight.copy_(first.weight)[-1, -1] += 1
    frozen = FrozenWeights()
    frozen.share(first)
    frozen.share(second)
    assert not first.weight.equal(second.weight)


@pytest.fixture(scope="module")
def lora_run(world, tmp_path_factory):
    config = configure(world, tmp_path_factory.mktemp("lora"), *LORA, "actor.learning_rate=3e-3")
    trainers = []
    return train_with(config, lambda trainer, _: trainers.append(trainer)).output_dir, trainers[0].task


def test_a_shared_trunk_changes_no_result(world, tmp_path, monkeypatch, lora_run):
    monkeypatch.setattr(FrozenWeights, "share", lambda *_: None)
    apart = rlhf.train(configure(world, tmp_path, *LORA, "actor.learning_rate=3e-3")).output_dir
    assert weight_gap(lora_run[0] / "actor", apart / "actor") == 0
    assert rows(lora_run[0]) == rows(apart)


def test_a_lora_run_stores_the_trunk_once_and_its_adapters_load_as_whole_models(world, tmp_path, lora_run):
    folder, task = lora_run
    assert list(folder.rglob("model.safetensors")) == [folder / "actor" / "model.safetensors"]
    tokens = torch.tensor([[2, 300, 301, 302]])
    start, merged, adapted = (
        AutoModelForCausalLM.from_pretrained(path)(tokens).logits
        for path in (world / "actor", folder / "actor", folder / "adapter")
    )
    assert torch.allclose(adapted, merged, atol=1e-4) and not torch.allclose(start, merged, atol=1e-2)
    critic = task.learners["critic"].module
    batch = critic.batch([Span(tokens[0].tolist(), 0)])
    again, on_raw_scale = load_critic(
        configure(world, tmp_path, f"critic.model={folder / 'critic'}"), LoadOptions()
    )
    assert torch.allclose(again(batch), critic(batch), atol=1e-5) and not on_raw_scale
    hidden = AutoModel.from_pretrained(folder / "critic")(tokens).last_hidden_state[0]
    assert torch.allclose(hidden, critic.transformer(**batch.inputs).last_hidden_state[0], atol=1e-4)


def test_a_stored_full_critic_resumes_as_it_was_under_a_config_that_leaves_its_rank_unset(world, tmp_path):
    whole = rlhf.train(configure(world, tmp_path / "whole", *LORA, "critic.lora_rank=0")).output_dir
    rlhf.train(configure(world, tmp_path / "run", *LORA, "critic.lora_rank=0", "train.steps=2"))
    resumed = rlhf.train(configure(world, tmp_path / "run", *LORA), resume=True).output_dir
    assert weight_gap(resumed / "critic", whole / "critic") == 0
    assert load_config(resumed / "config.yaml").critic.lora_rank == 0
    with pytest.raises(rlhf.InputError, match="lora_rank changed"):
        rlhf.train(configure(world, resumed, *LORA, "critic.lora_rank=2"), resume=True)


def test_old_values_from_the_training_pass_equal_those_of_a_pass_of_their_own(world, tmp_path):
    def one_step(name, own_pass):
        small = ("train.steps=1", "train.micro_batch_tokens=64", "generation.max_answer_tokens=10")
        trainer = trainer_for(configure(world, tmp_path / name, *small, "guards.probe_answers=8"))
        ppo = trainer.task.algorithm
        if own_pass:  # as it makes for several minibatches, though the updater still takes one
            ppo._settings = ppo._settings.model_copy(update={"minibatches": 2})
        with closing(trainer.recorder):
            trainer.run(interrupted=lambda: False)
        return rows(tmp_path / name)[0]

    saved = one_step("saved", own_pass=False)
    assert saved["critic_grad_norm"] > 0 and saved["actor_grad_norm"] > 0
    assert saved == pytest.approx(one_step("made", own_pass=True), abs=1e-5)
