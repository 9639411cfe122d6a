"""Builds a trainer that is ready for its next step, from scratch or from a checkpoint."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from rlhf.config import Config
from rlhf.data.pretrain import TextBlocks
from rlhf.engine.base import Engine, Learner
from rlhf.errors import InputError
from rlhf.guards.findings import Event
from rlhf.models import files
from rlhf.models.actor import LanguageModel, make_trainable
from rlhf.models.critic import calibrate_head, load_critic, shares_trunk
from rlhf.models.lora import share_frozen_weights
from rlhf.models.memory import GB, estimate_disk
from rlhf.runs.checkpoints import Checkpoints
from rlhf.training.baseline import Baseline, measure_baseline
from rlhf.training.observer import Observer
from rlhf.training.parts import Inputs, Parts, learner_options, load_parts, read_inputs
from rlhf.training.probe import Probe
from rlhf.training.recorder import Recorder
from rlhf.training.trainer import Trainer, seed_user_code
from rlhf.training.update import Updater

_QUICK_JUNK_PAIRS = 16


@dataclass(frozen=True)
class Loaded:
    parts: Parts
    actor: Learner
    critic: Learner
    critic_needs_calibration: bool
    pretraining: TextBlocks | None


def load_models(inputs: Inputs, engine: Engine, observer: Observer) -> Loaded:
    config, tokenizer, _ = inputs

    def place_actor(module: LanguageModel) -> Learner:
        make_trainable(module, config.actor)
        return engine.learner(module, config.actor, config.actor.ema_decay if config.actor.ema else None)

    parts = load_parts(inputs, engine, observer.note, place_actor)
    options = learner_options(config, engine, config.critic.lora_rank)
    module, needs_calibration = engine.ranks.together(lambda: load_critic(config, options))
    torch.manual_seed(config.seed)
    make_trainable(module, config.critic)
    if shares_trunk(config):
        share_frozen_weights(module.transformer, parts.actor.module.transformer.base_model)
    critic = engine.learner(module, config.critic)
    pretraining = None
    if config.pretrain.path:
        longest = config.data.max_prompt_tokens + config.generation.max_answer_tokens
        block = min(longest, files.context_length(parts.actor.module.transformer.config) or longest)
        pretraining = engine.ranks.together(
            lambda: TextBlocks(config.pretrain, tokenizer, block, config.seed)
        )
    return Loaded(parts, cast(Learner, parts.actor), critic, needs_calibration, pretraining)


def assemble(config: Config, engine: Engine, observer: Observer, folder: Path, resume: bool) -> Trainer:
    checkpoints = Checkpoints(folder, engine.ranks)
    step = checkpoints.newest_whole(observer.note) if resume else None
    state = None if step is None else checkpoints.state(step)
    if state:
        if "lora_rank" not in config.critic.model_fields_set:
            critic = config.critic.model_copy(update={"lora_rank": state["origin"]["critic.lora_rank"]})
            config = config.model_copy(update={"critic": critic})
        _refuse_changes(state["origin"], _settings_that_must_hold(config))
    elif resume:
        observer.note(f"{folder} has no checkpoint yet: starting from step 1.")

    inputs = engine.ranks.together(lambda: read_inputs(config, observer.note))
    engine.ranks.on_main(lambda: require_disk(inputs, folder))
    loaded = load_models(inputs, engine, observer)
    parts, probe = loaded.parts, Probe(loaded.parts)
    origin = _settings_that_must_hold(config) | _contents_that_must_hold(loaded)
    if state:
        _refuse_changes(state["origin"], origin)
        baseline, warnings = Baseline.from_state(state["baseline"]), list[Event]()
        if config.generation.min_answer_tokens is not None:
            baseline.floor = config.generation.min_answer_tokens
    else:
        baseline, warnings = _calibrate(loaded, probe, observer)

    updater = Updater(
        parts.config, engine, loaded.actor, loaded.critic, baseline.distribution(parts), loaded.pretraining
    )
    recorder = Recorder(folder, parts.config, engine.ranks, observer)
    trainer = Trainer(parts, updater, probe, baseline, recorder, checkpoints, origin)
    trainer.recorder.open(step or 0, state["log_sizes"] if state else {}, baseline.summary())
    if state and step is not None:
        trainer.resume(step, state)
    else:
        trainer.recorder.decisions(warnings)
        trainer.save(verified=trainer.verdict().verified)
    return trainer


def require_disk(inputs: Inputs, folder: Path) -> None:
    """Refuse a run whose checkpoints and exports will not fit. What a resumed one holds gets replaced."""
    config, train, folder = inputs.config, inputs.config.train, folder.absolute()
    steps = train.steps
    if train.data_passes:
        steps = math.ceil(train.data_passes * len(inputs.prompts.train) / train.batch_size)
    steps = min(steps, train.stop_after or steps)
    evaluations = (steps - 1) // config.eval.every if config.eval.every and config.eval.answers else 0
    saves = (
        max(math.ceil(steps / config.checkpoint.every), evaluations + 1) + 1 / 3
    )  # step 0 is weights alone
    kept = min(saves, config.checkpoint.keep + 3)  # the last healthy, the best, and one being written
    checkpoint, exports, best = estimate_disk(config)
    needed = kept * checkpoint + exports + best * bool(evaluations)
    needed -= sum(path.stat().st_size for path in folder.rglob("*.safetensors")) / GB
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free / GB
    if needed > free:
        raise InputError(
            f"Checkpoints ({checkpoint:.1f} GB each) and exports need {needed:.1f} GB, and {folder} has "
            f"{free:.1f} GB free. Choose an output_dir on a larger disk, lower checkpoint.keep, "
            "or set actor.lora_rank."
        )


def _calibrate(loaded: Loaded, probe: Probe, observer: Observer) -> tuple[Baseline, list[Event]]:
    config, ranks = loaded.parts.config, loaded.parts.engine.ranks
    observer.note("Calibrating on the reference's answers")
    seed_user_code(config.seed, 0, ranks.rank)
    baseline, rollout, profile = measure_baseline(loaded.parts, probe, _QUICK_JUNK_PAIRS)
    if loaded.critic_needs_calibration and config.reward.calibrate:
        calibrate_head(loaded.critic, [answer.span for answer in rollout.answers], ranks)
    findings = profile.findings() if profile else []
    return baseline, [Event(finding.step, finding.kind, "warn", finding.message) for finding in findings]


def _settings_that_must_hold(config: Config) -> dict[str, Any]:
    """A checkpoint's weights and calibration mean nothing under other values of these."""
    rewards = [
        source.model_dump(
            include={"model", "function", "label", "weight", "text", "append_eos", "max_tokens"}
        )
        for source in config.reward.sources
    ]
    for reward in rewards:
        # A function may move or be mended, and a service may come back at another address.
        reward["function"] = reward["function"] and reward["function"].rpartition(":")[2]
    return {
        "seed": config.seed,
        "actor.ema": config.actor.ema,
        "reference.model": config.reference.model,
        "reward": rewards,
        "reward.weight": config.reward.weight,
        "reward.calibrate": config.reward.calibrate,
        **{
            f"{owner}.{key}": getattr(settings, key)
            for owner, settings in (("actor", config.actor), ("critic", config.critic))
            for key in ("model", "lora_rank", "lora_modules")
        },
    }


def _contents_that_must_hold(loaded: Loaded) -> dict[str, Any]:
    """The same path may hold other weights by now. Loaded in another type, they cannot be compared."""
    parts = loaded.parts
    models = {"actor.model": parts.actor, "reference.model": parts.reference}
    models |= {f"reward model {number}": model for number, model in enumerate(parts.reward.models, 1)}
    models["critic.model"] = loaded.critic
    prints = {name: model.module.fingerprint for name, model in models.items()}
    weights = {f"the weights of {name} (as {found.dtype})": found.crc32 for name, found in prints.items()}
    return {"the prompts (data)": parts.prompts.fingerprint, **weights}


def _refuse_changes(saved: dict[str, Any], now: dict[str, Any]) -> None:
    for name, value in now.items():
        if saved.get(name, value) != value:
            raise InputError(
                f"Cannot resume: {name} changed from {saved[name]!r} to {value!r}. "
                "Put it back, or start a new run in another output_dir."
            )
