import json

import pytest
from typer.testing import CliRunner

from rlhf.cli.commands import app
from rlhf.config import load_config
from rlhf.config.stage_configs import stage_configs
from rlhf.core.errors import InputError
from rlhf.tasks.train import observed_run
from tests.helpers import rows, weight_gap
from tests.stages.helpers import Listener, run_stage, stage_config

QUICK = (
    "pipeline.sft.train.steps=6",
    "pipeline.reward.train.steps=12",
    "pipeline.rl.actor.learning_rate=1e-5",
    "pipeline.rl.eval.answers=0",
    "generation.max_answer_tokens=20",
    "guards.probe_answers=8",
    "guards.enabled=false",
    "checkpoint.every=2",
)


def test_a_pipeline_killed_in_each_stage_ends_with_the_same_actor(world, pairs, tmp_path):
    whole = run_stage("pipeline", world / "actor", pairs, tmp_path / "whole", *QUICK)
    assert whole.steps == 4 and load_config(tmp_path / "whole/config.yaml").actor.model.endswith(
        "1-sft/actor"
    )
    assert json.loads((tmp_path / "whole/2-reward/result.json").read_text())["evaluation"]["accuracy"] > 0.9
    arguments = ("pipeline", world / "actor", pairs, tmp_path / "cut", *QUICK)
    for resume, dies_at in ((False, (1, 3)), (True, (2, 3)), (True, (2, 3))):
        with pytest.raises(SystemExit):
            run_stage(*arguments, resume=resume, listener=Listener(dies_at))
    with pytest.raises(InputError, match="earlier run"):
        run_stage(*arguments)
    run_stage(*arguments, "pipeline.sft.train.steps=9", resume=True, listener=(listener := Listener()))
    assert listener.heard("the change to train.steps has no effect")
    for export in ("1-sft/actor", "2-reward/reward", "actor"):
        assert weight_gap(tmp_path / "whole" / export, tmp_path / "cut" / export) == 0


def test_a_stage_that_learned_nothing_stops_it(world, pairs, tmp_path):
    result = run_stage("pipeline", world / "actor", pairs, tmp_path, "pipeline.sft.actor.learning_rate=0")
    assert result.exit_code == 3 and result.message.startswith(
        "The pipeline stops: fine-tuning learned nothing"
    )
    assert not (tmp_path / "2-reward").exists() and not (tmp_path / "actor").exists()


def test_an_object_for_rl_alone_is_refused_before_any_stage(world, pairs, tmp_path):
    config = stage_config("pipeline", world / "actor", pairs, tmp_path / "run")
    config.pipeline.rl = {"data": {"path": [{"prompt": "Hello"}]}}
    with pytest.raises(InputError, match=r"pipeline\.rl\.data\.path takes a path"):
        observed_run(config, False, Listener())


def test_each_stage_gets_the_common_settings_and_its_own(tmp_path):
    overrides = ("actor.lora_rank=4", "algorithm=grpo", "reward.clip=3", "pipeline.reward.train.steps=9")
    sft, reward, rl = stage_configs(
        stage_config("pipeline", "base", "d", tmp_path, *overrides), tmp_path
    ).values()
    assert [own.train.steps for own in (sft, reward, rl)] == [4, 9, 4]
    assert reward.reward.model == rl.actor.model == str(tmp_path / "1-sft/actor")
    assert (reward.reward.lora_rank, rl.algorithm, rl.reward.clip) == (4, "grpo", 3)
    skipping = stage_config("pipeline", "base", "d", tmp_path, "data.shares=0,1,1", "reward.model=encoder")
    reward, rl = stage_configs(skipping, tmp_path).values()
    assert (reward.reward.model, rl.actor.model) == ("encoder", "base")
    with pytest.raises(InputError, match=r"stage rl: .*did you mean 'steps'"):
        stage_configs(stage_config("pipeline", "base", "d", tmp_path, "pipeline.rl.train.stpes=1"), tmp_path)


@pytest.mark.parametrize(
    ("command", "model", "said"), [("sft", "actor", "Perplexity"), ("reward", "reward", "longer wins")]
)
def test_the_commands(world, pairs, tmp_path, command, model, said):
    config, folder = tmp_path / "config.yaml", tmp_path / "run"
    config.write_text(json.dumps({model: {"model": str(world / "actor")}, "data": {"path": str(pairs)}}))
    done = CliRunner().invoke(
        app, [command, str(config), "train.steps=2", "eval.answers=4", f"output_dir={folder}"]
    )
    assert done.exit_code == 0 and said in done.output, done.output
    assert len(rows(folder)) == 2 and (folder / model / "model.safetensors").is_file()
    assert said in (folder / "report.html").read_text()
    assert CliRunner().invoke(app, ["report", str(folder)]).exit_code == 0


def test_check_shows_what_each_stage_reads(world, pairs, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        json.dumps(
            {"task": "pipeline", "actor": {"model": str(world / "actor")}, "data": {"path": str(pairs)}}
        )
    )
    stages = json.loads(CliRunner().invoke(app, ["check", str(config), "--json"]).stdout)["stages"]
    assert sum(own["train"] + own["held_out"] for own in stages.values()) == 600
    assert "Assistant:⟦ Gladly." in stages["sft"]["examples"][0] and stages["reward"]["run_seconds"] > 0
    assert "⟦beats⟧" in CliRunner().invoke(app, ["check", str(config), "task=reward"]).stdout


def stages_with(folder, *overrides):
    return stage_configs(stage_config("pipeline", "base", "d", folder, *overrides), folder)


def test_a_stages_own_steps_win_over_common_passes(tmp_path):
    stages = stages_with(tmp_path, "train.data_passes=1", "pipeline.rl.train.steps=100")
    assert [own.train.data_passes for own in stages.values()] == [1, 1, None]


def test_a_stage_cannot_divide_the_data_by_a_seed_of_its_own(tmp_path):
    with pytest.raises(InputError, match="others' prompts"):
        stages_with(tmp_path, "pipeline.rl.seed=7")
    assert stages_with(tmp_path, "pipeline.rl.seed=7", "pipeline.rl.data.path=own")["rl"].seed == 7


def test_a_stage_with_its_own_data_needs_no_share_and_reads_all_of_it(tmp_path):
    own = "pipeline.sft.data.path=own"
    assert stages_with(tmp_path, own, "data.shares=0,1,1")["sft"].data.shares is None
    stages = stages_with(tmp_path, own, "data.deepspeed_chat_split=2,4,4")
    assert [each.data.deepspeed_chat_split for each in stages.values()] == ["1,0,0", "2,4,4", "2,4,4"]
    assert stages_with(tmp_path, "pipeline.rl.data.path=own", "data.shares=1,1,0")["rl"].data.shares is None
    with pytest.raises(InputError, match="leaves nothing for rl"):
        stages_with(tmp_path, "data.shares=1,1,0")


def test_a_reward_of_the_users_takes_the_place_of_the_second_stage(tmp_path):
    own = "reward.function=reward.py:score"
    with pytest.raises(InputError, match=r"data\.shares=1,0,1"):
        stages_with(tmp_path, own)
    assert list(stages_with(tmp_path, own, "data.shares=1,0,1")) == ["sft", "rl"]
