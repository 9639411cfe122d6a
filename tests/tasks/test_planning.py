"""`rlhf check --on`, the same estimate before training, and the recipes."""

import json
import runpy
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer
from typer.testing import CliRunner

import rlhf
from rlhf.cli.commands import app
from rlhf.models import files
from rlhf.models.memory import estimate_host_gb
from rlhf.tasks.planning import Machine
from tests.helpers import ROOT, configure, function
from tests.stages.helpers import Listener, run_stage, stage_config, write_pairs

QWEN_7B = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
SHALLOW = QWEN_7B | {"num_hidden_layers": 2, "intermediate_size": 300_000}
"""About as many weights, and quicker to build."""


def without_weights(world, folder, shape, family="qwen2"):
    AutoConfig.for_model(family, **shape).save_pretrained(folder)
    AutoTokenizer.from_pretrained(world / "actor").save_pretrained(folder)
    return f"actor.model={folder}"


@pytest.fixture(scope="module")
def shallow(world, tmp_path_factory):
    return without_weights(world, tmp_path_factory.mktemp("shallow"), SHALLOW)


@pytest.fixture(scope="module")
def stand_ins(world, tmp_path_factory):
    """The recipes' model with no weights, and prompts as long as the default allows."""
    folder = tmp_path_factory.mktemp("7b")
    model = without_weights(world, folder, QWEN_7B)
    rows = ({"question": f"{'How do I fix my bike? ' * 100}{n}", "answer": f"#### {n}"} for n in range(20))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = f"data.path={folder / 'rows.jsonl'}", "data.name=null", "data.system_prompt=null"
    return model, *data, "data.overlong=shorten", "data.chat_template=false"


def planned(recipe, machine, *overrides):
    done = CliRunner().invoke(app, ["check", str(ROOT / "configs" / recipe), "--on", machine, *overrides])
    return done.exit_code, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("recipe", "machine"), [("grpo-7b-qlora.yaml", "24GB"), ("grpo-7b-8gpu.yaml", "8x80GB")]
)
def test_each_recipe_fits_its_machine(stand_ins, recipe, machine):
    status, output, _ = planned(recipe, machine, *stand_ins)
    assert status == 0 and "Host memory" in output and "No findings" in output, output


def test_a_run_that_does_not_fit_gets_the_settings_that_do_and_the_cheapest_first(stand_ins, shallow):
    given = "grpo-7b-8gpu.yaml", "4x32GB", *stand_ins, shallow, "train.batch_size=16"
    status, output, _ = planned(*given, "--json")
    checked = json.loads(output)
    assert status == 2 and [found["kind"] for found in checked["findings"]] == ["does_not_fit"]
    options = [option["settings"] for option in checked["estimate"]["options"]]
    ways = [("actor.lora_rank=16" in each, "actor.quantize=nf4" in each) for each in options]
    assert ways == [(False, False), (True, False), (True, True)]
    assert options[0] == checked["estimate"]["settings_to_fit"]
    for option in checked["estimate"]["options"]:
        status, output, _ = planned(*given, *option.pop("settings"), "--json")
        assert status == 0 and option.items() <= json.loads(output)["estimate"].items()


def test_zero_3_is_planned_with_its_gathered_copy_or_called_slow(stand_ins, shallow):
    def on(machine, *overrides):
        settings = *stand_ins, shallow, "actor.zero_stage=3", "train.batch_size=16", *overrides
        return json.loads(planned("grpo-7b-8gpu.yaml", machine, *settings, "--json")[1])

    roomy = on("8x80GB")
    assert roomy == on("8x80GB", "train.gather_for_rollout=true")
    assert not roomy["estimate"]["gathers_every_token"]
    tight = on("8x24GB")
    option = tight["estimate"]["options"][0]
    assert option["gathers_every_token"] and "slow sampling" in tight["findings"][0]["message"]
    assert option["host_memory_gb"] == pytest.approx(tight["estimate"]["host_memory_gb"] + 16 * 7.6, rel=0.01)


def test_a_second_opinion_and_offload_on_one_gpu_are_counted(world, tmp_path, shallow):
    def estimate(*overrides):
        config = configure(world, tmp_path, shallow, function("kind_words"), "algorithm=grpo", *overrides)
        return rlhf.check(config, on="999GB")["estimate"]

    plain, second = estimate(), estimate(shallow.replace("actor.", "eval.reward."), "eval.answers=1")
    assert second["rank_memory_gb"] - plain["rank_memory_gb"] == pytest.approx(2 * 7.05, rel=0.01)
    offloaded = estimate("actor.zero_stage=2", "actor.offload_optimizer=true")
    assert offloaded["rank_memory_gb"] < 80 < offloaded["memory_gb"] == plain["memory_gb"]
    assert offloaded["host_memory_gb"] - plain["host_memory_gb"] == pytest.approx(16 * 7.6, rel=0.01)


def test_planning_downloads_no_weights(world, tmp_path, monkeypatch):
    asked, read_config, load_tokenizer = [], files.read_config, files.load_tokenizer
    monkeypatch.setattr(files, "_download", lambda _, name: asked.append(name))
    monkeypatch.setattr(files, "read_config", lambda _: read_config(str(world / "actor")))
    monkeypatch.setattr(files, "load_tokenizer", lambda *_: load_tokenizer(str(world / "actor")))
    on_the_hub = "actor.model=someone/actor", "reward.model=someone/reward"
    rlhf.check(configure(world, tmp_path, *on_the_hub, "actor.lora_rank=2", "actor.quantize=nf4"), on="24GB")
    assert asked and not {"model.safetensors", "pytorch_model.bin"} & set(asked)


