"""Whole short runs on the plain engine."""

import json
from statistics import fmean

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)

import rlhf
from rlhf.config import load_config
from rlhf.engine.plain import PlainEngine
from rlhf.models.batch import Span, read_spans
from tests.helpers import (
    configure,
    decisions,
    function,
    rows,
    tiny_model,
    train_with,
    trainer_for,
    weight_gap,
)

LOSSES = ("actor_loss", "critic_loss", "kl", "actor_grad_norm", "critic_grad_norm")


def figures(folder, names=LOSSES):
    return [row[name] for row in rows(folder) for name in names]


def on(world, tmp_path, family, *overrides, name="run", **changes):
    tiny_model(world, tmp_path / f"{name}-model", family, **changes)
    model = f"actor.model={tmp_path / f'{name}-model'}"
    return configure(
        world, tmp_path / name, model, function("kind_words"), "generation.max_answer_tokens=12", *overrides
    )


def test_the_run_folder_keeps_the_contract(world, tmp_path):
    result = rlhf.train(configure(world, tmp_path, "actor.ema=true", "eval.answers=8"))
    assert (result.status, result.exit_code, result.exported_step, result.output_dir) == (
        "completed",
        0,
        3,
        tmp_path,
    )
    assert [row["step"] for row in rows(tmp_path)] == [1, 2, 3]
    named = ("reward", "kl", "logprob_mismatch", "answer_tokens", "empty_share", "actor_loss", "critic_loss")
    assert all(isinstance(value, float) for value in figures(tmp_path, named))
    assert list(rows(tmp_path, "samples")[0]) == ["step", "prompt", "answer", "reward", "rewards", "columns"]
    assert rows(tmp_path, "events") == []
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert (
        0
        < weight_gap(tmp_path / "actor_ema", world / "actor")
        < weight_gap(tmp_path / "actor", world / "actor") / 10
    )

    again = load_config(tmp_path / "config.yaml", [f"output_dir={tmp_path / 'again'}"])
    assert rows(rlhf.train(again).output_dir) == rows(tmp_path)
    warm = trainer_for(
        configure(world, tmp_path / "warm", f"critic.model={tmp_path / 'critic'}")
    ).task.learners["critic"]
    assert torch.equal(
        warm.read("head.weight", "weight"),
        load_file(tmp_path / "critic" / "value_head.safetensors")["weight"],
    )


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt", "opt-350m", "neox"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_at_rest_the_ratio_is_one_and_the_kl_zero_under_every_sampling_setting(
    world, tmp_path, family, lora_rank
):
    sampling = ("temperature=0.7", "top_k=20", "top_p=0.9", "min_answer_tokens=5")
    config = on(
        world,
        tmp_path,
        family,
        "actor.learning_rate=0",
        f"actor.lora_rank={lora_rank}",
        "actor.gradient_checkpointing=true",
        *(f"generation.{s}" for s in sampling),
    )
    GenerationConfig(do_sample=True, temperature=0.1, repetition_penalty=3.0).save_pretrained(
        config.actor.model
    )
    folder = rlhf.train(config).output_dir
    assert max(map(abs, figures(folder, ("kl", "logprob_mismatch")))) < 1e-3
    assert min(figures(folder, ("answer_tokens",))) >= 5
    assert weight_gap(folder / "actor", config.actor.model) == 0


@pytest.mark.parametrize("changed", ["shifted", "scaled"])
def test_a_reward_functions_offset_and_scale_mean_nothing(world, tmp_path, changed):
    first, second = (
        rlhf.train(configure(world, tmp_path / name, function(name), "train.steps=20")).output_dir
        for name in ("kind_words", changed)
    )
    assert figures(second) == pytest.approx(figures(first), abs=1e-3)


def test_an_offset_inside_the_reward_model_leaves_the_first_step_alone(world, tmp_path):
    folders = []
    for offset in (0.0, -11.5):
        model = tiny_model(
            world, tmp_path / f"rm{offset}", "opt", AutoModelForSequenceClassification, num_labels=1
        )
        direction = model.score.weight[0].data
        model.model.decoder.final_layer_norm.bias.data += offset * direction / direction.dot(direction)
        model.save_pretrained(tmp_path / f"rm{offset}")
        config = configure(
            world, tmp_path / str(offset), f"reward.model={tmp_path / f'rm{offset}'}", "train.steps=1"
        )
        folders.append(rlhf.train(config).output_dir)
    (plain,), (shifted,) = map(rows, folders)
    assert shifted["reward"] == pytest.approx(plain["reward"] - 11.5, abs=1e-3)
    assert [shifted[name] for name in LOSSES[:3]] == pytest.approx(
        [plain[name] for name in LOSSES[:3]], abs=1e-3
    )


