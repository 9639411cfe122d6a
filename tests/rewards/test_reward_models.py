"""A reward model is read the way it was trained, or refused."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertTokenizer

from rlhf import InputError
from rlhf.core.errors import RewardError
from rlhf.data.prompt import Prompt
from rlhf.engine.start import plain_engine
from rlhf.models.files import load_tokenizer
from rlhf.models.value import Format, detect_format
from rlhf.rewards.reward_model import ModelReward
from tests.helpers import configure, tiny_model

PROMPT = Prompt("Fix my bike:", [2])
ANSWERS = [" Just dry the bike twice, with care.", " Well.", ""]


@pytest.fixture
def tokenizer(world):
    return AutoTokenizer.from_pretrained(world / "actor")


def scores(world, folder, *overrides, prompt=PROMPT, answers=ANSWERS, note=print):
    config = configure(world, "unused", f"reward.model={folder}", *overrides)
    return ModelReward(config.reward, config, plain_engine(config)[0], note).score(
        [prompt] * len(answers), answers, []
    )


def classifier(world, folder, family, **changes):
    return tiny_model(
        world, folder, family, AutoModelForSequenceClassification, **{"num_labels": 1, **changes}
    )


def plain_logits(model, tokenizer, texts, **options):
    return torch.cat(
        [model(torch.tensor([tokenizer.encode(text, **options)])).logits for text in texts]
    ).detach()


def deepspeed_chat(world, folder, prefix="rwtransformer.", **edits):
    model = classifier(world, folder, "opt-350m", pad_token_id=2)
    (folder / "model.safetensors").unlink()
    weights = {prefix + name: tensor for name, tensor in model.model.state_dict().items()}
    weights |= {"v_head.weight": model.score.weight.data, **edits}
    torch.save(
        {name: tensor for name, tensor in weights.items() if tensor is not None}, folder / "pytorch_model.bin"
    )
    return model


@pytest.mark.parametrize("pad", [1, 2])
@pytest.mark.parametrize("family", ["gpt2", "llama", "opt", "opt-350m", "neox"])
def test_a_causal_model_scores_as_trl_trained_it(world, tmp_path, tokenizer, family, pad):
    model = classifier(world, tmp_path, family, pad_token_id=pad)
    expected = plain_logits(model, tokenizer, [PROMPT.text + answer + "</s>" for answer in ANSWERS])
    assert scores(world, tmp_path) == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def test_a_named_label_is_scored_by_its_log_odds(world, tmp_path, tokenizer):
    model = classifier(world, tmp_path, "bert", num_labels=3, id2label={0: "BAD", 1: "GOOD", 2: "ODD"})
    expected = (
        plain_logits(model, tokenizer, [PROMPT.text + answer for answer in ANSWERS]).softmax(-1)[:, 1].logit()
    )
    assert scores(world, tmp_path, "reward.label=good") == pytest.approx(expected.tolist(), abs=1e-4)
    with pytest.raises(InputError, match=r"BAD, GOOD, ODD\. Set reward\.label"):
        scores(world, tmp_path)


def test_a_conversation_goes_through_the_reward_models_own_template(world, tmp_path, tokenizer):
    model = classifier(world, tmp_path, "llama")
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    chat = Prompt("Hi", [2], [{"role": "user", "content": "Hi"}])
    expected = plain_logits(
        model, tokenizer, [f"[user]Hi;[assistant]{a};" for a in ANSWERS], add_special_tokens=False
    )
    assert scores(world, tmp_path, prompt=chat) == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def test_a_long_text_loses_its_prompt_first_and_never_its_answer_in_silence(world, tmp_path):
    classifier(world, tmp_path, "bert")
    notes = []
    long_prompt = Prompt("Fix my bike. " * 100, [2])
    assert len(set(scores(world, tmp_path, prompt=long_prompt, note=notes.append))) == 3
    assert notes == []
    scores(world, tmp_path, answers=[" dry" * 200], note=notes.append)
    assert "longer than the 128 tokens" in notes[0]


@pytest.mark.parametrize("prefix", ["rwtransformer.", "rwtranrsformer."])
def test_deepspeed_chat_is_read_at_the_end_of_the_spelled_marker(world, tmp_path, tokenizer, prefix):
    model = deepspeed_chat(world, tmp_path, prefix)
    expected = plain_logits(model, tokenizer, [f"{PROMPT.text}{a}<|endoftext|></s>" for a in ANSWERS])[
        :, 0
    ].tolist()
    assert scores(world, tmp_path) == pytest.approx(expected, abs=1e-4)
    assert scores(world, tmp_path, answers=[a + "<|endoftext|>" for a in ANSWERS]) == pytest.approx(
        expected, abs=1e-4
    )


def test_a_folder_with_no_tokenizer_borrows_its_sources(world, tmp_path):
    deepspeed_chat(world, tmp_path)
    expected = scores(world, tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="no usable tokenizer"):
        scores(world, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"_name_or_path": str(world / "actor")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert scores(world, tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("v_head.weight", None, "lacks the weights: v_head.weight"),
        ("rwtransformer.decoder.layers.1.fc1.bias", None, "lacks the weights: decoder.layers.1.fc1.bias"),
        ("rwtransformer.decoder.layers.1.fc1.bias", torch.zeros(0), "zero-length weights: rwtransformer"),
        ("v_head.weight", torch.zeros(1, 32), r"calls for \[1, 16\]"),
        ("extra", shutil.Error(), "holds more than tensors"),
    ],
)
def test_a_damaged_deepspeed_chat_checkpoint_is_refused_by_name(world, tmp_path, name, tensor, message):
    deepspeed_chat(world, tmp_path, **{name: tensor})
    with pytest.raises(InputError, match=message):
        scores(world, tmp_path)


def test_a_model_with_no_head_is_refused(world):
    with pytest.raises(InputError, match=r"lacks the weights: score\.weight"):
        scores(world, world / "actor")


def test_a_quantised_model_is_refused(world, tmp_path):
    classifier(world, tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"compute capability 7\.5"):
        scores(world, tmp_path)


@pytest.fixture
def adapter(world, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(world / "actor", num_labels=1)
    model = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, task_type="SEQ_CLS")).eval()
    model.save_pretrained(tmp_path)
    return model


def test_a_lora_adapter_scores_with_its_own_head(world, tmp_path, tokenizer, adapter):
    expected = plain_logits(adapter, tokenizer, [PROMPT.text + answer + "</s>" for answer in ANSWERS])
    assert scores(world, tmp_path) == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("part", "emptied", "message"),
    [
        ("score", False, r"lacks the weights: score\.weight"),
        ("lora_B", False, "lacks.*lora_B"),
        ("lora_A", True, "zero-length.*lora_A"),
    ],
)
def test_an_incomplete_adapter_is_refused_by_name(world, tmp_path, adapter, part, emptied, message):
    saved = load_file(tmp_path / "adapter_model.safetensors")
    edited = {
        name: torch.zeros(0) if part in name else t.clone()
        for name, t in saved.items()
        if emptied or part not in name
    }
    save_file(edited, tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match=message):
        scores(world, tmp_path)


def test_a_bare_vocabulary_gets_opts_special_tokens(world, tmp_path, tokenizer):
    deepspeed_chat(world, tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    tokenizer.backend_tokenizer.model.save(str(tmp_path))
    loaded = load_tokenizer(str(tmp_path))
    assert (loaded.eos_token, loaded.encode(" Well<|endoftext|>")) == (
        "</s>",
        tokenizer.encode(" Well<|endoftext|>"),
    )


@pytest.mark.parametrize("embeddings", ["whole", "added rows"])
def test_an_adapter_with_added_tokens_and_no_task_type_loads(world, tmp_path, tokenizer, embeddings):
    tokenizer.add_tokens([f"<extra{number}>" for number in range(9)])
    base = AutoModelForSequenceClassification.from_pretrained(world / "actor", num_labels=1)
    known = base.config.vocab_size
    base.resize_token_embeddings(len(tokenizer))
    rows = (
        {"trainable_token_indices": list(range(known, len(tokenizer)))} if embeddings == "added rows" else {}
    )
    model = get_peft_model(
        base, LoraConfig(r=2, init_lora_weights=False, modules_to_save=["score"], **rows)
    ).eval()
    model.save_pretrained(tmp_path, save_embedding_layers=not rows)
    tokenizer.save_pretrained(tmp_path)
    expected = plain_logits(model, tokenizer, [PROMPT.text + "<extra8></s>"])[:, 0].tolist()
    assert scores(world, tmp_path, answers=["<extra8>"]) == pytest.approx(expected, abs=1e-4)
    assert detect_format(str(tmp_path)) is Format.CLASSIFIER


def test_a_template_gets_tools_and_the_prefill_and_may_refuse(world, tmp_path, tokenizer):
    model = classifier(world, tmp_path, "llama")
    tokenizer.chat_template = (
        "{{ tools[0].name }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "{{ m.content }};{% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]
    options = {"tools": [{"name": "rain"}]}
    expected = plain_logits(model, tokenizer, [f"rainHi;So{a};" for a in ANSWERS], add_special_tokens=False)
    found = scores(world, tmp_path, prompt=Prompt("Hi", [2], turns, options=options))
    assert found == pytest.approx(expected[:, 0].tolist(), abs=1e-4)
    turns.insert(0, {"role": "system", "content": "Be kind"})
    with pytest.raises(RewardError, match=r"No system role.*reward\.text: plain"):
        scores(world, tmp_path, prompt=Prompt("Hi", [2], turns, options=options))


def test_a_cross_encoder_reads_prompt_and_answer_as_two_segments(world, tmp_path):
    model = classifier(world, tmp_path, "bert")
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "fix", "my", "bike", "dry", "well", "."]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path)
    pairs = tokenizer([PROMPT.text] * 3, ANSWERS, padding=True, return_tensors="pt")
    expected = model(**pairs).logits[:, 0].tolist()
    assert scores(world, tmp_path, "reward.text=pair") == pytest.approx(expected, abs=1e-4)
    notes = []
    assert scores(world, tmp_path, note=notes.append) != pytest.approx(expected, abs=1e-4)
    assert "set reward.text: pair" in notes[0]
    scores(world, tmp_path, "reward.text=pair", answers=[" dry" * 200], note=notes.append)
    assert "longer than the 128 tokens" in notes[1]
