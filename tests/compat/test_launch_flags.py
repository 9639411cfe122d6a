import os
import re
import shlex
import subprocess
import sys
import sysconfig
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlhf.cli import deepspeed_chat
from rlhf.compat.deepspeed_chat.flags import FLAGS
from rlhf.config import Config
from rlhf.core.errors import InputError

CHECKOUT = Path(__file__).resolve().parents[2]
MODELS = ["--actor_model_name_or_path", "sft", "--critic_model_name_or_path", "rm"]

# The flag under test comes first; any after it are the ones it needs. Then the settings that it changes.
HONOURED = {
    "--data_path a b": {"data.path": ["a", "b"]},
    "--data_split 0,0,1": {"data.deepspeed_chat_split": "0,0,1"},
    "--max_prompt_seq_len 44": {"data.max_prompt_tokens": 44, "train.micro_batch_tokens": 16 * 300},
    "--max_answer_seq_len 4": {"generation.max_answer_tokens": 4, "train.micro_batch_tokens": 16 * 260},
    "--add_eot_token": {
        "actor.special_tokens": ["<|endoftext|>"],
        "generation.stop_tokens": ["<|endoftext|>"],
    },
    "--unsupervised_dataset_name wiki": {"pretrain.path": "wiki"},
    "--unsupervised_dataset_config_name raw --unsupervised_dataset_name wiki": {"pretrain.name": "raw"},
    "--unsup_coef 2 --unsupervised_dataset_name wiki": {"pretrain.coefficient": 2.0},
    "--actor_model_name_or_path other": {"actor.model": "other"},
    "--critic_model_name_or_path other": {"critic.model": "other", "reward.model": "other"},
    "--dtype bf16": {"train.dtype": "bf16"},
    "--per_device_generation_batch_size 32": {"train.batch_size": 64, "ppo.minibatches": 2},
    "--per_device_training_batch_size 4": {"ppo.minibatches": 4, "train.micro_batch_tokens": 4 * 512},
    "--generation_batches 3": {"train.batch_size": 96, "ppo.minibatches": 3},
    "--gradient_accumulation_steps 2 --generation_batches 6": {"ppo.minibatches": 3},
    "--ppo_epochs 3": {"ppo.epochs": 3},
    "--num_train_epochs 3": {"train.data_passes": 3},
    "--num_warmup_steps 0": {"train.warmup_steps": 0},
    "--lr_scheduler_type cosine_with_restarts": {"train.schedule": "cosine_with_restarts"},
    "--offload --actor_zero_stage 2 --critic_zero_stage 1": {
        "actor.offload_optimizer": True,
        "critic.offload_optimizer": True,
    },
    "--offload_reference_model": {"reference.offload": True},
    "--offload_reward_model": {"reward.offload": True},
    "--output_dir out": {"output_dir": "out"},
    "--enable_ema": {"actor.ema": True},
    "--enable_tensorboard": {"log.tensorboard": True},
    "--tensorboard_path tb --enable_tensorboard": {"log.tensorboard_dir": "tb/step3_tensorboard_logs"},
    "--print_answers": {"log.print_answers_every": 1},
    "--print_answers_interval 5 --print_answers": {"log.print_answers_every": 5},
    "--seed 9": {"seed": 9},
    "--enable_test_mode --test_stop_step 5": {"train.stop_after": 5},
    "--test_stop_step 5 --enable_test_mode": {"train.stop_after": 5},
}
for role in ("actor", "critic"):
    HONOURED |= {
        f"--{role}_learning_rate 0": {f"{role}.learning_rate": 0.0},
        f"--{role}_weight_decay 0.1": {f"{role}.weight_decay": 0.1},
        f"--{role}_zero_stage 3": {f"{role}.zero_stage": 3},
        f"--{role}_gradient_checkpointing": {f"{role}.gradient_checkpointing": True},
        f"--{role}_lora_dim 8": {f"{role}.lora_rank": 8, f"{role}.learning_rate": 5e-4},
        f"--{role}_lora_module_name attn --{role}_lora_dim 8": {f"{role}.lora_modules": "attn"},
        f"--{role}_lora_learning_rate 1e-3 --{role}_lora_dim 8": {f"{role}.learning_rate": 1e-3},
    }
