"""Real DeepSpeed on two CPU ranks."""

import json
import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import rlhf
from tests.helpers import ROOT, config_file, configure, decisions, rows, run, train_with, weight_gap
from tests.ranks.scenarios import (
    AUTO_RATE,
    GROUPS,
    JUDGED,
    KILLED,
    LEAN,
    ONE_UPDATE,
    SMALL,
    UNEVEN,
    pretraining,
    ruin_at,
    stored_in_bf16,
)
from tests.serving.server import servers_of

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.xdist_group("ranks")


def launch(*arguments, **extra):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    return run(
        "deepspeed", "--master_addr", "127.0.0.1", "--master_port", port, "--num_gpus", 2, *arguments, **extra
    )


@pytest.fixture(scope="module")
def out(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    # The second prompt has been answered already, so the actor ends it at once.
    asked = "\n\nHuman: How do I fix my bike?\n\nAssistant:"
    prompts = [asked, f"{asked} Well. Just dry the bike twice.<|endoftext|>"]
    (folder / "mixed.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    shutil.copytree(world / "actor", folder / "bf16_model")
    AutoModelForCausalLM.from_pretrained(world / "actor").bfloat16().save_pretrained(folder / "bf16_model")
    rlhf.train(configure(world, folder / "moved", *SMALL, "train.steps=2"))
    killed = config_file(world, folder / "killed", *SMALL, *KILLED)
    launch("--module", "rlhf", "train", killed, SIGNAL_ON_WRITING="step-000004/manifest.json")
    assert (folder / "killed" / "checkpoints" / ".draft-step-000004").exists()
    done = launch("--module", "tests.ranks.scenarios", world, folder)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


@pytest.fixture(scope="module")
def plain(world, out):
    return rlhf.train(configure(world, out / "plain", *SMALL, *ONE_UPDATE)).output_dir


def outcome(out, name):
    first, second = (json.loads((out / f"{name}.rank{rank}").read_text()) for rank in (0, 1))
    assert first == second
    return first


def assert_same_weights(first, second, tolerance, models=("actor", "critic", "actor_ema")):
    for model in models:
        assert weight_gap(first / model, second / model) <= tolerance, model


@pytest.mark.parametrize("name", ["stage0", "stage1", "stage2", "stage3", "per_token", "general", "blocks"])
def test_one_update_gives_the_plain_engines_weights(world, out, plain, name):
    ours, theirs = rows(out / name, "samples"), rows(plain, "samples")
    assert [sample["answer"] for sample in ours] == [sample["answer"] for sample in theirs]
    assert len({len(sample["answer"]) for sample in ours}) > 1
    assert [s["reward"] for s in ours] == pytest.approx([s["reward"] for s in theirs], abs=1e-5)
    assert weight_gap(plain / "actor", world / "actor") > 5e-4
    assert_same_weights(out / name, plain, 1e-5)
    assert rows(out / name)[0] == pytest.approx(rows(plain)[0], abs=1e-4)


def test_the_rewards_scale_and_penalties_do_not_depend_on_the_number_of_ranks(world, out, tmp_path):
    rlhf.train(configure(world, tmp_path, *SMALL, *ONE_UPDATE, *UNEVEN))
    alone, together = (json.loads((run / "reference.json").read_text()) for run in (tmp_path, out / "uneven"))
    assert together == pytest.approx(alone, abs=1e-5)
    assert_same_weights(out / "uneven", tmp_path, 1e-5)


def test_lora_recomputation_offload_and_pretraining_match_the_plain_engine(world, out):
    rlhf.train(configure(world, out / "lean_plain", *SMALL, *LEAN, *pretraining(world)))
    assert weight_gap(out / "lean" / "actor", world / "actor") > 1e-4
    assert_same_weights(out / "lean", out / "lean_plain", 1e-5)


def test_groups_split_across_ranks_match_the_plain_engine(world, out):
    plain = rlhf.train(configure(world, out / "groups_plain", *SMALL, *GROUPS)).output_dir
    assert any(row["replaced_group_share"] for row in rows(plain))
    assert rows(out / "groups") == [pytest.approx(row, abs=1e-4) for row in rows(plain)]
    assert weight_gap(plain / "actor", world / "actor") > 1e-4
    assert_same_weights(out / "groups", plain, 2e-5, ("actor",))


def test_two_ranks_find_the_learning_rate_that_one_finds(world, out):
    plain = rlhf.train(configure(world, out / "auto_plain", *SMALL, *AUTO_RATE)).output_dir
    alone, together = ([row["learning_rate"] for row in rows(folder)] for folder in (plain, out / "auto"))
    assert together == pytest.approx(alone, rel=0.02)
    assert alone[-1] < 4**5 * alone[0]  # the measurements, and not the limit on a rise, have set it


def test_bf16_trains_and_exports_fp32(out):
    assert [row["applied"] for row in rows(out / "bf16")] == [True] * 3
    assert str(AutoModelForCausalLM.from_pretrained(out / "bf16" / "actor").dtype) == "torch.float32"


@pytest.mark.parametrize("name", ["still1", "still3", "still_lora"])
def test_in_16_bits_a_learning_rate_of_zero_exports_the_start(world, out, name):
    assert rows(out / name)[0]["applied"]
    for model in ("actor", "actor_ema"):
        assert weight_gap(out / name / model, world / "actor") == 0
    start = {
        key.partition(".")[2]: w for key, w in torch.load(world / "reward" / "pytorch_model.bin").items()
    }
    critic = load_file(out / name / "critic" / "model.safetensors")
    assert all(weight.equal(start[key]) for key, weight in critic.items())


def test_a_rank_gathers_in_buckets_and_then_holds_only_its_shards(out):
    costs = json.loads((out / "costs.rank0").read_text())
    assert costs["collectives"] == 2
    assert costs["megabytes"] < 130  # the shards take 100


def test_deepspeed_does_not_wait_for_the_device_in_a_pass_that_a_graph_records(out):
    assert outcome(out, "waits") == 0


def test_ranks_start_under_a_launcher_that_mpirun_started(out):
    assert outcome(out, "inside_mpirun") == "started"


def test_a_rank_with_only_nan_rewards_still_takes_part(out):
    assert outcome(out, "nan_reward") == "completed"
    assert all(row["applied"] for row in rows(out / "nan_reward"))
    assert decisions(out / "nan_reward").count(("non_finite", "skip")) == 3


def test_a_reward_that_raises_on_one_rank_ends_both(out):
    assert "the scorer fell over" in outcome(out, "raises")
    assert "--resume" in outcome(out, "raises")


@pytest.mark.parametrize(
    ("name", "ending", "step"),
    [
        ("SIGHUP", "interrupted", 3),
        ("SIGTERM", "interrupted", 2),
        ("SIGINT", "interrupted", 2),
        ("time_limit", "error: The reward 'score' did not reply within reward.time_limit", 2),
        ("callback", "completed", 2),
    ],
)
def test_what_ends_one_rank_saves_the_last_step_of_both(out, name, ending, step):
    assert outcome(out, name).startswith(ending) and len(rows(out / name)) == step
    assert (out / name / "checkpoints" / f"step-{step:06}" / "manifest.json").exists()


def test_nan_on_one_rank_skips_the_step_on_both(out):
    assert outcome(out, "nan_logits") == "completed"
    assert [row["applied"] for row in rows(out / "nan_logits")] == [True, False, True]


def test_an_empty_answer_on_one_rank_hangs_nothing(out):
    assert [row["empty_share"] for row in rows(out / "empty")].count(0.5) >= 5


def test_rollback_on_sharded_ranks_matches_the_plain_engine(world, out):
    config = configure(
        world, out / "rollback_plain", *SMALL, "train.steps=7", "checkpoint.every=2", "actor.ema=true"
    )
    train_with(config, ruin_at(3))
    assert outcome(out, "rollback") == "completed"
    assert ("non_finite", "rollback") in decisions(out / "rollback")
    assert_same_weights(out / "rollback", out / "rollback_plain", 2e-5)


def test_the_judge_reaches_the_same_decisions_and_the_same_blend_on_two_ranks(world, out):
    alone = rlhf.train(configure(world, out / "judged_plain", *SMALL, *JUDGED))
    assert {"rollback", "stop"} & {event.action for event in alone.events}
    assert decisions(out / "judged") == decisions(alone.output_dir)
    assert_same_weights(out / "judged", alone.output_dir, 1e-4)


def test_a_checkpoint_moves_from_one_process_to_two_ranks(world, out):
    rlhf.train(configure(world, out / "unmoved", *SMALL, "train.steps=4"))
    assert_same_weights(out / "moved", out / "unmoved", 2e-5, ("actor", "critic"))


@pytest.mark.parametrize("name", ["overflow3", "overflow0"])
def test_fp16_overflow_skips_both_models_until_the_scale_fits(out, name):
    metrics = rows(out / name)
    assert outcome(out, name) == "completed"
    assert not metrics[0]["applied"] and metrics[-1]["applied"]
    assert decisions(out / name)[0] == ("precision", "skip")
    manifest = json.loads((out / name / "checkpoints" / "step-000010" / "manifest.json").read_text())
    applied = sum(row["applied"] for row in metrics)
    assert manifest["content"]["updates"] == {"actor": applied, "critic": applied}


def test_lasting_overflow_stops_with_a_cause_and_finite_weights(out):
    assert outcome(out, "lasting_overflow") == "stopped"
    last = rows(out / "lasting_overflow", "events")[-1]
    assert (last["kind"], last["action"]) == ("non_finite", "stop")
    assert "gradient of the critic" in last["message"]
    weights = load_file(out / "lasting_overflow" / "actor" / "model.safetensors")
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_a_kill_in_the_middle_of_a_save_changes_nothing(out):
    assert outcome(out, "killed") == outcome(out, "spared")
    assert rows(out / "killed") == rows(out / "spared") and len(rows(out / "spared")) == 6
    assert_same_weights(out / "killed", out / "spared", 0)


@pytest.mark.parametrize("name", ["stage0", "stage1", "stage2", "stage3"])
def test_each_rank_writes_half_of_a_checkpoint(out, plain, name):
    def size(folder, pattern):
        return sum(path.stat().st_size for path in (folder / "checkpoints" / "step-000001").glob(pattern))

    for rank in (0, 1):
        share = size(out / name, f"*-rank{rank}.safetensors") / size(plain, "*.safetensors")
        assert share == pytest.approx(0.5, abs=0.02)


def test_one_process_exports_from_what_two_ranks_wrote(out, tmp_path):
    rlhf.export(out / "spared", tmp_path / "exported", step=6)
    assert weight_gap(tmp_path / "exported", out / "spared" / "actor") == 0


def test_one_process_resumes_what_two_ranks_began_from_files_in_16_bits(world, out, tmp_path):
    settings = (*SMALL, *ONE_UPDATE, *stored_in_bf16(out), "train.steps=2")
    resumed = shutil.copytree(out / "mapped", tmp_path / "resumed")
    rlhf.train(configure(world, resumed, *settings), resume=True)
    rlhf.train(configure(world, tmp_path / "alone", *settings))
    assert weight_gap(resumed / "actor", out / "mapped" / "actor") > 1e-4
    assert_same_weights(resumed, tmp_path / "alone", 2e-5)


def test_a_checkpoint_that_lacks_one_ranks_file_is_damaged(out, tmp_path):
    run = shutil.copytree(out / "spared", tmp_path / "run")
    (run / "checkpoints" / "step-000006" / "tensors-00000-rank1.safetensors").unlink()
    with pytest.raises(rlhf.InputError, match=r"step 6 .* is damaged"):
        rlhf.export(run, tmp_path / "exported", step=6)


def test_with_no_shared_disk_the_first_node_holds_everything_and_a_resume_is_exact(out):
    assert outcome(out, "unshared") == "completed" and not list((out / "node1").iterdir())
    assert rows(out / "node0" / "run") == rows(out / "spared")
    assert_same_weights(out / "node0" / "run", out / "spared", 0)


def test_a_checkpoint_is_published_between_steps_once_the_slowest_disk_has_it(out):
    assert outcome(out, "background") == [False, True]


def test_a_run_leaves_no_tensor_behind_at_any_stage(out):
    before, after = (json.loads((out / f"tensors_{when}.rank0").read_text()) for when in ("before", "after"))
    assert after <= before


def test_the_next_layer_is_fetched_while_a_large_one_runs(out):
    assert outcome(out, "prefetching") == ["NOT_AVAILABLE", "INFLIGHT"]


def test_gathering_for_every_token_is_announced_once(out):
    first, second = (json.loads((out / f"short_of_memory.rank{rank}").read_text()) for rank in (0, 1))
    assert len(first) == 1 and "train.gather_for_rollout" in first[0] and not second


def test_the_reported_command_runs_through_the_real_script(world, tmp_path):
    output = tmp_path / "my output"
    (tmp_path / "my actor").symlink_to(world / "actor")
    flags = ["--data_path", world / "prompts.jsonl", "--max_prompt_seq_len", 32, "--max_answer_seq_len", 48]
    flags += ["--actor_learning_rate", 1e-3, "--critic_learning_rate", 5e-4, "--num_warmup_steps", 2]
    flags += [
        "--per_device_generation_batch_size",
        4,
        "--per_device_training_batch_size",
        4,
        "train.steps=25",
    ]
    script = ROOT / "launch" / "opt_1.3b.sh"
    done = run(script, "my actor", world / "reward", "", "", "my output", *flags, cwd=tmp_path)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    evaluation = json.loads((output / "result.json").read_text())["evaluation"]
    assert evaluation["gain"] > 0.2
    assert evaluation["actor"]["empty_share"] <= evaluation["reference"]["empty_share"] + 0.05
    assert "using fp32" in (output / "training.log").read_text()
    assert list((output / "step3_tensorboard_logs").glob("events.*"))
    assert AutoModelForCausalLM.from_pretrained(output / "actor_ema").config.model_type == "opt"


def test_two_sharded_ranks_sample_on_one_server_a_step_ahead(out):
    assert outcome(out, "served") == "completed" and not servers_of(out / "served")
    first, *later = rows(out / "served")
    assert first["sampler_gap"] < 1e-4 and first["updates_behind"] == 0
    assert all(row["updates_behind"] == 2 and row["applied"] for row in later)
    assert all(row["reward"] == (len(row["answer"]) % 3 == 0) for row in rows(out / "served", "samples"))
