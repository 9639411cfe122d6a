"""The detectors that read every step's numbers, by what follows from their findings."""

from collections.abc import Callable

from rlhf.core.findings import Finding
from rlhf.guards import step_detectors
from rlhf.guards.history import History

Detector = Callable[[History, int], list[Finding]]
"""From the latest steps, and the number of the last."""

STOP: list[Detector] = [step_detectors.never_scored, step_detectors.lasting_mismatch]
"""Faults that no rollback cures."""
ROLL_BACK: list[Detector] = [step_detectors.lasting_faults, step_detectors.diverging_critic]
"""Damage that more training will not undo."""
PROBE_AND_WARN: list[Detector] = [step_detectors.leaning_on_floor]
WARN: list[Detector] = [step_detectors.constant_reward, step_detectors.opposed_reward]
