"""`rlhf export`: a run's model, or one of its checkpoints, as a folder to publish or to serve."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import torch

from rlhf.config import Config
from rlhf.config.schema import ReferenceConfig
from rlhf.config.yaml_file import Overrides, by_key
from rlhf.core.errors import InputError
from rlhf.engine.base import Learner
from rlhf.engine.ranks import Ranks
from rlhf.engine.start import DTYPES, plain_engine
from rlhf.guards.limits import Verdict
from rlhf.judge.judge import Judge
from rlhf.loop.observer import Observer
from rlhf.models import files
from rlhf.models.four_bit import four_bit_layers
from rlhf.models.quantization import LOW_RANK_FILE
from rlhf.reports.card import model_card
from rlhf.reports.diagnose import diagnose
from rlhf.reports.outcome import weights_of_step
from rlhf.reports.verdict import verdict_of
from rlhf.rollout.content import Vocabulary
from rlhf.runs.export import NO_ADAPTER_FILE, export, export_adapter
from rlhf.runs.storage import draft_of, filling_folder, is_empty
from rlhf.runs.tensor_files import CHUNK_ELEMENTS, TensorFiles
from rlhf.tasks.rl import origin
from rlhf.tasks.rl.parts import load_sampler
from rlhf.tasks.stored_run import StoredRun
from rlhf.tasks.supervised.setting_up import read_task

_Judged = tuple[Learner, Vocabulary, dict[str, Any]]


def hand_over(
    run: StoredRun, folder: Path, adapter: bool, dtype: str, overrides: Overrides, observer: Observer
) -> dict[str, Any]:
    """Returns the verdict that the model card gives. A checkpoint is judged for it now."""
    folder, changes = folder.expanduser().absolute(), by_key(overrides)
    config = run.config(changes)
    if dtype not in DTYPES:
        raise InputError(f"dtype is one of {', '.join(DTYPES)}, not {dtype!r}.")
    if folder.exists() and not (folder.is_dir() and is_empty(folder)):
        raise InputError(f"{folder} is not an empty folder, and is never overwritten. Choose another.")
    if adapter and not run.settings["actor"].get("lora_rank"):
        raise InputError(f"{run.path} trained every weight, so it has no adapter. Leave --adapter out.")
    with filling_folder(folder) as draft:
        if run.has_checkpoint_to_load:
            judged = _measured_checkpoint if config.task == "sft" else _judged_checkpoint
            actor, vocabulary, outcome = judged(run, config, observer)
            if not outcome["findings"] and run.result.get("exported") == weights_of_step(run.shown_step):
                outcome = _outcome_of_run(run)  # which has measured these very weights, by the reward too
            (export_adapter if adapter else export)(actor, vocabulary, draft, Ranks())
            in_4_bits = bool(four_bit_layers(actor.module))
        else:
            in_4_bits = (run.path / "actor" / LOW_RANK_FILE).is_file()
            outcome = _copy_export(run, draft, adapter)
            if adapter:
                _name_base(draft, config.actor.model if "actor.model" in changes else run.starting_model)
        if dtype != "fp32":
            _convert(draft, DTYPES[dtype])
        outcome = {"weights": weights_of_step(run.shown_step), "run_findings": []} | outcome
        outcome |= {"path": str(folder), "step": run.shown_step, "adapter": adapter, "dtype": dtype}
        card = model_card(folder.name, run.settings, outcome, in_4_bits)
        (draft / "README.md").write_text(card, encoding="utf-8")
    return outcome


def _copy_export(run: StoredRun, draft: Path, adapter: bool) -> dict[str, Any]:
    source = run.path / ("adapter" if adapter else "actor")
    if run.result.get("exported_step") is None:
        raise InputError(f"{run.path} has not ended, so actor/ has no verdict. Give --step, or let it end.")
    if adapter and (obstacle := run.path / NO_ADAPTER_FILE).is_file():
        raise InputError(f"{run.path} has no adapter/. {obstacle.read_text().strip()}")
    if not source.is_dir():
        raise InputError(
            f"{run.path} has stored no adapter/. Export the whole model; or, if the run is of an earlier "
            "release, name a checkpoint with --step."
        )
    shutil.copytree(source, draft, dirs_exist_ok=True)
    return _outcome_of_run(run)


def _name_base(adapter: Path, start: str) -> None:
    """Where it is now: it may have moved, by itself or with the run's folder."""
    path = adapter / "adapter_config.json"
    settings = json.loads(path.read_bytes())
    base = str(settings["base_model_name_or_path"])
    if Path(start).is_dir():
        base = files.adapter_base(start) or start
    elif origin.is_gone(base):
        base = start
    origin.require_model(base, "actor.model")
    settings["base_model_name_or_path"] = files.name_and_revision(base)[0]
    path.write_text(json.dumps(settings, indent=2))


