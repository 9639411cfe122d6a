"""How stored/tightened was made: release 057eb41 was interrupted two steps after it had tightened.

    PYTHONPATH=CHECKOUT_OF_057eb41 python tests/release/stored_tightening.py

It uses the models of stored_runs.py, and is stored in the same way.
"""

import json
import shutil
import tempfile
from pathlib import Path

import yaml
from stored_runs import STORED, python, rows, unpack

SETTINGS = {
    "output_dir": "tightened",
    "seed": 1,
    "actor": {"model": "stored/actor", "learning_rate": 0.05},
    "reward": {"model": "stored/reward"},
    "data": {"path": "prompts.txt", "max_prompt_tokens": 8},
    "generation": {"max_answer_tokens": 10, "min_answer_tokens": 2},
    "train": {"steps": 60, "batch_size": 8, "warmup_steps": 2},
    "kl": {"coefficient": 0.01, "target": None},
    "guards": {"probe_answers": 32, "probe_every": 4},
    "checkpoint": {"keep": 1},
    "eval": {"answers": 8},
    "log": {"samples": 1},
}
_TRAIN = """
import rlhf, signal
tight = []
def interrupt(row):
    tight.extend([row["step"]] * row["tightness"])
    if len(tight) == 3:
        signal.raise_signal(signal.SIGINT)
rlhf.train("new.yaml", callbacks=[interrupt])
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, run = unpack(Path(scratch).resolve()), STORED / "tightened"
        (folder / "new.yaml").write_text(yaml.safe_dump(SETTINGS))
        python(folder, "-c", _TRAIN).check_returncode()
        shutil.copytree(folder / run.name, run, ignore=shutil.ignore_patterns("report.html", ".lock"))
        for name in ("config.yaml", "result.json"):
            (run / name).write_text((run / name).read_text().replace(f"{folder}/", ""))
        python(folder, "-m", "rlhf", "train", "tightened/config.yaml", "--resume")
        following = rows(folder / run.name, "metrics")[len(rows(run, "metrics"))]
        (STORED / "expected" / "tightened.json").write_text(json.dumps(following) + "\n")