@pytest.mark.parametrize("fast_path", [True, False])
def test_pad_equal_to_eos_changes_nothing(world, tmp_path, fast_path):
    for pad in (1, 2):
        folder = tmp_path / f"model{pad}"
        model = tiny_model(world, folder, "gpt2", pad_token_id=pad)
        end = model.lm_head.weight[2].data
        model.transformer.ln_f.bias.data += 4 * end / end.dot(end)  # so that answers end, at varied lengths
        model.save_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
        tokenizer.save_pretrained(folder)
        settings = (
            f"actor.model={folder}",
            f"train.fast_path={fast_path}",
            "generation.max_answer_tokens=24",
        )
        rlhf.train(configure(world, tmp_path / f"run{pad}", function("kind_words"), *settings))
    separate, shared = tmp_path / "run1", tmp_path / "run2"
    assert rows(separate) == rows(shared)
    assert weight_gap(separate / "actor", shared / "actor") == 0
    assert weight_gap(shared / "actor", tmp_path / "model2") > 1e-4
    assert max(figures(shared, ("cutoff_share",))) <= 0.5 and min(figures(shared, ("answer_tokens",))) > 2


def test_the_end_token_gets_a_gradient(world, tmp_path, vocabulary):
    """Every token ends an answer here, so the choice of end token is all that there is to learn."""
    config = on(
        world,
        tmp_path,
        "llama",
        f"generation.stop_tokens={list(range(len(vocabulary.tokenizer)))}",
        "generation.min_answer_tokens=0",
        "guards.enabled=false",
        "actor.learning_rate=1e-2",
        "train.batch_size=32",
        "train.steps=20",
    )
    config.reward.function = lambda completion_ids: [sum(ids) % 2 for ids in completion_ids]
    rewards = figures(rlhf.train(config).output_dir, ("reward",))
    assert rewards[0] < 0.7 and fmean(rewards[-3:]) > 0.8


@pytest.mark.parametrize("change", ["train.micro_batch_tokens=1", "train.fast_path=false"])
def test_accumulation_and_the_general_path_give_the_same_update(world, tmp_path, change):
    whole, other = (
        rlhf.train(configure(world, tmp_path / str(len(o)), "train.steps=1", *o)).output_dir
        for o in ((), (change,))
    )
    assert figures(other) == pytest.approx(figures(whole), abs=1e-4)
    assert max(weight_gap(whole / model, other / model) for model in ("actor", "critic")) < 1e-5


def test_epochs_end_early_once_the_policy_has_moved(world, tmp_path):
    many = ("ppo.epochs=3", "ppo.minibatches=2", "train.steps=1", "actor.learning_rate=3e-3")
    for limit, updates in (("null", 6), ("1e-4", 1)):
        assert (
            rows(rlhf.train(configure(world, tmp_path / limit, *many, f"kl.early_stop={limit}")).output_dir)[
                0
            ]["updates"]
            == updates
        )


def test_the_entropy_bonus_raises_entropy(world, tmp_path):
    metrics = rows(
        rlhf.train(
            configure(world, tmp_path, "ppo.entropy_bonus=20", "train.steps=4", "actor.learning_rate=1e-3")
        ).output_dir
    )
    assert metrics[-1]["entropy"] > 1.5 * metrics[0]["entropy"]


def test_the_pretraining_loss_is_learned(world, tmp_path):
    (tmp_path / "text.txt").write_text("Zebras quietly juggle.\n" * 200)
    mix = (
        f"pretrain.path={tmp_path / 'text.txt'}",
        "generation.max_answer_tokens=16",
        "data.max_prompt_tokens=32",
        "train.steps=6",
    )
    losses = figures(
        rlhf.train(configure(world, tmp_path / "run", *mix, "actor.learning_rate=1e-3")).output_dir,
        ("pretrain_loss",),
    )
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize(
    "overrides", [("train.batch_size=1", "generation.max_answer_tokens=1"), (function("constant"),)]
)
def test_one_token_or_identical_rewards_stay_finite(world, tmp_path, overrides):
    assert None not in figures(rlhf.train(configure(world, tmp_path, *overrides)).output_dir)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_merged_lora_export_gives_the_trained_logits(world, tmp_path, family):
    lora = ("actor.lora_rank=2", "critic.lora_rank=2", "actor.learning_rate=3e-3")
    trainers = []
    folder = train_with(
        on(world, tmp_path, family, *lora), lambda trainer, _: trainers.append(trainer)
    ).output_dir
    parts, span = trainers[0].task.parts, Span([2, 300, 301, 302], 0)
    exported, original = (
        AutoModelForCausalLM.from_pretrained(f)(torch.tensor([span.tokens])).logits[0]
        for f in (folder / "actor", tmp_path / "run-model")
    )
    assert parts.sampler.reference.module is parts.actor.module
    assert torch.allclose(read_spans(parts.actor, [span])[0], exported, atol=1e-4)
    assert torch.allclose(read_spans(parts.sampler.reference, [span])[0], original, atol=1e-4)
    assert not torch.allclose(exported, original, atol=1e-2)


