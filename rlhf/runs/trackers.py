"""Copies each metrics row, and some steps' answers, to TensorBoard and to Weights & Biases."""

import html
import importlib.util
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from rlhf.config.schema import LogConfig
from rlhf.config.sharing import shareable
from rlhf.core.errors import InputError, StorageError, first_line

_STEPS_BETWEEN_TABLES = 10


def check_trackers(config: LogConfig) -> None:
    if config.wandb_project and importlib.util.find_spec("wandb") is None:
        raise InputError(
            "log.wandb_project needs Weights & Biases. Install the extra with "
            "pip install 'guarded-rlhf[wandb]', or remove the setting."
        )


class Trackers:
    def __init__(self, config: LogConfig, run_dir: Path, settings: dict[str, Any], start_step: int) -> None:
        """`start_step` is the last step already done: 0 for a new run."""
        check_trackers(config)
        self._first_step = start_step + 1
        self._trackers: list[_TensorBoard | _WeightsAndBiases] = []
        if config.wandb_project:
            self._trackers.append(_WeightsAndBiases(config.wandb_project, run_dir, settings))
        if config.tensorboard:
            folder = Path(config.tensorboard_dir or run_dir / "tensorboard").expanduser()
            self._trackers.append(_TensorBoard(folder, start_step))

    def log(self, row: dict[str, Any], samples: Sequence[dict[str, Any]] = ()) -> None:
        scalars = {
            key: float(value) for key, value in row.items() if isinstance(value, Real) and key != "step"
        }
        for tracker in self._trackers:
            if samples and (row["step"] == self._first_step or row["step"] % _STEPS_BETWEEN_TABLES == 0):
                tracker.log_table(row["step"], *_as_table(samples))
            tracker.log(row["step"], scalars)

    def close(self) -> None:
        while self._trackers:
            self._trackers.pop().close()


def _as_table(samples: Sequence[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """A column of the data is text, since a table's column has one type."""
    rows = [
        {name: value for name, value in sample.items() if not isinstance(value, dict)}
        | {f"reward/{name}": score for name, score in sample.get("rewards", {}).items()}
        | {f"data/{name}": str(value) for name, value in sample.get("columns", {}).items()}
        for sample in samples
    ]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return columns, [[row.get(name) for name in columns] for row in rows]


class _TensorBoard:
    def __init__(self, folder: Path, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder = folder
        try:
            self._writer = SummaryWriter(str(folder), purge_step=start_step + 1 if start_step else None)
        except OSError as error:
            raise self._cannot_write(error) from None

    def log(self, step: int, scalars: dict[str, float]) -> None:
        # DeepSpeed-Chat also plots each loss summed over the step's updates.
        losses = scalars.keys() & {"actor_loss", "critic_loss"}
        sums = {f"{loss}_sum": scalars[loss] * scalars.get("updates", 1) for loss in losses}
        try:
            for name, value in (sums | scalars).items():
                self._writer.add_scalar(name, value, step)
            self._writer.flush()  # a killed run keeps its curves
        except OSError as error:
            raise self._cannot_write(error) from None

    def log_table(self, step: int, columns: list[str], rows: list[list[Any]]) -> None:
        """As HTML, within which TensorBoard reads no Markdown."""
        cells = [
            "".join(f"<td><pre>{html.escape(str(cell))}</pre></td>" for cell in row)
            for row in (columns, *rows)
        ]
        try:
            self._writer.add_text("samples", f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>", step)
        except OSError as error:
            raise self._cannot_write(error) from None

    def close(self) -> None:
        with suppress(OSError):  # every row was flushed, so log has already reported this
            self._writer.close()

    def _cannot_write(self, error: OSError) -> StorageError:
        return StorageError(
            f"Cannot write TensorBoard's files to {self._folder}: {error.strerror}. "
            "Set log.tensorboard_dir to a writable folder."
        )


class _WeightsAndBiases:
    def __init__(self, project: str, run_dir: Path, settings: dict[str, Any]) -> None:
        import wandb

        name, settings = run_dir.resolve().name, shareable(settings)
        try:
            self._run = wandb.init(project=project, name=name, dir=str(run_dir), config=settings)
        except wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start: {first_line(error)} "
                "Run `wandb login`, set WANDB_MODE=offline, or remove log.wandb_project."
            ) from None
        # Its own step counter cannot go back, and ours does after a rollback.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def log_table(self, step: int, columns: list[str], rows: list[list[Any]]) -> None:
        import wandb

        self._run.log({"step": step, "samples": wandb.Table(columns=list[Any](columns), data=rows)})

    def close(self) -> None:
        self._run.finish()
