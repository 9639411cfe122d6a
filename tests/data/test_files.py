import bz2
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from rlhf.config.data import DataConfig
from rlhf.core.errors import InputError
from rlhf.data.prompts import check_sources
from tests.data.helpers import PLAIN, load, numbered, texts, write_jsonl

PROMPTS = ["Write a poem, please", "Décris le café"]
A, B = PROMPTS
ROWS = [{"prompt": prompt} for prompt in PROMPTS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = f'id,prompt\n1,"{A}"\n2,{B}\n'

SAME_PROMPTS = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "no-suffix": JSONL,
    "joined.jsonl": JSONL.replace("\n", ""),
    "joined-with-marks.jsonl": JSONL.replace("{", "\ufeff{"),
    "commented.jsonl": f"// my prompts\n\n{JSONL}  \n",
    "fenced.jsonl": f"```json\n{JSONL}```\n",
    "strings.jsonl": f'"{A}"\n"{B}"',
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.jsonl": json.dumps(ROWS),
    "array.JSON": json.dumps(ROWS, indent=2),
    "trailing-comma.json": json.dumps(ROWS)[:-1] + ",]",
    "strings.json": json.dumps(PROMPTS),
    "envelope.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({"id": [1, 2], "prompt": PROMPTS}),
    "pandas.json": json.dumps({"prompt": {"0": A, "1": B}}),
    "pandas-split.json": json.dumps({"columns": ["prompt"], "index": [0, 1], "data": [[A], [B]]}),
    "clean.csv": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": f"id;prompt\n1;{A}\n2;{B}",
    "sep-line.csv": f"sep=;\nid;prompt\n1;{A}\n2;{B}",
    "header-case.csv": CSV.replace("id,prompt", "ID, PROMPT "),
    "spaced.csv": f'"id", "prompt"\n1, "{A}"\n2, {B}\n',
    "title.csv": f"Prompts,\nExported,today\n,\n{CSV},\n\n",
    "title-one-column.csv": f"Prompts\n\nprompt\n{A}\n{B}\n",
    "pandas-index.csv": f',prompt,kind\n0,"{A}",question\n1,{B},text\n',
    "units-and-totals.csv": f'prompt,cost\n(text),(EUR)\n"{A}",1\n{B},2\nTotal,3\n',
    "joined.csv": f'id,prompt\n1,"{A}"\nid,prompt\n2,{B}\n',
    "one-column.csv": f"prompt\n{A}\n{B}\n",
    "tabs.tsv": f"id\tprompt\n1\t{A}\n2\t{B}\n",
    "excel-tabs.txt": f'id\tprompt\n1\t"{A}"\n2\t{B}\n',
    "table.txt": f'Prompt ID,Prompt,Expected answer\n1,"{A}",a\n2,{B},b\n',
    "spaced-table.txt": f"Row number; Prompt\n1; {A}\n2; {B}\n",
    "plain.txt": f"{A}\r\n\r\n{B}",
}


@pytest.mark.parametrize("name", SAME_PROMPTS)
def test_every_way_of_saving_gives_the_same_tokens(tmp_path, name):
    (tmp_path / name).write_bytes(SAME_PROMPTS[name].encode())
    check_sources(DataConfig(path=tmp_path / name))
    prompts = load(tmp_path / name).train
    assert texts(prompts) == PROMPTS
    assert [prompt.tokens for prompt in prompts] == PLAIN(PROMPTS)["input_ids"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["clean.csv", "lines.jsonl", "plain.txt"])
