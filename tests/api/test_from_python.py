import copy
import datetime
import io
import json
import threading

import nbformat
import numpy as np
import pandas
import pytest
from datasets import Dataset, DatasetDict
from nbclient import NotebookClient
from rich.console import Console
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from rlhf.cli.commands import app
from rlhf.data.prompts import load_prompts
from rlhf.display import progress
from rlhf.runs.from_memory import on_disk_for_now
from tests.helpers import ROOT, config_file, environment, rows, tiny_model, weight_gap
from tests.reward_functions import kind_words

THINGS = ("bike", "boat", "rug", "tent", "lamp", "door")
ROWS = [{"prompt": f"\n\nHuman: How do I fix my {thing}?\n\nAssistant:", "thing": thing} for thing in THINGS]


def settings(world, folder, **changes):
    return {
        "output_dir": folder,
        "actor": {"model": world / "actor"},
        "reward": {"function": kind_words},
        "data": {"path": ROWS},
        "generation": {"max_answer_tokens": 12},
        "train": {"steps": 3, "batch_size": 3},
        "guards": {"probe_answers": 8},
        "eval": {"answers": 0},
    } | changes


def test_every_command_has_a_function_of_its_name():
    names = {command.name or command.callback.__name__ for command in app.registered_commands}
    assert len(names) >= 9 and names <= set(rlhf.__all__)
    assert all(getattr(rlhf, name).__name__ == name for name in names)


@pytest.mark.parametrize(
    "form",
    [
        list,
        Dataset.from_list,
        pandas.DataFrame,
        lambda given: Dataset.from_list(given).data.table,
        lambda given: DatasetDict(test=Dataset.from_list(given[:1]), train=Dataset.from_list(given)),
        lambda given: [given[:2], {"path": pandas.DataFrame(given[2:])}],
    ],
)
def test_data_in_memory_gives_its_rows(world, form):

    given = [row | {"vector": np.arange(2), "day": datetime.date(2020, 1, 2)} for row in ROWS]
    config = rlhf.Config(**settings(world, None, data={"path": form(given), "held_out": 0}))
    with on_disk_for_now(config) as readable:
        prompts = load_prompts(readable.data, AutoTokenizer.from_pretrained(world / "actor"), 0).train
    read = [{"prompt": prompt.text, **prompt.columns} for prompt in prompts]
    assert read == [row | {"vector": [0, 1], "day": "2020-01-02"} for row in ROWS]


def test_a_stored_list_of_sources_is_not_taken_for_rows(world):
    blend = rlhf.Config(**settings(world, None, data={"path": [{"path": "a.txt", "weight": 2}, "b.txt"]}))
    assert rlhf.Config(**blend.model_dump()).data.sources() == blend.data.sources()


