"""Mixture-of-experts models."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf.loop.observer import Observer
from rlhf.models.batch import Span
from rlhf.tasks.train import observed_run
from tests.helpers import configure, function, rows, trainer_for
from tests.models.test_todays_models import SHAPE, saved

BRIEF = (
    function("letter_e"),
    "generation.max_answer_tokens=8",
    "guards.probe_answers=4",
    "guards.enabled=false",
)
BRIEF += ("algorithm=grpo", "group.size=4", "train.batch_size=8", "train.steps=2", "actor.learning_rate=1e-3")


MOST = 18
"""Of the experts' 24 tensors. An expert that no token chose gets no gradient."""


class Notes(Observer):
    text = ""

    def note(self, message):
        self.text += message


@pytest.fixture(scope="module")
def start(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    tokenizer = AutoTokenizer.from_pretrained(world / "actor")
    shape = SHAPE | {"vocab_size": len(tokenizer), "eos_token_id": 2, "hidden_size": 32, "head_dim": 16}
    shape |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    saved(folder, "qwen3_moe", **shape)
    tokenizer.save_pretrained(folder)
    return folder


def trained(world, start, folder, *overrides):
    """The notes, and the names of the experts' tensors that the export has changed."""
    notes = Notes()
    observed_run(configure(world, folder, *BRIEF, f"actor.model={start}", *overrides), False, notes)
    before, after = (load_file(each / "model.safetensors") for each in (start, folder / "actor"))
    assert before.keys() == after.keys() and abs(rows(folder)[0]["kl"]) < 0.05
    return notes.text, [
        name for name in before if ".experts." in name and not before[name].equal(after[name])
    ]


@pytest.mark.parametrize("recompute", [False, True])
def test_in_bf16_equal_weights_give_equal_logits_and_the_experts_get_gradients(
    world, start, tmp_path, recompute
):
    settings = (f"actor.model={start}", "train.dtype=bf16", f"actor.gradient_checkpointing={recompute}")
    trainer = trainer_for(configure(world, tmp_path, *BRIEF, *settings))
    trainer.recorder.close()
    actor, reference = trainer.task.actor, trainer.task.parts.sampler.reference
    batch = actor.module.batch([Span(list(range(5, 45)), 0)])
    with reference.inference(), actor.inference():
        wanted = reference(batch)
        assert actor(batch).equal(wanted)
    logits = actor(batch)
    assert logits.equal(wanted)
    actor.backward(logits.float().square().mean())
    stack = actor.module.transformer.model.layers[0].mlp.experts.down_proj
    assert stack.dtype == stack.grad.dtype == torch.float32 and stack.grad.any()


def test_the_experts_learn(world, start, tmp_path):
    notes, changed = trained(world, start, tmp_path, "train.dtype=bf16")
    assert len(changed) >= MOST and "frozen" not in notes


def test_lora_says_that_they_are_frozen_and_exports_them_exactly(world, start, tmp_path):
    notes, changed = trained(world, start, tmp_path, "actor.lora_rank=2", "train.dtype=bf16")
    assert not changed and "are frozen" in notes and "actor.lora_experts=true" in notes


@pytest.mark.parametrize("quantize", ["null", "nf4"])
def test_lora_adapts_them_if_asked_and_peft_loads_that(world, start, tmp_path, quantize):
    settings = (
        "actor.lora_rank=2",
        "actor.lora_alpha=3",
        "actor.lora_experts=true",
        f"actor.quantize={quantize}",
    )
    notes, changed = trained(world, start, tmp_path, *settings)
    assert len(changed) >= MOST and "frozen" not in notes
    assert ("are not quantised" in notes) == (quantize == "nf4")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(start), tmp_path / "adapter")
    merged, exported = adapted.merge_and_unload(), AutoModelForCausalLM.from_pretrained(tmp_path / "actor")
    for name, weight in exported.named_parameters():
        if ".experts." in name or quantize == "null":
            assert torch.allclose(weight, merged.get_parameter(name), atol=1e-6), name