def test_encodings(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(SAME_PROMPTS[name].encode(encoding))
    loaded = load(tmp_path / name)
    assert texts(loaded.train) == PROMPTS
    assert any("read as cp1252" in note for note in loaded.notes) == (encoding == "cp1252")


SAVED_ON_WINDOWS = [
    ("cp1252", ["What does “hello” mean?", "It’s raining – what now?"]),
    ("cp1252", ["Schreibe über Köln", "Wie groß ist die Straße?"]),
    ("cp1252", [f"Describe river {number}" for number in range(20_000)] + ["Décris le café"]),
    ("cp1251", ["Привет"]),
    ("cp1250", ["Napiš báseň o moři"]),
    ("cp1254", ["Bilgisayar nasıl çalışır?"]),
    ("cp932", ["海についての詩", "①東京の歴史を説明してください。"]),
    ("gb18030", ["写一首诗", "天空为什么是蓝色的？"]),
]


@pytest.mark.parametrize(("encoding", "prompts"), SAVED_ON_WINDOWS)
def test_a_windows_code_page_is_recognised_and_named(tmp_path, encoding, prompts):
    (tmp_path / "p.csv").write_bytes("\r\n".join(["prompt", *prompts]).encode(encoding))
    loaded = load(tmp_path / "p.csv")
    assert texts(loaded.train) == prompts
    assert f"read as {encoding}" in loaded.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "é",
        "page " * 40 + "\x0c2",
        "GIF89a is what?",
        "%PDF- é",
        "a\x07\x1b(B b",
        "C +ADw- ~{ab~}",
        '<meta charset="cp1251"> é',
    ],
)
def test_valid_utf8_is_read_as_utf8_whatever_it_resembles(tmp_path, text):
    (tmp_path / "p.txt").write_bytes(text.encode())
    loaded = load(tmp_path / "p.txt")
    assert (texts(loaded.train), loaded.notes) == ([text], [])


@pytest.mark.parametrize("saved_as", ["mac_roman", "utf-8-sig", "utf-16"])
def test_the_named_encoding_yields_only_to_a_byte_order_mark(tmp_path, saved_as):
    (tmp_path / "p.csv").write_bytes(CSV.encode(saved_as))
    loaded = load(tmp_path / "p.csv", encoding="mac_roman")
    assert (texts(loaded.train), loaded.notes) == (PROMPTS, [])


def test_damaged_utf8_shows_its_misread_word_or_is_refused_at_its_line(tmp_path):
    (tmp_path / "p.txt").write_bytes(f"{B}\n".encode() * 3000 + b"\xe9\n")
    assert "If 'DÃ©cris' looks wrong, set data.encoding" in load(tmp_path / "p.txt").notes[0]
    with pytest.raises(InputError, match="line 3001: not valid utf-8"):
        load(tmp_path / "p.txt", encoding="utf-8")


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed(tmp_path, suffix, module):
    path = tmp_path / f"p.csv.{suffix}"
    path.write_bytes(module.compress(CSV.encode()))
    assert texts(load(path).train) == PROMPTS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": PROMPTS, "n": [1, 2]}), tmp_path / "p.parquet")
    prompts = load(tmp_path / "p.parquet").train
    assert [(prompt.text, prompt.columns) for prompt in prompts] == [(A, {"n": 1}), (B, {"n": 2})]


def test_cells_stay_text(tmp_path):
    (tmp_path / "p.csv").write_text('prompt,Gold Answer \nNA,007\nnull,NA\n" two\nlines ",\n')
    prompts = load(tmp_path / "p.csv").train
    assert texts(prompts) == ["NA", "null", " two\nlines "]
    assert [prompt.columns["Gold Answer"] for prompt in prompts] == ["007", "NA", ""]


@pytest.mark.parametrize("prompt", ["Fill in:\n\n| Question | Answer | Note |", "Sort: name; text; age"])
def test_a_table_inside_a_prompt_is_no_header(tmp_path, prompt):
    (tmp_path / "p.csv").write_text(f'id,prompt\n1,"{prompt}"\n2,next\n')
    assert texts(load(tmp_path / "p.csv").train) == [prompt, "next"]


def test_tsv_without_quoting_keeps_its_quotation_marks(tmp_path):
    (tmp_path / "p.tsv").write_text('prompt\tn\n"Hi" means what?\t1\n"Bye"\t2\n')
    assert texts(load(tmp_path / "p.tsv").train) == ['"Hi" means what?', '"Bye"']


def test_a_quoted_cell_of_several_lines_is_one_prompt(tmp_path):
    (tmp_path / "p.tsv").write_text('n\tprompt\n1\t"def f():\n\treturn 1"\n')
    assert texts(load(tmp_path / "p.tsv").train) == ["def f():\n\treturn 1"]
    (tmp_path / "p.csv").write_text('n,prompt\n1,"Hi\n2,A nail of 3"\n')
    loaded = load(tmp_path / "p.csv")
    assert texts(loaded.train) == ["Hi\n2,A nail of 3"]
    assert "a quotation mark joins lines" in loaded.notes[0] and "line 2" in loaded.notes[0]


