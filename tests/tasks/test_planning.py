"""`rlhf check --on`, the same estimate before training, and the recipes."""

import json
import runpy
from types import SimpleNamespace

import pytest
from transformers import AutoConfig, AutoTokenizer
from typer.testing import CliRunner

import rlhf
from rlhf.cli.commands import app
from rlhf.engine.start import start_engine
from rlhf.tasks.planning import Machine
from rlhf.tasks.rl.preparation import prepare_rl
from tests.helpers import ROOT, configure, function

QWEN_7B = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}


@pytest.fixture(scope="module")
def stand_ins(world, tmp_path_factory):
    """The recipes' model with no weights, and prompts as long as the default allows."""
    folder = tmp_path_factory.mktemp("7b")
    AutoConfig.for_model("qwen2", **QWEN_7B).save_pretrained(folder)
    AutoTokenizer.from_pretrained(world / "actor").save_pretrained(folder)
    rows = ({"question": f"{'How do I fix my bike? ' * 100}{n}", "answer": f"#### {n}"} for n in range(20))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = f"data.path={folder / 'rows.jsonl'}", "data.name=null", "data.system_prompt=null"
    return f"actor.model={folder}", *data, "data.overlong=shorten", "data.chat_template=false"


def planned(recipe, machine, *overrides):
    done = CliRunner().invoke(app, ["check", str(ROOT / "configs" / recipe), "--on", machine, *overrides])
    return done.exit_code, done.stdout


@pytest.mark.parametrize(
    ("recipe", "machine"),
    [("grpo-7b-qlora.yaml", "24GB"), ("grpo-7b-8gpu.yaml", "8x80GB"), ("grpo-7b-8gpu.yaml", "2x8x80GB")],
)
def test_each_recipe_fits_its_machine(stand_ins, recipe, machine):
    status, output = planned(recipe, machine, *stand_ins)
    assert status == 0 and "Host memory" in output and "No findings" in output, output


def test_a_run_that_does_not_fit_gets_the_settings_that_do_and_the_cheapest_first(stand_ins):
    status, output = planned("grpo-7b-8gpu.yaml", "4x24GB", *stand_ins, "train.batch_size=16", "--json")
    checked = json.loads(output)
    assert status == 3 and [found["kind"] for found in checked["findings"]] == ["does_not_fit"]
    options = [option["settings"] for option in checked["estimate"]["options"]]
    ways = [("actor.lora_rank=16" in each, "actor.quantize=nf4" in each) for each in options]
    assert ways == [(False, False), (True, False), (True, True)]
    assert planned("grpo-7b-8gpu.yaml", "4x24GB", *stand_ins, "train.batch_size=16", *options[0])[0] == 0


def test_a_machine_is_named_by_its_nodes_gpus_and_their_memory(world, tmp_path):
    config = configure(world, tmp_path, "train.batch_size=16")
    machines = (Machine.named(name, config) for name in ("24GB", "8x80gb", "2 × 8 × 80 GB"))
    assert [(m.nodes, m.ranks, m.device_gb) for m in machines] == [(1, 1, 24), (1, 8, 80), (2, 16, 80)]
    for name, message in (("H100", "Write 24GB"), ("0x80GB", "Write 24GB"), ("32x80GB", "one answer")):
        with pytest.raises(rlhf.InputError, match=message):
            rlhf.check(config, on=name)


def test_training_warns_before_it_loads_a_weight(world, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1e6, available=1e6))
    config, notes = configure(world, tmp_path, function("kind_words")), []
    prepare_rl(config, start_engine(config)[0], tmp_path, {}, notes.append)
    warning, loading = (
        next(place for place, note in enumerate(notes) if words in note) for words in ("not fit", "Loading")
    )
    assert warning < loading


def test_the_recipes_reward_reads_the_last_number():
    reward = runpy.run_path(str(ROOT / "configs" / "rewards.py"))["ends_on_the_right_number"]
    said = ["So 3 + 4 gives $1,200.00.", "It is 1200, not 7", "No idea", "1300-1200", "It is -1200"]
    assert reward(said, ["6 * 200 = 1200\n#### 1200"] * 5) == [1, 0, 0, 1, 0]