NEVER_NEEDED = [
    "--data_output_path cache",
    "--preprocessing_num_workers 4",
    "--num_padding_at_beginning 0",
    "--actor_dropout 0.1",
    "--critic_dropout 0.0",
    "--compute_fp32_loss",
    "--align_overflow",
    "--only_optimize_lora",
    "--enable_mixed_precision_lora",
    "--enable_hybrid_engine",
    "--unpin_actor_parameters",
    "--release_inference_cache",
    "--inference_tp_size 2",
    "--tp_gather_partition_size 4",
    "--local_rank -1",
    "--deepspeed",
    "--deepspeed_config ds.json",
    "--deepscale",
    "--deepscale_config ds.json",
]


def translate(line=""):
    return deepspeed_chat.translate([*MODELS, *shlex.split(line)], world_size=2)


def settings(config, keys):
    return {key: attrgetter(key)(config) for key in keys}


def flat(config):
    dump = config.model_dump()
    sections = {name: section for name, section in dump.items() if isinstance(section, dict)}
    nested = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    return nested | {key: value for key, value in dump.items() if key not in sections}


def test_every_flag_is_tested_and_documented():
    flags = {f"--{name}" for name in FLAGS}
    assert {line.split()[0] for line in [*HONOURED, *NEVER_NEEDED]} == flags - {"--resume"}
    assert flags <= set(re.findall(r"--\w+", (CHECKOUT / "docs/deepspeed-chat.md").read_text()))


@pytest.mark.parametrize("line", HONOURED)
def test_a_flag_changes_exactly_its_settings(line):
    before = flat(translate("".join(line.partition(" --")[1:]))[0])
    config, notes, _ = translate(line)
    assert {key: value for key, value in flat(config).items() if value != before[key]} == HONOURED[line]
    assert not [note for note in notes if "no effect" in note]


@pytest.mark.parametrize("line", NEVER_NEEDED)
def test_any_other_flag_says_why_it_does_nothing(line):
    config, (note,), _ = translate(line)
    assert config == translate()[0]
    assert re.fullmatch(f"{line.split()[0]} has no effect: .{{20,}}", note)


@pytest.mark.parametrize("line", [line for line in HONOURED if " --" in line])
def test_a_flag_without_the_one_it_needs_says_so(line):
    alone = line.partition(" --")[0]
    (note,) = translate(alone)[1]
    assert alone.split()[0] in note


def test_the_defaults_are_deepspeed_chats_and_the_safeguards_are_ours():
    config, notes, resume = translate()
    expected = {
        "data.path": "Dahoas/rm-static",
        "data.deepspeed_chat_split": "2,4,4",
        "data.max_prompt_tokens": 256,
        "data.overlong": "drop",
        "data.chat_template": False,
        "pretrain.coefficient": 27.8,
        "actor.learning_rate": 9.65e-6,
        "critic.learning_rate": 5e-6,
        "actor.lora_modules": "decoder.layers.",
        "actor.ema_decay": 0.992,
        "train.batch_size": 32,
        "train.data_passes": 1,
        "train.dtype": "fp16",
        "train.schedule": "cosine",
        "train.warmup_steps": 100,
        "ppo.minibatches": 1,
        "log.tensorboard_dir": "step3_tensorboard/step3_tensorboard_logs",
    }
    assert (settings(config, expected), notes, resume) == (expected, [], False)
    ours = Config(actor={"model": "a"}, reward={"model": "r"}, data={"path": "d"})
    safeguards = ("generation", "kl", "guards", "reward.calibrate", "reward.clip")
    assert settings(config, safeguards) == settings(ours, safeguards)


