"""From a path to a diagnosis."""

from pathlib import Path

from rlhf.report.diagnosis import Diagnosis

__all__ = ["Diagnosis", "diagnose"]


def diagnose(path: Path) -> Diagnosis:
    return Diagnosis(path, "rlhf run", [], [], degenerate=False, summary="The log has not been read.")
