"""The diagnosis as one self-contained HTML page."""

from html import escape
from pathlib import Path

from rlhf.report.diagnosis import Diagnosis


def write_page(diagnosis: Diagnosis, destination: Path) -> None:
    destination.write_text(f"<!doctype html><p>{escape(diagnosis.summary)}</p>", encoding="utf-8")