def _outcome_of_run(run: StoredRun) -> dict[str, Any]:
    diagnosis, evaluation = diagnose(run.path), run.result.get("evaluation") or {}
    outcome: dict[str, Any] = {"findings": [], "warnings": run.result.get("warnings", [])}
    outcome |= {"evaluation": evaluation or None, "judge": evaluation.get("judge")}
    if weights := run.result.get("exported"):
        outcome["weights"] = weights
    if (run.path / "actor_degenerate").is_dir():  # the run's verdict is about that one
        return outcome | {"verdict": verdict_of(evaluation | outcome)}
    if run.result["status"] == "degenerate":
        outcome["findings"] = [{"kind": "degenerate", "step": run.shown_step, "message": diagnosis.summary}]
    own = {warning["kind"] for warning in outcome["warnings"]}
    earlier = [
        asdict(each) | {"message": f"During training, at step {each.step}: {each.message}"}
        for each in diagnosis.findings
        if each.kind not in own
    ]
    return outcome | {"verdict": diagnosis.verdict, "run_findings": earlier}


def _judged_checkpoint(run: StoredRun, config: Config, observer: Observer) -> _Judged:
    inputs, engine = run.start(config, observer.note)
    actor, sampler = load_sampler(inputs, engine, observer.note, trainable=True)
    run.restore(actor)
    observer.note(f"Judging step {run.step} on held-out prompts")
    prompts = inputs.prompts
    verdict = Judge(inputs.config, sampler, prompts.train, prompts.held_out).verdict(actor, run.shown_step)
    return cast(Learner, actor), sampler.vocabulary, _outcome(verdict, None)


def _measured_checkpoint(run: StoredRun, config: Config, observer: Observer) -> _Judged:
    """As its run did, by the loss: a fine-tuned model's answers are meant to differ from its base's."""
    config = config.model_copy(update={"reference": ReferenceConfig()})
    origin.require_models(config)
    task = read_task(config, plain_engine(config)[0], observer.note)
    task.load()
    task.begin(None)
    run.restore(task.learner)
    verdict = task.verdict(run.shown_step)
    return task.learner, task.vocabulary, _outcome(verdict, task.evaluate().report)


def _outcome(verdict: Verdict, evaluation: dict[str, Any] | None) -> dict[str, Any]:
    outcome = verdict.as_json() | {"evaluation": evaluation, "judge": verdict.reading}
    return outcome | {"verdict": verdict_of(outcome)}


def _convert(folder: Path, dtype: torch.dtype) -> None:
    name, size = str(dtype).removeprefix("torch."), 0
    for path in list(folder.glob("*.safetensors")):
        layout = {
            key: torch.empty_like(exact, dtype=dtype if exact.is_floating_point() else None, device="meta")
            for key, exact in files.read_tensors(path).items()
        }
        converted = TensorFiles({draft_of(path): layout})
        for key, like in layout.items():
            exact = files.read_tensor(path, key)
            for chunk in exact.flatten().split(CHUNK_ELEMENTS):
                if not chunk.to(like.dtype).isfinite().equal(chunk.isfinite()):
                    raise InputError(f"{key} has values too large for {name}. Export it as bf16 or fp32.")
            converted.put(key, exact)
            size += like.nbytes
        draft_of(path).replace(path)
    for path in (*folder.glob("config.json"), *folder.glob("*.safetensors.index.json")):
        document = json.loads(path.read_bytes())
        for part in (document, document.get("text_config", {}), document.get("metadata", {})):
            part |= {key: value for key, value in (("dtype", name), ("total_size", size)) if key in part}
        path.write_text(json.dumps(document, indent=2))