def test_a_line_of_text_that_mentions_a_column_name_is_no_header(tmp_path):
    (tmp_path / "p.txt").write_text("Question, please\nWhy?\n")
    assert texts(load(tmp_path / "p.txt").train) == ["Question, please", "Why?"]


BAD_FILES = {
    "column.csv": (
        b"id,body\n1,hi\n",
        "no prompt column. Expected 'prompt'.*found 'id', 'body'.*data.column",
    ),
    "cell-like-a-header.csv": (b"id,body,kind\n1,hi,question\n2,ho,text\n", "found 'id', 'body', 'kind'"),
    "ambiguous.csv": (b"question,text\na,b\n", "'question' or in 'text'"),
    "twice.csv": (b"prompt,prompt\na,b\n", "line 1: two columns are named 'prompt'"),
    "cases.csv": (b"prompt,Prompt\na,b\n", "line 2: both"),
    "comma.csv": (b"id,prompt\n1,fine\n2,Hello, you\n", "line 3: the row has 3 cells"),
    "quote.csv": (b'id,prompt\n1,"open\n2,next\n', "line 2: a quoted cell is not closed"),
    "header-only.csv": (b"id,prompt\n", "no rows"),
    "empty.jsonl": (b"", "no rows"),
    "blank.jsonl": (b'{"prompt": " "}\n{"prompt": null}\n', "Left out 2 rows with no prompt"),
    "syntax.jsonl": (b'{"prompt": "a"}\n\n{"prompt": b}\n', "line 3: not valid JSON"),
    "syntax.json": (b'[\n{"prompt": "a"},\n{"prompt":\n b}]', "line 4: not valid JSON"),
    "cut.json": (b'[\n{"prompt": "a"},\n', "ends before its closing"),
    "key.jsonl": (b'{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' appears twice"),
    "nested.jsonl": (b'{"prompt": "a"}\n{"prompt": {"x": 1}}', "line 2: expected text"),
    "turns.jsonl": (b'{"id": 1, "messages": ["hi"]}', "line 1: 'hi' is not a chat message"),
    "picture.png": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "line 1: not valid utf-8"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "Cannot read"),
    "book.xlsx": (b"PK\x03\x04", "as a workbook.*Save it as CSV"),
    "stray.tsv": (
        b'prompt\tn\n"Hi\t1\nWhy?\t2\nA nail of 3"\t3\nBye\t4\n',
        "line 2: a quotation mark.*line 4",
    ),
    "textedit.txt": (b"{\\rtf1\\ansi\nWhy?\\par}", "is an RTF document"),
    "download.csv": (b"\n<!DOCTYPE html>\n<html><body>prompt", "is an HTML page"),
    "wide.txt": ("<html>\n<p>Why?".encode("utf-16"), "is an HTML page"),
    "paper.txt": (b"%PDF-1.7\n1 0 obj", "is a PDF document"),
    "letter.docx": (b"PK\x03\x04", "is a word processor's document"),
    "run.yaml": (b"actor:\n  model: gpt2\n", "is a config file"),
    "pointer.parquet": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "weights.bin": (bytes(500), "is not text"),
    "fake.parquet": (b"prompt\nhi\n", "as Parquet"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name):
    content, cause = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause) as refusal:
        load(tmp_path / name)
    assert name in str(refusal.value) and "\n" not in str(refusal.value)
    with pytest.raises(InputError, match=cause):
        load(tmp_path / name, deepspeed_chat_split="0,0,1")


@pytest.mark.parametrize(
    "limit", ["core.decoding.MAX_FILE_BYTES", "data.limits.MAX_ROW_CHARACTERS", "data.limits.MAX_ROWS"]
)
def test_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"rlhf.{limit}", 10)
    with pytest.raises(InputError, match="the limit of"):
        load(write_jsonl(tmp_path / "p.jsonl", numbered(11)))
