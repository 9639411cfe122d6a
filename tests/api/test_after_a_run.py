import json
import re
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf
from rlhf.config import dump_config, with_overrides
from rlhf.config.sharing import shareable
from rlhf.config.yaml_file import read_settings
from tests.cli.test_cli import invoke
from tests.helpers import configure, function, weight_gap
from tests.report.test_output import MARKUP, Page

SETTINGS = (
    function("kind_words"),
    "generation.max_answer_tokens=16",
    "checkpoint.every=2",
    "eval.answers=16",
)
LORA = ("actor.lora_rank=4", "actor.lora_alpha=6", "actor.learning_rate=1e-2", "algorithm=grpo")
QUESTION = "\n\nHuman: How do I fix my bike?\n\nAssistant:"


@pytest.fixture(scope="module")
def runs(world, tmp_path_factory):
    """`full` and `lora` of four steps, and `half`, which is `lora` ended after two."""
    folder = tmp_path_factory.mktemp("runs")
    for name, own in {"full": (), "lora": LORA, "half": (*LORA, "train.stop_after=2")}.items():
        rlhf.train(configure(world, folder / name, *SETTINGS, "train.steps=4", *own))
    return folder


def logits(model):
    return model.eval()(torch.arange(5, 25)[None]).logits.detach().float()


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def test_a_checkpoint_exports_what_a_run_that_ended_there_did(runs, tmp_path):
    assert invoke("export", runs / "lora", tmp_path / "two", "--step", 2).exit_code == 0
    assert weight_gap(tmp_path / "two", runs / "half" / "actor") == 0
    assert weight_gap(tmp_path / "two", runs / "lora" / "actor") > 1e-4
    assert "step 2 of a run" in (tmp_path / "two" / "README.md").read_text()


@pytest.mark.parametrize(("step", "same_as"), [(None, "lora"), (2, "half")])
def test_an_adapter_loaded_by_peft_gives_the_actors_logits(world, runs, tmp_path, step, same_as):
    rlhf.export(runs / "lora", tmp_path / "adapter", adapter=True, step=step)
    wanted = logits(loaded(runs / same_as / "actor"))
    adapted = PeftModel.from_pretrained(loaded(world / "actor"), tmp_path / "adapter")
    assert (logits(adapted) - wanted).abs().max() < 1e-5
    assert (logits(loaded(world / "actor")) - wanted).abs().max() > 1e-2
    assert not (tmp_path / "adapter" / "model.safetensors").exists()


def test_another_dtype_and_a_card_with_the_verdict_and_no_secret(runs, tmp_path):
    run = shutil.copytree(runs / "full", tmp_path / "run")
    config = (run / "config.yaml").read_text()
    second = "  reward: {url: 'https://me:hunter2@example.com/hunter2/score?key=hunter2'}"
    (run / "config.yaml").write_text(config.replace("  reward: null", second, 1))
    served = ("generation.engine=vllm", "generation.url=http://hunter2:8000", "vllm.command=/hunter2/vllm")
    settings = read_settings(run / "config.yaml")
    (run / "config.yaml").write_text(dump_config(with_overrides(settings, served)))
    rlhf.export(run, tmp_path / "small", dtype="bf16")
    small, exact = loaded(tmp_path / "small"), loaded(run / "actor")
    assert small.dtype == torch.bfloat16
    assert all(
        ours.equal(theirs.bfloat16())
        for ours, theirs in zip(small.parameters(), exact.parameters(), strict=True)
    )
    card, message = (tmp_path / "small" / "README.md").read_text(), rlhf.report(run)["summary"]
    assert (
        f"**{rlhf.report(run)['verdict'].capitalize()}.**" in card
        and "steps: 4" in card
        and re.search(r"Gain on .*answers\)", message)[0] in card
    )
    assert "https://example.com" in card and "hunter2" not in card and str(runs.parent) not in card
    assert "4 bits" not in card


@pytest.mark.parametrize("url", ["https://host/?to=me@home&key=hunter2", "https://me:hunter2#x@host/"])
def test_an_ambiguous_address_is_left_out(url):
    assert shareable({"url": url}) == {"url": "https://…"}


def test_a_ruined_checkpoint_is_called_so(world, tmp_path):
    ruinous = ("guards.enabled=false", "actor.learning_rate=0.1", "generation.min_answer_tokens=0")
    rlhf.train(configure(world, tmp_path / "run", *SETTINGS, *ruinous))
    for name, flags in (("last", ()), ("three", ("--step", 3))):
        assert invoke("export", tmp_path / "run", tmp_path / name, *flags).exit_code == 3
        assert "**Degenerate." in (tmp_path / name / "README.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("export", "{full}", "{out}", "--adapter"), "trained every weight"),
        (("export", "{full}", "{out}", "--step", 3), "one of its checkpoints: 2, 4"),
        (("export", "{full}", "{out}", "--dtype", "int8"), "one of fp32"),
        (("export", "{full}", "{lora}"), "never overwritten"),
        (("export", "{lora}", "{out}", "--step", 2, "actor.lora_modules=fc1"), "does not fit"),
        (("generate", "{out}"), "Give the folder of a run"),
        (("compare", "{full}", "{full}"), "two or more runs"),
    ],
)
def test_refusals_name_the_fix_and_write_nothing(runs, tmp_path, arguments, message):
    places = {"full": runs / "full", "lora": runs / "lora", "out": tmp_path / "out"}
    done = invoke(*(str(argument).format(**places) for argument in arguments))
    assert done.exit_code == 2 and message in done.stderr
    assert not list(tmp_path.iterdir())


