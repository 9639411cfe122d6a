"""A run's folder can be moved, copied or renamed, and so can the model that it began with."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

import rlhf
from rlhf.config import load_config
from rlhf.runs import checkpoints
from rlhf.runs.folder import choose_folder
from rlhf.tasks.stored_run import StoredRun
from tests.api.test_after_a_run import QUESTION, loaded, logits
from tests.helpers import configure, function, rows, tiny_model, weight_gap
from tests.stages.helpers import run_stage, write_pairs
from tests.stages.test_pipeline import QUICK

BRIEF = (
    function("letter_e"),
    "algorithm=rloo",
    "train.steps=2",
    "checkpoint.every=1",
    "generation.max_answer_tokens=4",
    "guards.probe_answers=4",
    "guards.enabled=false",
)
LORA = ("actor.lora_rank=2", "actor.lora_alpha=3", "actor.learning_rate=1e-2")


@pytest.fixture(scope="module")
def stored(world, tmp_path_factory):
    """A run whose model and data were objects, and so lie in its folder."""
    folder = tmp_path_factory.mktemp("stored") / "a"
    objects = {
        "actor.model": loaded(world / "actor"),
        "data.path": [json.loads(line) for line in (world / "prompts.jsonl").read_text().splitlines()],
    }
    rlhf.train(configure(world, folder, *BRIEF, *LORA), overrides=objects)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def resume(folder, *overrides):
    return rlhf.train(folder / "config.yaml", resume=True, overrides=["train.steps=3", *overrides])


def assert_gives_the_actor(adapter, run):
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    wanted = logits(loaded(run / "actor"))
    torch.testing.assert_close(logits(PeftModel.from_pretrained(loaded(base), adapter)), wanted)
    assert (logits(loaded(base)) - wanted).abs().max() > 1e-2
    return Path(base)


@pytest.mark.parametrize("by_links", [False, True])
def test_a_copy_is_trained_by_itself(stored, tmp_path, by_links):
    before = contents(stored)
    copy = shutil.copytree(stored, tmp_path / "b", copy_function=os.link if by_links else shutil.copy2)
    if by_links:  # and by the original's config
        resume(stored, f"output_dir={copy}")
    else:
        resume(copy)
    assert len(rows(copy)) == 3 and contents(stored) == before
    assert str(stored) not in (copy / "config.yaml").read_text()


@pytest.mark.parametrize("deleted", ["metrics.jsonl", "reference.json", "checkpoints"])
def test_a_copy_that_lacks_a_file_is_still_its_own_run(stored, tmp_path, deleted):
    copy = shutil.copytree(stored, tmp_path / "b", ignore=shutil.ignore_patterns(deleted))
    assert load_config(copy / "config.yaml").output_dir == str(copy)


def test_another_config_in_a_copy_resumes_neither_run_unasked(stored, tmp_path):
    copy = shutil.copytree(stored, tmp_path / "b")
    more = shutil.copy(copy / "config.yaml", copy / "more.yaml")
    with pytest.raises(rlhf.InputError, match=f"add output_dir={copy} or output_dir={stored}"):
        rlhf.train(more, resume=True)
    assert load_config(more, [f"output_dir={stored}"], resume=True).output_dir == str(stored)


def test_a_copy_does_not_write_through_a_link_to_the_originals_checkpoints(stored, tmp_path):
    copy = shutil.copytree(stored, tmp_path / "b", ignore=shutil.ignore_patterns("checkpoints"))
    (copy / "checkpoints").symlink_to(stored / "checkpoints")
    with pytest.raises(rlhf.InputError, match="is a link to the checkpoints of"):
        resume(copy)
    (copy / "checkpoints").unlink()
    (copy / "checkpoints").symlink_to(shutil.copytree(stored / "checkpoints", tmp_path / "disk"))
    assert choose_folder(str(copy), resume=True) == copy


def test_an_adapter_is_not_exported_with_a_base_that_is_gone(stored, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    base = Path(load_config(run / "config.yaml").actor.model).rename(tmp_path / "base")
    for path in (run / "config.yaml", run / "adapter/adapter_config.json"):
        path.write_text(path.read_text().replace(str(stored), str(run)))
    with pytest.raises(rlhf.InputError, match=r"add actor\.model=NEW_PATH"):
        rlhf.export(run, tmp_path / "out", adapter=True)
    rlhf.export(run, tmp_path / "out", adapter=True, overrides={"actor.model": base})
    assert assert_gives_the_actor(tmp_path / "out", run) == base


def test_every_command_works_on_a_run_from_objects_that_has_moved(stored, tmp_path):
    moved = stored.rename(tmp_path / "elsewhere")
    try:
        assert rlhf.eval(moved, answers=2)["answers"] == 2
        rlhf.export(moved, tmp_path / "adapter", adapter=True)
        assert assert_gives_the_actor(tmp_path / "adapter", moved).is_relative_to(moved)
        assert rlhf.generate(moved, QUESTION, overrides={"actor.model": moved / "adapter"})["examples"]
    finally:
        moved.rename(stored)


def test_a_pipeline_with_a_relative_folder_works_from_anywhere_and_after_a_move(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs, brief = write_pairs(tmp_path / "pairs.jsonl"), ("generation.max_answer_tokens=4", "train.steps=2")
    run_stage("pipeline", world / "actor", pairs, Path("runs/p"), *QUICK, *brief)
    monkeypatch.chdir(world)
    assert Path(load_config(tmp_path / "runs/p/config.yaml").actor.model).is_absolute()
    moved = (tmp_path / "runs/p").rename(tmp_path / "q")
    assert load_config(moved / "2-reward/config.yaml").reward.model == str(moved / "1-sft/actor")
    rlhf.export(moved, tmp_path / "out", step=2)
    assert weight_gap(tmp_path / "out", moved / "actor") == 0
    assert resume(moved).steps == 3 and not (tmp_path / "runs/p").exists()


@pytest.mark.parametrize(
    ("output_dir", "prefix"),
    [("/gone/run", "/gone/run"), ("runs/p", "runs/p"), ("/a/link/run", "/its/target/run")],
    ids=["absolute", "relative", "through a link"],
)
def test_paths_follow_the_folder_however_a_release_wrote_them(tmp_path, output_dir, prefix):
    for name in ("1-sft/actor", "from_memory/data.path"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("metrics.jsonl", "reference.json"):
        (tmp_path / name).touch()
    settings = {
        "output_dir": output_dir,
        "actor": {"model": f"{prefix}/1-sft/actor"},
        "reward": {"model": "org/name"},
        "data": {"path": f"{prefix}/from_memory/data.path"},
        "log": {"tensorboard_dir": f"{output_dir}/curves"},
    }
    for name in ("config.yaml", "another.yaml"):
        (tmp_path / name).write_text(yaml.safe_dump(settings))
    config = load_config(tmp_path / "config.yaml")
    found = config.output_dir, config.actor.model, config.data.path, config.log.tensorboard_dir
    assert found == tuple(str(tmp_path / n) for n in ("", "1-sft/actor", "from_memory/data.path", "curves"))
    assert config.reward.model == "org/name"
    assert load_config(tmp_path / "another.yaml").output_dir == output_dir


def test_one_override_says_where_the_starting_model_has_gone(world, tmp_path):
    base, run = shutil.copytree(world / "actor", tmp_path / "base"), tmp_path / "run"
    rlhf.train(configure(world, run, *BRIEF, f"actor.model={base}"))
    there = {"actor.model": base.rename(tmp_path / "moved")}
    for command in (lambda: resume(run), lambda: rlhf.export(run, tmp_path / "out", step=2)):
        with pytest.raises(rlhf.InputError, match=r"add actor\.model=NEW_PATH"):
            command()
    with pytest.raises(rlhf.InputError, match=r"add reference\.model=NEW_PATH"):
        rlhf.generate(run)
    with pytest.raises(rlhf.InputError, match=r"actor\.model changed from"):
        resume(run, f"actor.model={run / 'actor'}")
    with pytest.raises(rlhf.InputError, match="does not fit"):
        rlhf.export(run, tmp_path / "out", step=2, overrides={"actor.model": run / "actor"})
    rlhf.export(run, tmp_path / "out", step=2, overrides=there)
    assert weight_gap(tmp_path / "out", run / "actor") == 0
    assert resume(run, f"actor.model={tmp_path / 'moved'}").steps == 3


@pytest.mark.parametrize(
    "kind", [{"use_rslora": True, "modules_to_save": ["final_layer_norm"]}, {"use_dora": True}]
)
def test_an_adapter_on_an_adapter_is_exported_as_one(world, tmp_path, kind):
    tiny_model(world, tmp_path / "base", "opt", num_hidden_layers=1)
    lora = LoraConfig(r=3, lora_alpha=1, target_modules=["fc1"], init_lora_weights=False, **kind)
    get_peft_model(loaded(tmp_path / "base"), lora).save_pretrained(tmp_path / "start")
    AutoTokenizer.from_pretrained(world / "actor").save_pretrained(tmp_path / "start")
    run = tmp_path / "run"
    rlhf.train(configure(world, run, *BRIEF, *LORA, f"actor.model={tmp_path / 'start'}"))
    for step in (None, 2):
        if "use_dora" in kind:
            with pytest.raises(rlhf.InputError, match=r"only plain LoRA.*Export the whole model"):
                rlhf.export(run, tmp_path / "out", adapter=True, step=step)
        else:
            rlhf.export(run, tmp_path / f"out{step}", adapter=True, step=step)
            assert assert_gives_the_actor(tmp_path / f"out{step}", run) == tmp_path / "base"


def test_an_empty_folder_is_filled_and_never_replaced(stored, tmp_path):
    """A mount point cannot be renamed, and holds lost+found."""
    (tmp_path / "disk" / "lost+found").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    identity = (tmp_path / "disk").stat().st_ino
    rlhf.export(stored, tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "disk").stat().st_ino == identity
    assert weight_gap(tmp_path / "disk", stored / "actor") == 0 and not list(tmp_path.rglob(".draft*"))


def test_a_folders_name_is_text_in_the_card(stored, tmp_path):
    out = tmp_path / "<img src=x> [a](b) `c`\x1b[31m\n# d"
    rlhf.export(stored, out)
    assert r"# \<img src=x> \[a\](b) \`c\`\\x1b\[31m \# d" in (out / "README.md").read_text().splitlines()


@pytest.mark.parametrize("owner", [StoredRun, checkpoints.StoredTensors], ids=["before", "while reading"])
def test_a_checkpoint_that_is_pruned_meanwhile_is_not_called_damaged(stored, tmp_path, monkeypatch, owner):
    run, name = shutil.copytree(stored, tmp_path / "run"), "start" if owner is StoredRun else "part"
    original = getattr(owner, name)

    def after_pruning(*arguments):
        shutil.rmtree(run / "checkpoints" / "step-000001", ignore_errors=True)
        return original(*arguments)

    monkeypatch.setattr(owner, name, after_pruning)
    with pytest.raises(rlhf.InputError, match=r"deleted while this command ran.*checkpoint\.keep"):
        rlhf.eval(run, step=1)
