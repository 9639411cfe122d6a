import errno
import json
import resource
import shutil
import signal
from threading import Event

import pytest
import torch
from safetensors.torch import load_file

import rlhf
from rlhf.runs import checkpoints
from tests.helpers import (
    config_file,
    configure,
    function,
    rows,
    tiny_model,
    train_with,
    weight_gap,
)
from tests.processes import Command

SETTINGS = ("train.steps=6", "checkpoint.every=2", "actor.ema=true", "train.batch_size=3", function("noisy"))


@pytest.fixture(scope="module")
def alone(world, tmp_path_factory):
    return rlhf.train(configure(world, tmp_path_factory.mktemp("alone"), *SETTINGS)).output_dir


def assert_same_run(first, second):
    for log in ("metrics", "events", "samples"):
        assert rows(first, log) == rows(second, log)
    for model in ("actor", "critic", "actor_ema"):
        assert weight_gap(first / model, second / model) == 0


def resume(world, folder, *overrides):
    return rlhf.train(configure(world, folder, *SETTINGS, *overrides), resume=True).output_dir


@pytest.mark.parametrize("large", [False, True], ids=["small", "as a large model"])
def test_three_steps_and_three_more_equal_six(world, tmp_path, monkeypatch, alone, large):
    if large:
        monkeypatch.setattr("rlhf.runs.spooled._IN_MEMORY_BYTES", 100)
        monkeypatch.setattr(checkpoints, "_SHARD_ELEMENTS", 10_000)
    rlhf.train(configure(world, tmp_path, *SETTINGS, "train.steps=3"))
    assert_same_run(resume(world, tmp_path), alone)


@pytest.mark.parametrize(
    ("name", "moment", "status"),
    [
        ("SIGKILL", "step-000004/manifest.json", -9),
        ("SIGKILL", "metrics.jsonl", -9),
        ("SIGTERM", "step-000002/manifest.json", 143),
        ("SIGINT", "step-000002/manifest.json", 130),
    ],
)
def test_a_signalled_run_resumes_to_the_same_end(world, tmp_path, alone, name, moment, status):
    config = config_file(world, tmp_path / "run", *SETTINGS)
    with Command(tmp_path / "log", "train", config, SIGNAL=name, SIGNAL_ON_WRITING=moment) as run:
        assert run.status() == status, run.output
    assert ("go on with --resume" in run.output) == (status > 0)
    assert_same_run(resume(world, tmp_path / "run"), alone)