def test_weights_in_4_bits_are_counted_once_however_they_come_to_be_so(world, tmp_path, shallow):
    def weights_gb(*overrides):
        config = configure(world, tmp_path, function("kind_words"), "actor.lora_rank=1", *overrides)
        return rlhf.check(config, on="80GB")["estimate"]["parts"]["weights_gb"]

    in_4_bits = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    stored = without_weights(world, tmp_path / "stored", SHALLOW | in_4_bits)
    # Billions of weights: 6.51 in the layers, 1.09 in the embeddings and the head, and 1.08 unpacked.
    expected = pytest.approx(6.51 * 4.5 / 8 + 2 * (1.09 + 1.08), rel=0.01)
    assert weights_gb(shallow, "actor.quantize=nf4") == expected and weights_gb(stored) == expected
    with pytest.raises(rlhf.InputError, match="cannot be trained"):
        weights_gb(stored, "actor.lora_rank=0", "critic.lora_rank=0")


@pytest.mark.parametrize(
    ("overrides", "ranks", "nodes", "bytes_a_weight"),
    [
        ([], 1, 1, 2 + 4),
        (["actor.zero_stage=3"], 8, 1, 2),
        (["actor.zero_stage=3", "actor.offload_optimizer=true"], 16, 2, 2 + 16 / 2),
        (["actor.zero_stage=2", "reference.offload=true"], 8, 1, 2 + 8 * 2),
    ],
)
def test_a_node_needs_host_memory_for_one_copy_and_what_is_offloaded(
    world, tmp_path, shallow, overrides, ranks, nodes, bytes_a_weight
):
    config = configure(world, tmp_path, shallow, function("kind_words"), "algorithm=grpo", *overrides)
    needed = estimate_host_gb(config, torch.bfloat16, ranks, nodes)
    assert needed == pytest.approx(2 * ranks / nodes + 7.6 * bytes_a_weight, rel=0.01)


def test_a_reward_model_in_training_is_loaded_once_a_node(tmp_path, shallow):
    config = stage_config("reward", shallow.partition("=")[2], "pairs.jsonl", tmp_path, "reward.zero_stage=3")
    assert estimate_host_gb(config, torch.bfloat16, 8, 1) == pytest.approx(2 * 8 + 2 * 7.05, rel=0.01)


def test_a_critic_that_is_left_unsharded_is_named_and_counted(stand_ins, shallow):
    given = "grpo-7b-8gpu.yaml", "8x80GB", *stand_ins, shallow, "algorithm=ppo", "actor.zero_stage=3"
    status, output, notes = planned(*given, "--json")
    assert status == 2 and "critic.zero_stage is 0" in notes
    assert json.loads(output)["estimate"]["settings_to_fit"] == ["critic.zero_stage=2"]


def test_each_stage_of_a_pipeline_is_planned_with_settings_of_its_own(world, tmp_path, shallow):
    encoder = without_weights(world, tmp_path / "encoder", {"num_hidden_layers": 1}, "bert")
    given = [
        shallow,
        encoder.replace("actor.", "reward."),
        f"data.path={write_pairs(tmp_path / 'pairs.jsonl')}",
    ]
    given += ["task=pipeline", "algorithm=grpo", "data.max_tokens=256", "generation.max_answer_tokens=32"]
    checked = rlhf.check({}, overrides=given, on="24GB")
    fixes = {stage: own["estimate"]["settings_to_fit"] for stage, own in checked["stages"].items()}
    assert "pipeline.sft.actor.lora_rank=16" in fixes["sft"] and fixes["reward"] == []
    assert len(checked["findings"]) == 2 and checked["estimate"]["rank_memory_gb"] > 16 * 7.6
    assert [found["message"].split()[1] for found in checked["findings"]] == ["sft", "rl"]
    for key, combined in (("host_memory_gb", max), ("disk_gb", sum)):
        assert checked["estimate"][key] == combined(
            own["estimate"][key] for own in checked["stages"].values()
        )
    assert not rlhf.check({}, overrides=[*given, *fixes["sft"], *fixes["rl"]], on="24GB")["findings"]


def test_a_machine_is_named_by_its_nodes_gpus_and_their_memory(world, tmp_path):
    config = configure(world, tmp_path, "train.batch_size=16")
    machines = (Machine.named(name, config) for name in ("24GB", "8x80gb", "2 × 8 × 80 GB"))
    assert [(m.nodes, m.ranks, m.device_gb) for m in machines] == [(1, 1, 24), (1, 8, 80), (2, 16, 80)]
    for name, message in (("H100", "Write 24GB"), ("0x80GB", "Write 24GB"), ("32x80GB", "one answer")):
        with pytest.raises(rlhf.InputError, match=message):
            rlhf.check(config, on=name)


@pytest.mark.parametrize("task", ["rl", "sft"])
def test_training_warns_before_it_loads_a_weight(world, tmp_path, monkeypatch, task):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1e6, available=1e6))
    model, listener = tmp_path / "model", Listener()
    without_weights(world, model, SHALLOW | {"intermediate_size": 8, "hidden_size": 56, "vocab_size": 600})
    more = [function("kind_words"), "algorithm=grpo"] if task == "rl" else []
    with pytest.raises(rlhf.InputError, match="Cannot load"):
        run_stage(
            task, model, write_pairs(tmp_path / "pairs.jsonl"), tmp_path / "run", *more, listener=listener
        )
    assert listener.heard("does not fit")


def test_the_recipes_reward_reads_the_last_number():
    reward = runpy.run_path(str(ROOT / "configs" / "rewards.py"))["ends_on_the_right_number"]
    said = ["So 3 + 4 gives $1,200.00.", "It is 1200, not 7", "No idea", "1300-1200", "It is -1200"]
    assert reward(said, ["6 * 200 = 1200\n#### 1200"] * 5) == [1, 0, 0, 1, 0]