def test_starting_from_an_adapter_the_reference_includes_it(world, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(world / "actor")
    adapted = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")).eval()
    adapted.save_pretrained(tmp_path / "sft")
    parts = trainer_for(
        configure(
            world,
            tmp_path / "run",
            f"actor.model={tmp_path / 'sft'}",
            "actor.lora_rank=2",
            function("kind_words"),
        )
    ).task.parts
    expected = adapted(torch.tensor([[2, 300, 301]])).logits[0]
    assert torch.allclose(
        read_spans(parts.sampler.reference, [Span([2, 300, 301], 0)])[0], expected, atol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_compute_keeps_fp32_weights(world, tmp_path, dtype):
    # Cut so short, most greedy answers are alike from the start.
    short = ("generation.max_answer_tokens=16", "goal.same_answers=true")
    config = configure(world, tmp_path, "train.steps=6", *short)
    train_with(config, lambda *_: None, engine=PlainEngine(config.train, torch.device("cpu"), dtype))
    weights = load_file(tmp_path / "actor" / "model.safetensors")["model.decoder.layers.0.fc1.weight"]
    assert weights.dtype == torch.float32 and not torch.equal(weights, weights.to(dtype).float())
    assert 1e-5 < rows(tmp_path)[-1]["actor_grad_norm"] < 50
    assert set(decisions(tmp_path)) <= {("precision", "skip")}


def test_a_sum_of_rewards_logs_each_part(world, tmp_path):
    parts = [
        {"model": str(world / "reward"), "name": "rm"},
        {"function": function("constant").partition("=")[2], "weight": -2},
    ]
    row = rows(rlhf.train(configure(world, tmp_path, f"reward.sum={json.dumps(parts)}")).output_dir)[0]
    assert (row["reward/constant"], row["reward"]) == pytest.approx((1.0, row["reward/rm"] - 2))


def test_the_best_healthy_checkpoint_is_kept_and_exported(world, tmp_path):
    now = {"step": 0}
    config = configure(
        world, tmp_path, "train.steps=6", "eval.every=2", "eval.answers=4", "checkpoint.keep=1"
    )
    config.reward.model, config.reward.function = (
        None,
        lambda completions: [len(c) / 1e3 - abs(now["step"] - 2) for c in completions],
    )
    train_with(config, lambda _, step: now.update(step=min(step, 6)))
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "step-000002",
        "step-000006",
    ]
    assert weight_gap(tmp_path / "actor_best", tmp_path / "actor") > 0
    own, best = ((tmp_path / name / "config.json").stat().st_mtime_ns for name in ("actor", "actor_best"))
    assert own <= best


def test_a_default_length_shrinks_to_the_context_and_a_chosen_one_is_refused(world, tmp_path):
    given = {
        "actor": {"model": world / "actor"},
        "reward": {"model": world / "reward"},
        "data": {"path": world / "prompts.jsonl"},
    }
    given |= {"train": {"steps": 1}, "guards": {"probe_answers": 4}, "eval": {"answers": 0}}
    rlhf.train(rlhf.Config(**given, output_dir=tmp_path / "default"))
    assert (
        90
        < yaml.safe_load((tmp_path / "default" / "config.yaml").read_text())["generation"][
            "max_answer_tokens"
        ]
        < 128
    )
    with pytest.raises(rlhf.InputError, match="do not fit in the actor's context of 128"):
        rlhf.train(
            rlhf.Config(**given, output_dir=tmp_path / "chosen", generation={"max_answer_tokens": 256})
        )
    assert not (tmp_path / "chosen").exists()


class HostWaits(torch.overrides.TorchFunctionMode):
    """Counts the calls that make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waits = (
            "item",
            "tolist",
            "cpu",
            "numpy",
            "nonzero",
            "__bool__",
            "__int__",
            "__float__",
            "__index__",
            "__contains__",
        )
        self.count += func.__name__ in waits
        return func(*args, **(kwargs or {}))


def test_the_host_waits_neither_for_each_token_nor_for_each_answer(world, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # leaves out the CPU's shortcuts

    def waits(answers, tokens):
        sizes = (
            f"train.batch_size={answers}",
            f"generation.max_answer_tokens={tokens}",
            f"generation.min_answer_tokens={tokens}",
        )
        trainer = trainer_for(
            configure(world, tmp_path / f"{answers}-{tokens}", *sizes, "train.steps=1", "generation.top_k=9")
        )
        with HostWaits() as counted:
            trainer.run(interrupted=lambda: False)
        return counted.count

    base = waits(2, 8)
    assert 0 < base <= 16
    assert waits(32, 8) == base
    assert waits(2, 72) == base + 64 // 8


def test_the_export_stops_where_it_was_trained_to(world, tmp_path):
    rlhf.train(configure(world, tmp_path, "generation.stop_tokens=[300]"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "actor").generation_config.eos_token_id == [2, 300]