@pytest.mark.parametrize("file", ["manifest.json", "tensors-00000.safetensors"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(world, tmp_path, alone, caplog, file):
    rlhf.train(configure(world, tmp_path, *SETTINGS, "train.steps=4"))
    damaged = tmp_path / "checkpoints" / "step-000004" / file
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 0x40  # the lowest bit may only change the 17th digit of a number
    damaged.write_bytes(content)
    caplog.set_level("INFO", "rlhf")
    assert_same_run(resume(world, tmp_path), alone)
    assert "step-000004 is damaged" in caplog.text


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(world, tmp_path, alone):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(rlhf.InputError, match=r"Cannot write .*step-000004.*--resume"):
            train_with(
                configure(world, tmp_path, *SETTINGS),
                lambda _, step: (
                    step == 3 and resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
                ),
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "step-000000",
        "step-000002",
    ]
    assert_same_run(resume(world, tmp_path), alone)


@pytest.fixture
def in_background(monkeypatch):
    monkeypatch.setattr(checkpoints, "_BACKGROUND_BYTES", 0)


def test_training_goes_on_while_a_checkpoint_is_written_and_a_kill_then_is_safe(
    world, tmp_path, alone, monkeypatch, in_background
):
    run, killed, released, sync = tmp_path / "run", tmp_path / "killed", Event(), checkpoints._synced_checksum

    def slow_disk(path):
        assert "step-000004" not in str(path) or released.wait(60)
        return sync(path)

    def after_the_next_step(trainer, step):
        if step == 6:
            shutil.copytree(run, killed)
            released.set()

    monkeypatch.setattr(checkpoints, "_synced_checksum", slow_disk)
    train_with(configure(world, run, *SETTINGS, "checkpoint.keep=1"), after_the_next_step)
    assert (killed / "checkpoints/step-000002").exists() and not (killed / "checkpoints/step-000004").exists()
    assert_same_run(resume(world, killed), alone)


def test_a_failure_in_the_background_is_raised_and_prunes_nothing(
    world, tmp_path, monkeypatch, in_background
):
    def full_disk(path, content, write=checkpoints.write_synced):
        if "step-000002" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(checkpoints, "write_synced", full_disk)
    with pytest.raises(rlhf.InputError, match=r"Cannot write .*step-000002: No space.*--resume"):
        rlhf.train(configure(world, tmp_path, *SETTINGS, "train.steps=2", "checkpoint.keep=1"))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000"]


def test_a_reward_outage_ends_in_a_checkpoint(world, tmp_path):
    calls = []

    def score(completions):
        calls.append(len(completions))
        if calls.count(8) == 4 and len(completions) == 8:
            raise ConnectionError("gone")
        return [len(answer) for answer in completions]

    config = configure(world, tmp_path, "train.steps=5", "guards.probe_answers=12")
    config.reward.model, config.reward.function = None, score
    with pytest.raises(rlhf.InputError, match=r"gone.*Step 3 is saved"):
        rlhf.train(config)
    assert [row["step"] for row in rows(rlhf.train(config, resume=True).output_dir)] == [1, 2, 3, 4, 5]


def test_weights_are_as_readable_as_the_logs(alone):
    modes = {path.stat().st_mode for path in alone.rglob("*.safetensors")}
    assert modes == {(alone / "metrics.jsonl").stat().st_mode}


def test_old_checkpoints_are_pruned(alone):
    assert sorted(path.name for path in (alone / "checkpoints").iterdir()) == ["step-000004", "step-000006"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("actor.lora_rank=2", "actor.lora_rank"),
        ("seed=5", "seed changed from 0 to 5"),
        (
            "data.held_out=0.5",
            r"the prompts \(data\) changed, as data.held_out changed from 0.1 to 0.5\. Put",
        ),
        (function("silence"), "reward.function changed from 'noisy' to 'silence'. Put"),
    ],
)
def test_a_changed_run_is_refused_by_name_and_left_alone(world, alone, change, named):
    before = (alone / "config.yaml").read_text(), rows(alone)
    with pytest.raises(rlhf.InputError, match=f"Cannot resume: {named}"):
        resume(world, alone, change)
    assert ((alone / "config.yaml").read_text(), rows(alone)) == before


def test_other_weights_at_the_same_path_are_refused(world, tmp_path):
    model = (f"actor.model={tmp_path / 'model'}", "generation.max_answer_tokens=4")
    tiny_model(world, tmp_path / "model", "gpt2")
    resume(world, tmp_path / "run", *model)
    tiny_model(world, tmp_path / "model", "gpt2", initializer_range=0.1)
    with pytest.raises(rlhf.InputError, match=r"the weights of actor\.model"):
        resume(world, tmp_path / "run", *model)


def test_a_newer_format_is_refused_not_skipped(world, tmp_path):
    manifest = resume(world, tmp_path, "train.steps=2") / "checkpoints" / "step-000002" / "manifest.json"
    assert json.loads(manifest.read_text())["format_version"] == 6
    manifest.write_text(json.dumps({"format_version": 7}))
    with pytest.raises(rlhf.InputError, match=r"format version 7.*Upgrade"):
        resume(world, tmp_path)


def test_an_earlier_run_is_never_overwritten_but_a_lone_log_is_no_run(world, tmp_path, alone):
    with pytest.raises(rlhf.InputError, match="holds an earlier run"):
        rlhf.train(configure(world, alone))
    (tmp_path / "training.log").write_text("kept")
    assert rlhf.train(configure(world, tmp_path)).status == "completed"
    assert (tmp_path / "training.log").read_text() == "kept"


def test_a_run_without_its_checkpoints_is_not_started_over(world, tmp_path):
    shutil.rmtree(resume(world, tmp_path, "train.steps=2") / "checkpoints")
    with pytest.raises(rlhf.InputError, match="no checkpoint to resume"):
        resume(world, tmp_path)
    assert len(rows(tmp_path)) == 2


def test_another_reward_model_at_the_same_path_is_refused(world, tmp_path):
    config = configure(
        world, tmp_path / "run", f"reward.model={shutil.copytree(world / 'reward', tmp_path / 'rm')}"
    )
    rlhf.train(config)
    weights = torch.load(tmp_path / "rm" / "pytorch_model.bin")
    torch.save(weights | {"v_head.weight": -weights["v_head.weight"]}, tmp_path / "other.bin")
    (tmp_path / "other.bin").replace(tmp_path / "rm" / "pytorch_model.bin")
    with pytest.raises(rlhf.InputError, match="the weights of reward model 1"):
        rlhf.train(config, resume=True)


def test_a_pass_over_the_data_survives_a_change_of_batch_size(world, tmp_path):
    (tmp_path / "few.jsonl").write_text("".join((world / "prompts.jsonl").read_text().splitlines(True)[:12]))
    one_pass = (f"data.path={tmp_path / 'few.jsonl'}", "data.held_out=0", "train.data_passes=1")
    resume(world, tmp_path / "run", *one_pass, "train.batch_size=1", "train.stop_after=4")
    resume(world, tmp_path / "run", *one_pass, "train.batch_size=4")
    prompts = [sample["prompt"] for sample in rows(tmp_path / "run", "samples")]
    assert len(prompts) == len(set(prompts)) == 12


def test_tensors_keep_their_stored_names(alone):
    names = load_file(alone / "checkpoints" / "step-000006" / "tensors-00000.safetensors")
    assert {"critic/weight/head.bias", "actor/ema/transformer.model.decoder.layers.0.fc1.bias"} <= set(names)


def test_a_resume_that_turns_whitening_off_does_not_go_on_whitening(world, tmp_path):
    def loss_after_a_resume(name, stored_mean):
        rlhf.train(configure(world, tmp_path / name, "train.steps=1"))
        config = configure(world, tmp_path / name, "train.steps=2", "ppo.whiten=false")

        def move_the_whitener(trainer, step):
            trainer.task.states["whitener"].load_state_dict({"mean": stored_mean, "mean_square": 30.0})

        train_with(config, move_the_whitener, resume=True)
        return rows(tmp_path / name)[-1]["actor_loss"]

    assert loss_after_a_resume("one", 0.0) == loss_after_a_resume("other", 5.0)
