from xml.sax.saxutils import escape
from zipfile import ZipFile

import pytest

from rlhf.core.errors import InputError
from tests.data.helpers import load, texts

RELATION = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def cell(value, column, row):
    at = f"{'ABCDEF'[column]}{row}"
    if isinstance(value, str):
        return f'<c r="{at}" t="inlineStr"><is><t xml:space="preserve">{escape(value)}</t></is></c>'
    return "" if value is None else f'<c r="{at}"><v>{value}</v></c>'


def write_workbook(path, **sheets):
    listed = "".join(f'<sheet name="{name}" sheetId="1" r:id="{name}"/>' for name in sheets)
    links = "".join(
        f'<Relationship Id="{name}" Type="{RELATION}/worksheet" Target="worksheets/{name}.xml"/>'
        for name in sheets
    )
    main = f'<Relationship Id="a" Type="{RELATION}/officeDocument" Target="xl/workbook.xml"/>'
    with ZipFile(path, "w") as book:
        book.writestr("_rels/.rels", f"<Relationships>{main}</Relationships>")
        book.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{RELATION}"><sheets>{listed}</sheets></workbook>'
        )
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for name, grid in sheets.items():
            rows = "".join(
                f'<row r="{n}">{"".join(cell(value, i, n) for i, value in enumerate(row))}</row>'
                for n, row in enumerate(grid, 1)
            )
            book.writestr(
                f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
            )
    return path


def test_a_sheet_reads_as_its_csv_would(tmp_path):
    grid = [
        ["Our prompts"],
        [],
        [None, "Prompt ", "Answer"],
        [None, 'Say "hi",\nthen stop', 4],
        [],
        [None, "[{'role': 'user', 'content': 'Décris'}]", 0.1 + 0.2],
        [None, None, "007"],
        [None, 12, "007"],
    ]
    loaded = load(write_workbook(tmp_path / "p.xlsx", Notes=[["Made on Monday"]], Data=grid))
    assert [(prompt.text, prompt.columns["Answer"]) for prompt in loaded.train] == [
        ('Say "hi",\nthen stop', "4"),
        ("Décris", "0.3"),
        ("12", "007"),
    ]
    assert "read the sheet 'Data', and not 'Notes'" in loaded.notes[0]
    assert "sheet 'Data', row 7" in loaded.notes[-1]


def test_of_several_sheets_of_prompts_the_split_picks_one(tmp_path):
    path = write_workbook(tmp_path / "p.xlsx", Easy=[["prompt"], ["a"]], Hard=[["prompt"], ["b"]])
    with pytest.raises(InputError, match=r"'Easy', 'Hard'\. Set data\.split"):
        load(path)
    assert texts(load(path, split="hard").train) == ["b"]


def test_a_folder_gives_its_workbook_only_if_it_has_nothing_else(tmp_path):
    write_workbook(tmp_path / "p.xlsx", Sheet1=[["prompt"], ["from the workbook"]])
    assert texts(load(tmp_path).train) == ["from the workbook"]
    (tmp_path / "p.csv").write_text("prompt\nfrom the table\n")
    assert texts(load(tmp_path).train) == ["from the table"]
