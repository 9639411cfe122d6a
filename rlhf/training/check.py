"""Everything that can be known before step 1, with no update made and nothing written."""

import shutil
import time
from dataclasses import asdict
from typing import Any

import psutil
import torch

from rlhf.config import Config
from rlhf.engine.base import Learner, Placed
from rlhf.engine.start import plain_engine
from rlhf.errors import InputError
from rlhf.guards.findings import Finding
from rlhf.models.batch import read_spans
from rlhf.runs.folder import choose_folder
from rlhf.training.assembly import Loaded, load_models
from rlhf.training.baseline import Baseline, measure_baseline
from rlhf.training.observer import Observer
from rlhf.training.probe import Probe
from rlhf.training.rollouts import Stream, roll_out, score
from rlhf.training.trainer import seed_user_code, total_steps

_JUNK_PAIRS = 32
_GB = 1e9
_ACTIVATION_BYTES = 80
"""For each token, layer and unit of width, in fp32."""


def check(config: Config, observer: Observer) -> dict[str, Any]:
    engine, corrections = plain_engine(config)
    for note in corrections:
        observer.note(note)
    loaded = load_models(config, engine, observer)
    parts, probe = loaded.parts, Probe(loaded.parts)
    seed_user_code(config.seed, 0, 0)
    baseline, _, profile = measure_baseline(parts, probe, _JUNK_PAIRS)
    findings = probe.verdict(0, {"actor": loaded.actor, "critic": loaded.critic}).findings
    findings = [*findings, *(profile.findings() if profile else [])]
    if baseline.calibration.mean is None:
        findings.append(Finding("non_finite", 0, "The reward gave no finite score to any answer. Fix it."))
    elif baseline.calibration.std is None:
        observer.note(
            "Every answer of the reference gets the same score: nothing is learned until one differs."
        )
    seconds, sizes = _seconds_a_step(loaded, baseline), _gigabytes(loaded)
    _check_folder(config, sizes["checkpoint_gb"], observer)
    return {
        "findings": [asdict(finding) for finding in findings],
        "prompts": {
            "train": len(parts.prompts.train),
            "held_out": len(parts.prompts.held_out),
            "longest": parts.prompts.longest,
        },
        "device": str(engine.device),
        "dtype": str(engine.dtype).removeprefix("torch."),
        "reference": baseline.summary(),
        "reward": asdict(profile) if profile else None,
        "estimate": {
            **sizes,
            "step_seconds": seconds,
            "run_seconds": seconds * total_steps(parts),
        },
    }


def _check_folder(config: Config, checkpoint_gb: float, observer: Observer) -> None:
    """Notes and not errors, since the config may be about to be resumed, or run on another machine."""
    try:
        folder = choose_folder(config.output_dir, resume=False).absolute()
    except InputError as error:
        observer.note(str(error))
        return
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free / _GB
    needed = (config.checkpoint.keep + 3) * checkpoint_gb  # the last healthy, the best, and one being written
    if needed > free:
        observer.note(f"Checkpoints may take {needed:.0f} GB, and {folder} has {free:.0f} GB free.")


def _seconds_a_step(loaded: Loaded, baseline: Baseline) -> float:
    """A timed rollout, plus three times a timed forward pass of each learner for its update."""
    parts, config = loaded.parts, loaded.parts.config
    prompts = [parts.prompts.train[i % len(parts.prompts.train)] for i in range(config.train.batch_size)]
    start = time.perf_counter()
    rollout = roll_out(parts, parts.actor, prompts, baseline.distribution(parts), Stream.TRAINING, 0)
    score(parts, rollout)
    sampled = time.perf_counter()
    for model in (loaded.actor, loaded.critic):
        for answer in rollout.answers:
            read_spans(model, [answer.span])[0].sum().item()
    return sampled - start + 3 * config.ppo.epochs * (time.perf_counter() - sampled)


def _gigabytes(loaded: Loaded) -> dict[str, float]:
    """For one process. ZeRO divides the weights, gradients and optimizer among its ranks."""
    parts, engine = loaded.parts, loaded.parts.engine
    modules = {
        id(model.module): model
        for model in (loaded.actor, loaded.critic, parts.reference, *parts.reward.models)
    }
    weights = sum(map(_weight_bytes, modules.values()))
    states = sum(_trainable(model) * 4 * len(model.fields) for model in (loaded.actor, loaded.critic))
    shape = loaded.actor.module.transformer.config.get_text_config()
    sequence = parts.prompts.longest + parts.config.generation.max_answer_tokens
    tokens = max(sequence, min(loaded.actor.micro_batch_tokens, sequence * parts.config.train.batch_size))
    layers = 1 if parts.config.actor.gradient_checkpointing else shape.num_hidden_layers
    activations = tokens * layers * shape.hidden_size * _ACTIVATION_BYTES * engine.dtype.itemsize / 4
    logits = tokens * parts.config.generation.max_answer_tokens / sequence * parts.vocabulary.size * 16
    on_gpu = engine.device.type == "cuda"
    return {
        "memory_gb": (weights + states + activations + logits) / _GB,
        "device_memory_gb": (torch.cuda.mem_get_info()[1] if on_gpu else psutil.virtual_memory().total) / _GB,
        "checkpoint_gb": states / _GB,
    }


def _weight_bytes(model: Placed) -> int:
    return sum(weight.nbytes for weight in model.module.parameters())


def _trainable(model: Learner) -> int:
    return sum(shape.numel() for shape in model.shapes.values())