def test_loaded_models_train_as_their_folders_do_and_are_left_alone(world, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(world / "actor")
    actor = AutoModelForCausalLM.from_pretrained(world / "actor")
    scorer = tiny_model(world, tmp_path / "scorer", "opt", AutoModelForSequenceClassification, num_labels=1)
    before = copy.deepcopy(actor.state_dict())
    by_path = rlhf.train(settings(world, tmp_path / "paths", reward={"model": tmp_path / "scorer"}))
    reward = {"model": scorer, "tokenizer": tokenizer}
    given = settings(world, tmp_path / "objects", actor=actor, reward=reward, data=Dataset.from_list(ROWS))
    rlhf.train(given, overrides={"train.steps": 2})
    result = rlhf.train(given, resume=True)
    assert (
        rows(result) == rows(by_path)
        and weight_gap(result.output_dir / "actor", tmp_path / "paths/actor") == 0
    )
    assert all(weight.equal(before[name]) for name, weight in actor.state_dict().items())
    assert rlhf.eval(result, answers=4)["answers"] == 4  # from the folder alone
    with pytest.raises(rlhf.InputError, match=r"Cannot resume: data\.path is not what the run began with"):
        rlhf.train(given | {"data": ROWS[:4]}, resume=True)
    assert rlhf.train(result.output_dir / "config.yaml", resume=True).steps == 3
    with pytest.raises(rlhf.InputError, match=r"give its tokenizer as reward\.tokenizer"):
        rlhf.check(given | {"reward": scorer})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": [{"prompt": "Hi", "tags": {1}}]}, "data.path, row 1: a value of type set"),
        ({"data": [{"title": "Hi", "size": 1}]}, "'title'"),
        ({"data": {"path": ["Tell me a joke"]}}, "write each as a row"),
        ({"data": {"path": [{"pth": "a.csv"}]}}, "did you mean 'path'"),
        ({"actor": {"model": "a/b", "tokenizer": "a/b"}}, "beside a loaded model"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(world, tmp_path, changes, message):
    with pytest.raises(rlhf.InputError, match=message):
        rlhf.train(settings(world, tmp_path / "runs" / "one", **changes))
    assert not list(tmp_path.iterdir())


def test_a_callback_sees_each_step_and_can_end_the_run(world, tmp_path):
    seen = []
    given = rlhf.Config(**settings(world, tmp_path))
    given.log.samples = 1  # in a section that was left out
    result = rlhf.train(
        given,
        overrides=["train.steps=9"],
        callbacks=[seen.append, lambda _: 1, lambda row: np.int8(row["step"]) == 2],
    )
    assert (result.status, result.steps, result.exported_step) == ("completed", 2, 2)
    assert [len(row.pop("samples")) for row in seen] == [1, 1] and seen == rows(tmp_path)


def test_a_callback_that_fails_costs_no_step(world, tmp_path):
    with pytest.raises(ZeroDivisionError):
        rlhf.train(settings(world, tmp_path), callbacks=[lambda row: 0 / (2 - row["step"])])
    assert "Step 2 is saved" in json.loads((tmp_path / "result.json").read_text())["message"]


def test_a_lambda_is_passed_again_to_evaluate_and_progress_can_be_asked_for(world, tmp_path, capsys):
    config = config_file(world, tmp_path / "run", "train.steps=1", "generation.max_answer_tokens=12")
    result = rlhf.train(
        config, overrides={"reward.function": lambda completions: kind_words(completions)}, progress=True
    )
    assert "step 1/1  reward" in capsys.readouterr().err
    with pytest.raises(rlhf.InputError, match=r"Pass it again, as in rlhf\.eval"):
        rlhf.eval(result)
    assert (
        rlhf.eval(result, reward=lambda completions: [7] * len(completions), answers=2)["actor"]["reward"]
        == 7
    )


def test_a_silence_is_broken(monkeypatch):
    spoke = threading.Event()

    class Heard(io.StringIO):
        def write(self, text):
            if "Still working" in text:
                spoke.set()
            return super().write(text)

    monkeypatch.setattr(progress, "SILENT_SECONDS", 0.01)
    with progress.TerminalObserver(Console(file=Heard())):
        assert spoke.wait(60)


def test_the_example_notebook_runs_in_a_real_kernel(world, tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "example.ipynb", as_version=4)
    code = [line for cell in notebook.cells if cell.cell_type == "code" for line in cell.source.splitlines()]
    assert len(list(filter(None, code))) <= 15
    # A folder of the hub model's name stands in for it.
    (tmp_path / "distilbert").mkdir()
    (tmp_path / "distilbert" / "distilgpt2").symlink_to(world / "actor")
    client = NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}})
    client.execute(env=environment(HOME=str(tmp_path)))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    bars = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", ())]
    assert len(bars) == 1 and '<progress value="14" max="14">' in bars[0]
    assert "".join(output.get("text", "") for output in outputs).count("Gain on held-out prompts") == 2


def test_a_fine_tuned_run_answers_and_exports_but_has_no_reward_to_evaluate_by(world, tmp_path):
    answered = [row | {"completion": " Just dry it."} for row in ROWS]
    result = rlhf.sft(settings(world, tmp_path / "run", data=answered, reward=None, eval={"answers": 2}))
    assert rlhf.generate(result, "Hi")["examples"][0]["prompt"] == "Hi"
    rlhf.export(result, tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "| Perplexity" in card and "The judge" not in card
    assert (
        rlhf.export(result, tmp_path / "three", step=3)["evaluation"]["after"] == result.evaluation["after"]
    )
    assert weight_gap(tmp_path / "three", tmp_path / "out") == 0
    with pytest.raises(rlhf.InputError, match="had no reward"):
        rlhf.eval(result)
    assert rlhf.eval(result, reward=kind_words, answers=2)["answers"] == 2


def test_plain_text_has_its_share_held_out(world):
    texts = [{"text": f"Dry the rug {number} times."} for number in range(40)]
    checked = rlhf.check(settings(world, None, task="sft", data=texts, reward=None))["stages"]["sft"]
    assert (checked["train"], checked["held_out"]) == (36, 4)
