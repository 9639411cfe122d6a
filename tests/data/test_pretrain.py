import datasets
import pytest

from rlhf.config.data import PretrainConfig
from rlhf.core.errors import InputError
from rlhf.data.pretrain import TextBlocks
from tests.data.helpers import PLAIN, write_jsonl

WORDS = [f"w{number:03}" for number in range(200)]
LINES = [" ".join(WORDS[start : start + 20]) for start in range(0, 200, 20)]


def blocks(path, block_tokens=32, seed=0, tokenizer=PLAIN, **settings):
    return TextBlocks(PretrainConfig(path=path, **settings), tokenizer, block_tokens, seed)


@pytest.fixture(params=["text", "jsonl", "dataset"])
def corpus(request, tmp_path):
    if request.param == "jsonl":
        return write_jsonl(tmp_path / "c.jsonl", [{"text": line} for line in [*LINES, None]])
    if request.param == "dataset":
        rows = [row for line in LINES for row in ("", f"{line}\n")]
        datasets.Dataset.from_dict({"text": rows}).save_to_disk(tmp_path)
    else:
        (tmp_path / "c.txt").write_text("\n".join(LINES))
    return tmp_path


def test_blocks_are_passages_from_all_over_the_corpus(corpus):
    passages = [PLAIN.decode(block) for block in blocks(corpus).take(0, 33)]
    assert all(text.startswith("<s>") and text[3:].strip() in "\n".join(LINES) for text in passages)
    assert sum(len(text) == len("<s>") + 31 for text in passages) >= 30
    assert sum(word in "|".join(passages) for word in WORDS) > 160


def test_stream_depends_on_seed_and_position_alone(corpus):
    stream = blocks(corpus).take(0, 80)
    assert blocks(corpus).take(30, 50) == stream[30:]
    assert blocks(corpus, seed=1).take(0, 80) != stream


@pytest.mark.parametrize("text", ["a", "海の詩" * 40, "ab" + " " * 500 + "cd"])
@pytest.mark.parametrize("block_tokens", [2, 7, 1000])
def test_block_sizes(tmp_path, text, block_tokens):
    (tmp_path / "c.txt").write_text(text, encoding="utf-8")
    assert all(
        2 <= len(block) <= block_tokens for block in blocks(tmp_path / "c.txt", block_tokens).take(0, 20)
    )


def test_a_large_corpus_is_not_tokenized_up_front(tmp_path):
    seen = []

    def counting(text, **options):
        seen.extend(text)
        return PLAIN(text, **options)

    (tmp_path / "c.txt").write_text("\n".join(LINES * 1000))
    blocks(tmp_path / "c.txt", tokenizer=counting).take(0, 4)
    assert sum(map(len, seen)) < 50_000


@pytest.mark.parametrize(
    ("rows", "message"),
    [([], "holds no text"), ([{"text": " "}], "holds no text"), ([{"body": "a"}], "Set pretrain.column")],
)
def test_unusable_corpus(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        blocks(write_jsonl(tmp_path / "c.jsonl", rows))


def test_a_guessed_encoding_is_noted_with_the_setting_that_settles_it(tmp_path):
    (tmp_path / "c.txt").write_bytes("Où est la gare la plus proche ?".encode("cp1252"))
    (note,) = blocks(tmp_path / "c.txt").notes
    assert "read as cp1252" in note and "pretrain.encoding" in note
