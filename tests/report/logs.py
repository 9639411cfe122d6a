"""Made-up logs, in each trainer's format."""

import json
import random

from rlhf.reports.diagnose import diagnose

REFERENCE = {
    "floor": 8,
    "reward": 0.0,
    "reward_std": 1.0,
    "answer_tokens": 40.0,
    "empty_share": 0.02,
    "cutoff_share": 0.1,
    "distinct_share": 0.9,
}


def seen(diagnosis):
    return [(finding.kind, finding.step) for finding in diagnosis.findings]


def kinds(diagnosis):
    return [finding.kind for finding in diagnosis.findings]


def diagnose_text(folder, text, encoding="utf-8", name="train.log"):
    (folder / name).write_bytes(text.encode(encoding))
    return diagnose(folder / name)


def metrics(count, changes=lambda step: {}):
    """A healthy run in the minimal columns, but for `changes(step)`."""
    noise = random.Random(0)
    return [
        {
            "step": step,
            "reward": step / count + noise.gauss(0, 0.3),
            "kl": 5 * step / count + noise.random(),
            "logprob_mismatch": 0.0,
            "answer_tokens": noise.gauss(40, 6),
            "empty_share": 0.125 * (noise.random() < 0.15),
            "actor_loss": 0.0,
            "critic_loss": noise.expovariate(2),
        }
        | changes(step)
        for step in range(1, count + 1)
    ]


def collapsed(start, end=10**9):
    return lambda step: {"answer_tokens": 0.2, "empty_share": 0.9} if start <= step <= end else {}


def event(step, action, kind="eos_collapse", message=None):
    return {"step": step, "kind": kind, "action": action, "message": message or f"{action} at {step}."}


def write_run(folder, rows, *, events=None, samples=None, status=None, message=""):
    """With `events`, a whole run's folder; without, only its metrics."""
    for name, records in {"metrics": rows, "events": events, "samples": samples}.items():
        if records is not None:
            (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    if events is not None:
        (folder / "config.yaml").write_text("kl: {target: 6.0}\n")
        (folder / "reference.json").write_text(json.dumps(REFERENCE))
    if status:
        result = {"status": status, "steps": len(rows), "exported_step": 50, "message": message}
        (folder / "result.json").write_text(json.dumps(result))
    return folder
