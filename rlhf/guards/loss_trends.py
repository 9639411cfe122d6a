"""What the course of a supervised loss gives away, whichever trainer logged it."""

import math

from rlhf.core.findings import Kind
from rlhf.guards.loss_watch import NEAR_ZERO
from rlhf.guards.series import SHORT
from rlhf.guards.trends import NO_GRADIENT, Detector, Figures, Settings, lacks_gradient


def risen_loss(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    """The loss has doubled or risen by 1.5, and by at least 0.5: a small loss doubles by chance.

    A short stretch has to lie twice as far, since batches that are sorted by length make a loss swing.
    """
    fit = figures["fit"]
    # The best short stretch is left out, since it may be a few easy batches.
    for earlier, latest in fit.changes(fit.start() + fit.best()[1:]):
        then, now = _loss(earlier.mean), _loss(max(fit.latest[-latest.count :]))
        if now - then > max(0.5, min(then, 1.5)) * (2 if latest.count == SHORT else 1):
            return "loss_spike", (
                f"The loss has risen from {then:.3g} and stayed above {now:.3g}. Likely cause: too high a "
                f"learning rate, or a corrupt stretch of data. Lower {names.learning_rate}, and go on from "
                "before the rise."
            )
    return None


def no_gradient(figures: Figures, names: Settings) -> tuple[Kind, str] | None:
    fit, rows = figures["fit"], 2 * SHORT
    if fit.count < rows or not lacks_gradient(figures["grad_norm"], rows, fit):
        return None
    if (loss := _loss(max(fit.latest[-rows:]))) < NEAR_ZERO:
        return None
    return "not_learning", f"The gradient norm stays at 0.0 while the loss is above {loss:.3g}. {NO_GRADIENT}"


SUPERVISED: tuple[Detector, ...] = (risen_loss, no_gradient)


def _loss(fit: float) -> float:
    return math.expm1(-fit)
