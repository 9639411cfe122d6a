import numpy as np
import pytest

from rlhf.compat.deepspeed_chat.first_steps import link_export, translate_first_step
from rlhf.compat.deepspeed_chat.flags import STEP_FLAGS
from rlhf.compat.deepspeed_chat.settings import translate
from rlhf.config.data import DataConfig
from rlhf.core.errors import InputError
from rlhf.data.answers import ANSWERS
from rlhf.data.prompts import load_prompts
from rlhf.tasks.train import observed_run
from tests.data.helpers import PLAIN, write_jsonl
from tests.stages.helpers import Listener

CUED = (" Human: q Assistant:", [" good", " bad"])
NAMED = {
    "Dahoas/rm-static": ({"prompt": "q", "chosen": "good", "rejected": "bad"}, ("q", ["good", "bad"])),
    "Dahoas/synthetic-instruct-gptj-pairwise": ({"prompt": "q", "chosen": "good", "rejected": "bad"}, CUED),
    "stanfordnlp/SHP": ({"history": "q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0}, CUED),
    "openai/webgpt_comparisons": (
        {
            "question": {"full_text": "q"},
            "answer_0": "bad",
            "answer_1": "good [1]",
            "score_0": -1,
            "score_1": 1,
        },
        CUED,
    ),
    "yitingxie/rlhf-reward-datasets": (
        {"prompt": "Human: q ", "chosen": "Assistant: good", "rejected": "Assistant: bad"},
        ("Human: q Assistant:", CUED[1]),
    ),
}


def loaded(path, stage, split="2,4,4", **settings):
    return load_prompts(DataConfig(path=path, deepspeed_chat_split=split, **settings), PLAIN, 1234, stage)


@pytest.mark.parametrize("name", NAMED)
def test_named_datasets_get_their_cues_in_every_step(tmp_path, name):
    row, (prompt, sides) = NAMED[name]
    write_jsonl(tmp_path / name / "train.jsonl", [row] * 20)
    first, second, third = (
        loaded(tmp_path / name, stage, held_out=0).train[0] for stage in ("sft", "reward", "rl")
    )
    assert first.text == second.text == third.text == prompt
    assert (first.columns[ANSWERS].sides, second.columns[ANSWERS].sides) == (sides[:1], sides)


def numbered_pairs(numbers):
    return [{"prompt": str(number), "chosen": "a", "rejected": "b"} for number in numbers]


def numbers(prompts):
    return sorted(int("".join(filter(str.isdigit, prompt.text))) for prompt in prompts)


def shuffled(values):
    return np.asarray(values)[np.random.RandomState(1234).permutation(len(values))]


@pytest.mark.parametrize("name", ["Dahoas/synthetic-instruct-gptj-pairwise", "Dahoas/rm-static"])
def test_each_step_gets_its_slice_of_the_training_and_the_evaluation_rows(tmp_path, name):
    write_jsonl(tmp_path / name / "train.jsonl", numbered_pairs(range(100)))
    write_jsonl(tmp_path / name / "test.jsonl", numbered_pairs(range(100, 110)))
    parts = np.split(shuffled(range(100)), [90]) if "synthetic" in name else [range(100), range(100, 110)]
    train, evaluation = (np.split(shuffled(part), [len(part) // 5, len(part) * 3 // 5]) for part in parts)
    for index, stage in enumerate(("sft", "reward", "rl")):
        data = loaded(tmp_path / name, stage)
        assert (numbers(data.train), numbers(data.held_out)) == (
            sorted(train[index]),
            sorted(evaluation[index]),
        )


def test_a_dataset_that_only_shares_the_name(tmp_path):
    path = write_jsonl(tmp_path / "stanfordnlp/SHP/train.jsonl", numbered_pairs(range(10)))
    with pytest.raises(InputError, match="deepspeed_chat_formats=false"):
        loaded(path, "rl")
    assert len(loaded(path, "rl", deepspeed_chat_formats=False, held_out=0).train) == 4


@pytest.mark.parametrize("step", [1, 2])
def test_every_flag_changes_the_config_or_says_why_not(step):
    start = ["--model_name_or_path", "m"]
    usual = translate_first_step(step, start, 2)
    values = {"data_split": "1,1,1", "dtype": "bf16", "lr_scheduler_type": "linear", "max_seq_len": "64"}
    for name, options in STEP_FLAGS[step].items():
        words = [f"--{name}", *([] if "action" in options else [values.get(name, "3")])]
        config, notes, resume = translate_first_step(step, [*start, *words], 2)
        assert config != usual[0] or resume or any(note.startswith(f"--{name} ") for note in notes), name


def test_step_3_takes_the_output_folders_of_steps_1_and_2(world, pairs, tmp_path):
    common = [
        "--data_path",
        str(pairs),
        "--add_eot_token",
        "train.steps=2",
        "eval.answers=0",
        "train.dtype=fp32",
    ]
    for step in (1, 2):
        own = ["--model_name_or_path", str(world / "actor"), "--output_dir", str(tmp_path / str(step))]
        config = translate_first_step(
            step, [*common, *own, "--max_seq_len", "64", "--learning_rate", "1e-4"], 1
        )[0]
        assert observed_run(config, False, Listener()).exit_code == 0
        link_export(config)
    models = [
        "--actor_model_name_or_path",
        str(tmp_path / "1"),
        "--critic_model_name_or_path",
        str(tmp_path / "2"),
    ]
    sizes = ["--max_prompt_seq_len", "32", "--max_answer_seq_len", "24", "guards.probe_answers=8"]
    config = translate([*common, *models, *sizes, "--output_dir", str(tmp_path / "3")], 1)[0]
    assert observed_run(config, False, Listener()).status == "completed"


def test_the_first_steps_say_that_step_3_needs_their_seed():
    assert "step 3 --seed 1234" in " ".join(translate_first_step(1, ["--model_name_or_path", "m"], 1)[1])
