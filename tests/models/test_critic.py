import shutil

import pytest

import rlhf
from rlhf.config import load_config
from tests.helpers import configure, function, trainer_for, weight_gap

LORA = ("actor.lora_rank=2", function("kind_words"))


@pytest.mark.parametrize(
    ("overrides", "rank"),
    [([], 2), (["critic.lora_rank=null"], 2), (["critic.lora_rank=0"], 0), (["critic.lora_rank=4"], 4)],
)
def test_the_critics_rank_follows_the_actors_unless_set(world, tmp_path, overrides, rank):
    assert configure(world, tmp_path, *LORA, *overrides).critic.lora_rank == rank


@pytest.mark.parametrize(
    ("overrides", "shared"),
    [([*LORA, "critic.lora_modules=fc1"], True), (["actor.lora_rank=2"], False)],
    ids=["from the actor", "from the reward model"],
)
def test_a_lora_critic_shares_the_trunk_of_the_actor_that_it_starts_from(world, tmp_path, overrides, shared):
    trainer = trainer_for(configure(world, tmp_path, *overrides))
    trainer.recorder.close()
    actors, critics = (
        {tensor.data_ptr() for _, tensor in trainer.task.learners[name].frozen_tensors()}
        for name in ("actor", "critic")
    )
    assert critics and critics & actors == (critics if shared else set())


def test_a_shared_trunk_changes_no_result(world, tmp_path):
    copy = shutil.copytree(world / "actor", tmp_path / "copy")
    shared = rlhf.train(configure(world, tmp_path / "shared", *LORA)).output_dir
    apart = rlhf.train(configure(world, tmp_path / "apart", *LORA, f"critic.model={copy}")).output_dir
    assert [weight_gap(shared / name, apart / name) for name in ("actor", "critic")] == [0, 0]


def test_a_stored_full_critic_resumes_as_it_was_under_a_config_that_leaves_its_rank_unset(world, tmp_path):
    whole = rlhf.train(configure(world, tmp_path / "whole", *LORA, "critic.lora_rank=0")).output_dir
    rlhf.train(configure(world, tmp_path / "run", *LORA, "critic.lora_rank=0", "train.steps=2"))
    resumed = rlhf.train(configure(world, tmp_path / "run", *LORA), resume=True).output_dir
    assert weight_gap(resumed / "critic", whole / "critic") == 0
    assert load_config(resumed / "config.yaml").critic.lora_rank == 0
    with pytest.raises(rlhf.InputError, match="lora_rank changed"):
        rlhf.train(configure(world, resumed, *LORA, "critic.lora_rank=2"), resume=True)
