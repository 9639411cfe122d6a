"""A run's folder, opened afterwards for the model that it exported or for one of its checkpoints."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError
from torch import Tensor

from rlhf.config import Config
from rlhf.config.paths import anchored
from rlhf.config.yaml_file import read_settings, with_overrides
from rlhf.core.errors import InputError
from rlhf.engine.base import WEIGHT, Engine, Learner, Placed
from rlhf.engine.ranks import Ranks
from rlhf.engine.start import plain_engine
from rlhf.models import files
from rlhf.models.lora import saved_name
from rlhf.runs.checkpoints import Checkpoints
from rlhf.runs.export import stored_adapter
from rlhf.runs.folder import read_result
from rlhf.tasks.inputs import Inputs, read_inputs
from rlhf.tasks.rl import origin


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
        self._adapter: Path | None = None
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
    def starting_model(self) -> str:
        return str(self.settings["actor"]["model"])

    @property
    def has_checkpoint_to_load(self) -> bool:
        return self.step is not None

    @property
    def needs_restoring(self) -> bool:
        """Whether the latest `config` names the starting model, to be loaded as trainable and restored."""
        return self.has_checkpoint_to_load or self._adapter is not None

    def config(self, overrides: dict[str, Any]) -> Config:
        """With the chosen model as the actor, and the one that the run started from as the reference.

        Under LoRA the two share one trunk, as they did in training, unless an override changes either.
        With a step, `actor.model` says where the starting model is now, and `restore` checks that it is.
        """
        settings = read_settings(self.path / "config.yaml")
        settings.pop("critic", None)  # it is never loaded, and may be gone
        actor, reference = (settings.setdefault(owner, {}) for owner in ("actor", "reference"))
        settings.setdefault("data", {}).setdefault("whole_rows", False)  # an older run had no such key
        if self.step is not None:
            actor["model"] = overrides.get("actor.model", actor.get("model"))
        settings["data"].setdefault("conventions", False)
        actor.setdefault("lora_tokens", [])
        reference["model"], actor["ema"] = reference.get("model") or actor.get("model"), False
        changes_a_model = any(key.partition(".")[0] in ("actor", "reference") for key in overrides)
        self._adapter = stored_adapter(self.path) if self.step is None and not changes_a_model else None
        if not self.needs_restoring:
            actor |= {"model": str(self.path / "actor"), "lora_rank": 0, "quantize": None}
        return anchored(with_overrides(settings, overrides), [Path.cwd(), self.path])

    def start(self, config: Config, note: Callable[[str], None]) -> tuple[Inputs, Engine]:
        # Without a step, actor.model would name another model to look at.
        origin.require_models(config, {"actor.model": "reference.model"} if self._adapter else {})
        inputs, engine = start_alone(config, note)
        origin.keep_compute_type(engine, config, self._latest_origin(), note)
        return inputs, engine

    def restore(self, actor: Placed) -> None:
        """Gives the checkpoint's weights, or the exported adapter, to an actor loaded as trainable."""
        if self.step is not None:
            self._restore_checkpoint(cast(Learner, actor), self.step)
        elif self._adapter:
            with files.loading(str(self._adapter.parent)):
                saved = files.read_tensors(self._adapter)
            names = {saved_name(name): name for name in cast(Learner, actor).shapes}
            weights = {names.get(key, key): tensor for key, tensor in saved.items()}
            fix = f"Put them back, or load the merged model with actor.model={self.path / 'actor'}."
            _write(cast(Learner, actor), weights, self._latest_origin(), "The adapter", fix)

    def _restore_checkpoint(self, actor: Learner, step: int) -> None:
        what = f"The checkpoint of step {step}"
        with suppress(OSError, SafetensorError):  # its files can go at any time
            if (weights := self._checkpoints.tensors(step, "actor", WEIGHT)) is not None:
                fix = "Put them back, or say where that model is with actor.model=PATH."
                return _write(actor, weights, self._checkpoints.state(step)["origin"], what, fix)
        if step in (kept := self._checkpoints.steps()):
            raise InputError(f"{what} in {self.path} is damaged. Choose another.")
        raise InputError(
            f"{what} in {self.path} was deleted while this command ran: a run that is still training keeps "
            f"only the newest checkpoint.keep. Give --step one of {', '.join(map(str, kept))}, or work on a "
            "copy of the run's folder."
        )

    def _latest_origin(self) -> dict[str, Any]:
        with suppress(IndexError, InputError, KeyError, OSError, ValueError):  # an export needs no checkpoint
            return dict(self._checkpoints.state(self._checkpoints.steps()[-1])["origin"])
        return {}


def _write(
    actor: Learner, weights: Mapping[str, Tensor], began_with: dict[str, Any], what: str, fix: str
) -> None:
    now = origin.of_weights({"actor.model": actor})
    is_same = all(began_with.get(name, digest) == digest for name, digest in now.items())
    if not is_same or weights.keys() != actor.shapes.keys():
        raise InputError(
            f"{what} does not fit {actor.module.location}: that model, or the LoRA settings, are not what "
            f"the run began with. {fix}"
        )
    for name, weight in weights.items():
        actor.write(name, WEIGHT, weight.to(actor.device))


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