def test_eval_takes_a_checkpoint_or_another_model_and_keeps_the_reference(runs):
    half = json.loads((runs / "half" / "result.json").read_text())["evaluation"]
    for again in (
        rlhf.eval(runs / "lora" / "checkpoints" / "step-000002", answers=16),
        rlhf.eval(runs / "lora", answers=16, overrides={"actor.model": runs / "half" / "actor"}),
    ):
        assert again["examples"] == half["examples"] and again["kl"] == pytest.approx(half["kl"], abs=1e-4)
        assert again["reference"] == half["reference"]


def test_eval_answers_every_prompt_of_a_users_file(runs, tmp_path):
    asked, seen = {f"Question {number}?" for number in range(40)}, set()
    (tmp_path / "mine.txt").write_text("\n".join(asked))

    def noting(prompts, completions):
        seen.update(prompts)
        return list(map(len, completions))

    evaluation = rlhf.eval(
        runs / "full", answers=2, reward=noting, overrides=[f"data.path={tmp_path}/mine.txt"]
    )
    assert seen == asked and (evaluation["answers"], evaluation["data"]) == (40, f"{tmp_path}/mine.txt")


def test_training_holds_out_a_file_of_its_own(world, tmp_path):
    trained = json.loads((world / "prompts.jsonl").read_text().splitlines()[0])
    own = [{"prompt": "Held out?"}, trained]
    config = configure(world, tmp_path / "run", *SETTINGS, "train.steps=1")
    evaluation = rlhf.train(config, overrides={"data.held_out_path": own}).evaluation
    assert {example["prompt"] for example in evaluation["examples"]} == {"Held out?"}
    with pytest.raises(rlhf.InputError, match="is a training prompt"):
        rlhf.check(config, overrides={"data.held_out_path": [trained]})


def test_generate_gives_each_models_own_answer_and_tells_prompts_from_overrides(world, runs):

    done = invoke("generate", runs / "full", QUESTION, "x=3?", "generation.temperature=0", "--json")
    first, second = json.loads(done.stdout)["examples"]
    assert (first["prompt"], second["prompt"]) == (QUESTION, "x=3?")
    tokenizer = AutoTokenizer.from_pretrained(world / "actor")
    ids = tokenizer(QUESTION, return_tensors="pt").input_ids
    for side, folder in (("before", world / "actor"), ("after", runs / "full" / "actor")):
        tokens = loaded(folder).generate(ids, do_sample=False, max_new_tokens=16)[0, ids.shape[1] :]
        assert first[side] == tokenizer.decode(tokens, skip_special_tokens=True)
    examples = rlhf.generate(runs / "lora", step=4)["examples"]
    assert len(examples) == 4 and any(example["before"] != example["after"] for example in examples)


def test_the_report_opens_with_the_terminals_gain_and_the_answers(runs):
    result = json.loads((runs / "lora" / "result.json").read_text())
    page, evaluation = Page(runs / "lora"), result["evaluation"]
    interval = "95% interval {:+.2f} to {:+.2f}".format(*evaluation["gain_interval"])
    gain = f"{evaluation['gain']:+.2f}"
    assert f"{gain} standard deviations of the starting model's scores ({interval}" in result["message"]
    order = [result["verdict"].capitalize(), "Reward: ", f"{gain} {interval}", "Its worst", "During training"]
    assert evaluation["examples"][0]["after"].strip() in page.text
    assert sorted(order, key=page.text.index) == order
    assert not set("σ`") & set(page.text) and "floor" not in page.text


def test_compare_shows_what_differs_the_results_and_a_curve_for_each(runs, tmp_path):
    odd = shutil.copytree(runs / "half", tmp_path / MARKUP.replace("/", "|"))
    shown = invoke("compare", runs / "lora", runs / "half", "--html", tmp_path / "page.html")
    assert shown.exit_code == 0 and re.search(r"train\.stop_after +null +2", shown.stdout)
    compared = rlhf.compare(runs / "full", odd, html=tmp_path / "page.html")
    assert compared["settings"]["algorithm"] == ["ppo", "grpo"] and "seed" not in compared["settings"]
    page = (tmp_path / "page.html").read_text()
    assert all(f"{run['evaluation']['gain']:+.2f}" in page for run in compared["runs"])
    assert "stroke: var(--blue" in page and "stroke: var(--orange" in page and "<script" not in page