@pytest.mark.parametrize(
    ("line", "expected", "note"),
    [
        (
            "--gradient_accumulation_steps 4",
            {"ppo.minibatches": 1},
            "64 answers a rank, more than a rollout's 16",
        ),
        ("--per_device_training_batch_size 5", {"ppo.minibatches": 4}, "does not divide"),
        ("--actor_lora_dim 8", {"critic.learning_rate": 5e-6}, "freezes all the actor's base weights"),
        (
            "--actor_lora_dim 8 --actor_learning_rate 1",
            {"actor.learning_rate": 5e-4},
            "with LoRA the rate is",
        ),
        ("--offload actor.zero_stage=2", {"actor.offload_optimizer": True}, "leaves out the critic"),
        ("--num_train_epochs 2 train.steps=9", {"train.steps": 9, "train.data_passes": None}, "train.steps"),
        ("--num_warmup_steps 9 --ppo_epochs 2", {"train.warmup_steps": 9}, "counts rollouts"),
    ],
)
def test_a_difference_is_said(line, expected, note):
    config, notes, _ = translate(line)
    assert settings(config, expected) == expected
    assert note in "\n".join(notes)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--data_path a b seed=3 --seed 4", {"data.path": ["a", "b"], "seed": 3}),
        ("--data_path a seed=1 --data_path=b seed=2", {"data.path": "b", "seed": 2}),
        ("--seed 1 --seed=2 --offload kl.target=null", {"seed": 2, "kl.target": None}),
        ("--output_dir seed=3 --data_path lang=en/a", {"output_dir": "seed=3", "data.path": "lang=en/a"}),
        ("--data_path a lang=de", {"data.path": ["a", "lang=de"]}),
        (
            "--max_answer 9 --enable_em seed=1",
            {"generation.max_answer_tokens": 9, "actor.ema": True, "seed": 1},
        ),
        ("reward.function=r.py:f", {"reward.model": None, "critic.model": "rm"}),
        ("--actor_lora_dim 8 actor.lora_rank=0", {"actor.learning_rate": 9.65e-6}),
        ("--actor_lora_dim 8 actor.learning_rate=1e-3", {"actor.learning_rate": 1e-3}),
        ("train.data_passes=4 train.steps=9", {"train.data_passes": 4}),
    ],
)
def test_overrides_win_over_flags_and_later_over_earlier(line, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lang=de").mkdir()
    assert settings(translate(line)[0], expected) == expected


def test_models_come_from_flags_or_overrides():
    with pytest.raises(InputError, match="--actor_model_name_or_path is required"):
        deepspeed_chat.translate(MODELS[2:], 1)
    with pytest.raises(InputError, match="--critic_model_name_or_path is required"):
        deepspeed_chat.translate(MODELS[:2], 1)
    config, _, _ = deepspeed_chat.translate(["actor.model=sft", "reward.function=r.py:f"], 1)
    assert (config.actor.model, config.reward.function, config.critic.model) == ("sft", "r.py:f", None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--actor_lr_rate=1", "--actor_lr_rate is unknown; the nearest is --actor_learning_rate"),
        ("--per_device_training_batch_size 0", "--per_device_training_batch_size: needs a whole number"),
        ("--actor_learning_rate nan", "--actor_learning_rate: needs a number"),
        ("--actor_zero_stage 4", "--actor_zero_stage: invalid choice"),
        ("--data_path", "--data_path: expected at least one"),
        ("--enable_ema True", "'True' is neither"),
        ("--data_path a train.step=3", "did you mean 'steps'"),
    ],
)
def test_bad_flags_are_named(line, message):
    with pytest.raises(InputError, match=message):
        translate(line)


@pytest.mark.parametrize(("rank", "notes"), [("0", 1), ("1", 0)])
def test_main_trains_on_every_rank_and_each_says_why_it_fails(monkeypatch, capsys, rank, notes):
    runs = []
    training = SimpleNamespace(run_training=lambda *run: runs.append(run) or 3)
    monkeypatch.setitem(sys.modules, "rlhf.cli.training", training)
    monkeypatch.setattr("rlhf.cli.status._SECONDS_FOR_THE_FIRST_RANK", 0)
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("LOCAL_RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "4")
    for flags, status in [(["--deepspeed", "--data_path", "a", "--resume"], 3), (["--seed", "x"], 2)]:
        monkeypatch.setattr(sys, "argv", ["main.py", *MODELS, *flags])
        with pytest.raises(SystemExit) as ended:
            deepspeed_chat.main()
        assert (ended.value.code, capsys.readouterr().err.count("\n")) == (
            status,
            1 if status == 2 else notes,
        )
    ((config, resume),) = runs
    assert (config.train.batch_size, config.data.path, resume) == (64, "a", True)


def test_the_entry_point_needs_no_install_and_translates_without_torch(tmp_path):
    # -S leaves out the .pth file of an editable install; the dependencies stay importable.
    ended = subprocess.run(
        [sys.executable, "-S", "-X", "importtime", CHECKOUT / "launch/main.py", *MODELS, "train.steps=0"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": sysconfig.get_path("purelib"), "RANK": "0"},
        capture_output=True,
        text=True,
    )
    (message,) = [line for line in ended.stderr.splitlines() if not line.startswith("import time:")]
    assert (ended.returncode, message.startswith("Bad config: train.steps")) == (2, True)
    assert not re.search(r"\| +(torch|deepspeed)$", ended.stderr, re.MULTILINE)
