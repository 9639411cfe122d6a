"""A run's folder, opened afterwards for the model that it exported or for one of its checkpoints."""

import re
from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, cast

from rlhf.config import Config
from rlhf.config.paths import anchored
from rlhf.config.yaml_file import read_settings, with_overrides
from rlhf.core.errors import InputError
from rlhf.engine.base import WEIGHT, Engine, Learner, Placed
from rlhf.engine.ranks import Ranks
from rlhf.engine.start import plain_engine
from rlhf.runs.checkpoints import Checkpoints
from rlhf.runs.folder import read_result
from rlhf.tasks.rl import origin
from rlhf.tasks.rl.inputs import Inputs, read_inputs


class StoredRun:
    def __init__(self, path: str | PathLike[str], step: int | None = None) -> None:
        """`path` may also be a checkpoint's own folder."""
        self.path, self.step = Path(path).expanduser(), step
        if self.path.parent.name == "checkpoints" and (named := re.fullmatch(r"step-(\d+)", self.path.name)):
            self.path, self.step = self.path.parent.parent, int(named[1]) if step is None else step
        if not (self.path / "config.yaml").is_file():
            raise InputError(f"{self.path} holds no config.yaml. Give the folder of a run.")
        self.settings = read_settings(self.path / "config.yaml")
        if self.settings.get("task") == "reward":
            raise InputError(
                f"{self.path} trained a reward model, which gives no answers. Its reward/ is a plain Hugging "
                "Face folder already, and `rlhf report` shows its accuracy."
            )
        self.result = read_result(self.path / "result.json")
        self._checkpoints = Checkpoints(self.path, Ranks())
        kept = self._checkpoints.steps()
        choices = f"Give --step one of its checkpoints: {', '.join(map(str, kept)) or 'none'}."
        if self.step is None and not (self.path / "actor").is_dir():
            raise InputError(f"{self.path} has not exported an actor/ yet. {choices}")
        if self.step is not None and self.step not in kept:
            raise InputError(f"{self.path} has no checkpoint of step {self.step}. {choices}")

    @property
    def shown_step(self) -> int:
        return (self.result.get("exported_step") or 0) if self.step is None else self.step

    @property
    def has_checkpoint_to_load(self) -> bool:
        return self.step is not None

    def config(self, overrides: dict[str, Any]) -> Config:
        """With the chosen model as the actor, and the one that the run started from as the reference."""
        if "actor.model" in overrides and self.step is not None:
            raise InputError("actor.model and --step each name the model to look at. Give one of them.")
        settings = read_settings(self.path / "config.yaml")
        settings.pop("critic", None)  # it is never loaded, and may be gone
        actor, reference = (settings.setdefault(owner, {}) for owner in ("actor", "reference"))
        settings.setdefault("data", {}).setdefault("whole_rows", False)  # an older run had no such key
        reference["model"], actor["ema"] = reference.get("model") or actor.get("model"), False
        if self.step is None:
            actor |= {"model": str(self.path / "actor"), "lora_rank": 0}
        return anchored(with_overrides(settings, overrides), [Path.cwd(), self.path])

    def start(self, config: Config, note: Callable[[str], None]) -> tuple[Inputs, Engine]:
        inputs, engine = start_alone(config, note)
        with suppress(IndexError, InputError, KeyError, OSError, ValueError):  # an export needs no checkpoint
            stored = self._checkpoints.state(self._checkpoints.steps()[-1])["origin"]
            origin.keep_compute_type(engine, config, stored, note)
        return inputs, engine

    def restore(self, actor: Placed) -> None:
        """Gives the checkpoint's weights to an actor that was loaded as trainable."""
        if self.step is None:
            return
        if (weights := self._checkpoints.tensors(self.step, "actor", WEIGHT)) is None:
            raise InputError(f"The checkpoint of step {self.step} in {self.path} is damaged. Choose another.")
        began_with = self._checkpoints.state(self.step)["origin"]
        learner, now = cast(Learner, actor), origin.of_weights({"actor.model": actor})
        is_same = all(began_with.get(name, digest) == digest for name, digest in now.items())
        if not is_same or weights.keys() != learner.shapes.keys():
            raise InputError(
                f"The checkpoint of step {self.step} does not fit {began_with['actor.model']}: that model, "
                "or the LoRA settings, are no longer what the run began with. Put them back."
            )
        for name, weight in weights.items():
            learner.write(name, WEIGHT, weight.to(learner.device))


def start_alone(config: Config, note: Callable[[str], None]) -> tuple[Inputs, Engine]:
    """For the work that takes one process, whatever the run took."""
    engine, notes = plain_engine(config)
    for line in notes:
        note(line)
    return read_inputs(config, note), engine


def whole_of(data: Any) -> dict[str, Any]:
    """The overrides that put all of these prompts in place of a run's own."""
    unset = ("name", "split", "encoding", "held_out_path", "shares", "deepspeed_chat_split")
    return {"data.path": data, "data.held_out": 0} | {f"data.{key}": None for key in unset}
