"""Raw scores to a training signal. Plain floats: fp32 would lose a small spread on a large offset."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

_LINEAR_RANGE = 5.0


@dataclass
class Calibration:
    mean: float | None = None
    std: float | None = None
    """None until two scores have differed, as with a reward that the reference never earns."""

    def observe(self, scores: Sequence[float]) -> None:
        """Settle what is still unknown. Once both are known, nothing changes."""
        finite = [score for score in scores if math.isfinite(score)]
        if not finite or self.std is not None:
            return
        if self.mean is None:
            self.mean, spread = fmean(finite), pstdev(finite)
        else:
            spread = max(abs(score - self.mean) for score in finite)
        if spread > 1e-12 * abs(self.mean):
            self.std = spread

    def __call__(self, score: float) -> float:
        if not math.isfinite(score):
            return math.nan
        return 0.0 if self.mean is None or self.std is None else (score - self.mean) / self.std


def limit(signal: float, clip: float | None) -> float:
    """Without a clip, outliers are compressed and keep their order, so some signal is always left."""
    size = abs(signal)
    if clip is not None and size > clip:
        return math.copysign(clip, signal)
    if clip is None and size > _LINEAR_RANGE:
        return math.copysign(_LINEAR_RANGE + math.log1p(min(size, 1e6) - _LINEAR_RANGE), signal)
    return signal


def demote(signals: Sequence[float], degenerate: Sequence[bool], penalty: float) -> list[float]:
    """Put each degenerate answer `penalty` below every real one, and below the reference's mean."""
    pairs = list(zip(signals, degenerate, strict=True))
    lowest = min([0.0, *(signal for signal, bad in pairs if not bad and math.isfinite(signal))])
    last = min([lowest, *filter(math.isfinite, signals)])  # for one that the reward gave no score
    return [(min(s, lowest) if math.isfinite(s) else last) - penalty if bad else s for s, bad in pairs]
