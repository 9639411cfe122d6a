"""An answer ends where the model's turn ends: at its template's closing token, or at a stop string."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from rlhf.config.schema import GenerationConfig
from rlhf.models.actor import LanguageModel, end_token_ids, load_language_model
from rlhf.models.loading import LoadOptions
from rlhf.rollout.answer import ReplayReader
from rlhf.rollout.content import Vocabulary
from rlhf.rollout.distribution import Distribution, early_end
from rlhf.rollout.floor import Floor
from rlhf.rollout.stop_strings import StopWatcher
from tests.data.helpers import byte_tokenizer
from tests.helpers import CPU, answers_of, placed

PIECES = ["<unk>", "</s>", "▁a", "▁cow", "▁ran", "\n", "\n\n", "Q", ":", "Q:", ":▁cow", "\nQ", "</", "a>"]
STOPS = ["\nQ:", "</a>"]


def piece_tokenizer():
    """So few tokens that a random model often spells a stop string, and in several ways."""
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")


def llama(tokenizer):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=1, initializer_range=0.1, **shape)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(params=[False, True], ids=["shrinking", "static"])
def sample(request, tmp_path):
    tokenizer = piece_tokenizer()
    plain = llama(tokenizer)
    plain.save_pretrained(tmp_path)
    model = placed(load_language_model(str(tmp_path), LoadOptions()), 512)
    model.can_replay = request.param

    def sample(stops, floor=0):
        vocabulary = Vocabulary(tokenizer, len(tokenizer), {1}, [], CPU, stops)
        return answers_of(model, vocabulary, [[3]] * 96, floor), vocabulary, plain

    return sample


def spell(tokens):
    return "".join(PIECES[token] for token in tokens if token).replace("▁", " ")


def test_an_answer_ends_with_the_token_that_completes_a_stop_string(sample):
    endings = set()
    for stopped, free in zip(sample(STOPS)[0], sample([])[0], strict=True):
        lengths = range(1, len(free.tokens) + 1)
        hit = next(((n, stop) for n in lengths for stop in STOPS if stop in spell(free.tokens[:n])), None)
        length, stop = hit or (len(free.tokens), None)
        assert stopped.tokens == free.tokens[:length]
        assert torch.allclose(stopped.logprobs, free.logprobs[:length], atol=1e-5)
        assert stopped.stats.finished == (bool(hit) or free.stats.finished)
        if hit:
            assert stopped.text == free.text.partition(stop)[0] + (stop if stop == "</a>" else "")
            endings.add(spell(stopped.tokens[-1:]))
    assert endings == {":", "Q:", ": cow", "a>"}


def test_the_floor_blocks_a_stop_string_and_training_sees_the_same_distribution(sample):
    answers, vocabulary, plain = sample(STOPS, floor=6)
    distribution = Distribution(GenerationConfig(max_answer_tokens=20), Floor(vocabulary, 6))
    assert sum(answer.stats.finished and answer.tokens[-1] != 1 for answer in answers) > 10
    assert max(int(answer.levels.max()) for answer in answers) > 2
    for answer in answers:
        is_closed = "</" in spell(answer.tokens)  # a closing tag lifts the floor
        assert answer.stats.content >= 6 or is_closed
        assert not any(stop in spell(answer.tokens[:-1]) for stop in STOPS)
        assert sum(answer.text.count(piece) for piece in ("a", "cow", "Q", ":", "</")) >= 6 or is_closed
        logits = plain(torch.tensor([answer.span.tokens])).logits[0].detach()
        reader = ReplayReader([answer], distribution)
        again = reader.replay(reader(logits, slice(0, len(logits))))
        assert torch.allclose(again.logprobs, answer.logprobs, atol=1e-5)
        wish_to_end = []
        for position in answer.floored:
            texts = [spell([*answer.tokens[:position], token]) for token in range(len(PIECES))]
            ending = [any(stop in text for stop in [*STOPS, "</s>"]) for text in texts]
            wish_to_end.append(logits[position].softmax(-1)[ending].sum())
        assert torch.allclose(again.end_logits.sigmoid(), torch.stack(wish_to_end), atol=1e-5)
        assert answer.stats.early_end == pytest.approx(float(early_end(torch.stack(wish_to_end))), abs=1e-4)


def test_a_stop_string_is_found_across_tokens_that_split_its_characters():
    tokenizer = byte_tokenizer()
    watcher = StopWatcher(Vocabulary(tokenizer, len(tokenizer), {1}, [], CPU, ["问问："]).stops, 1)
    found = []
    for token in tokenizer.encode("答问问问：", add_special_tokens=False):
        watcher.push(torch.tensor([token]), torch.tensor([0]))
        found.append(bool(watcher.found))
    assert found == [False] * 14 + [True]


@pytest.mark.parametrize(
    ("turn", "ends"),
    [
        ("<open>{{ m.content }}<close>\n", {"</s>", "<close>"}),
        ("{{ m.content }} {{ eos_token }}<close>", {"</s>"}),
        ("<open>{{ m.content }}", {"</s>", "<open>"}),
        ("{{ m.role }}: {{ m.content }}\n", {"</s>"}),
    ],
)
def test_the_token_that_the_template_closes_a_turn_with_ends_an_answer(turn, ends):
    tokenizer = byte_tokenizer(chat_template=f"{{% for m in messages %}}{turn}{{% endfor %}}")
    tokenizer.add_tokens(["<open>", "<close>"], special_tokens=True)
    ids = end_token_ids(LanguageModel(llama(tokenizer)), tokenizer, [])
    assert set(tokenizer.convert_ids_to_tokens(list(ids))) == ends


def test_reasoning_tags_stay_in_the_text_and_are_no_content():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<pad>"], special_tokens=True)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), {1}, [], CPU)
    answer = tokenizer.encode("<think>Hm</think><pad> Yes</s>", add_special_tokens=False)
    assert vocabulary.text(tokenizer.encode("Hi"), answer) == "<think>Hm</think> Yes"
    assert not vocabulary.traits[answer[0]].any()
