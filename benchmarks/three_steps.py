"""DeepSpeed-Chat's three steps on two ZeRO-3 ranks: left alone, and with SIGKILL and --resume in each.

python -m benchmarks.three_steps MODEL PAIRS.jsonl FOLDER
"""

import argparse
import os
import subprocess
import time
from pathlib import Path

import psutil
from safetensors.torch import load_file

LAUNCH = Path(__file__).parent.parent / "launch"
STEPS, KILLED_AFTER = 12, 5


def command(step: int, model: Path, pairs: Path, folder: Path) -> list[str]:
    flags = f"--data_split 2,4,4 --seed 1234 --num_warmup_steps 0 train.steps={STEPS} checkpoint.every=4"
    if step < 3:
        flags += " --zero_stage 3 --per_device_train_batch_size 2 --max_seq_len 96 --learning_rate 5e-4"
        models = {"model_name_or_path": model}
    else:
        flags += " --actor_zero_stage 3 --critic_zero_stage 3 --per_device_generation_batch_size 2"
        flags += " --max_prompt_seq_len 64 --max_answer_seq_len 24 guards.probe_answers=16"
        models = {"actor_model_name_or_path": folder / "1", "critic_model_name_or_path": folder / "2"}
    paths = models | {"data_path": pairs, "output_dir": folder / str(step)}
    script = LAUNCH / ("main.py" if step == 3 else f"step{step}.py")
    launcher = ["deepspeed", "--master_addr", "127.0.0.1", "--master_port", "29612", "--num_gpus", "2"]
    return [
        *launcher,
        str(script),
        *flags.split(),
        "eval.answers=8",
        *(f"--{k}={v}" for k, v in paths.items()),
    ]


def run_until_killed(arguments: list[str], metrics: Path) -> int:
    """Returns the steps that were logged."""
    launcher = psutil.Popen(arguments)
    while (steps := metrics.read_text().count("\n") if metrics.exists() else 0) < KILLED_AFTER:
        if launcher.poll() is not None:
            raise SystemExit("The run ended before it could be killed.")
        time.sleep(0.02)
    processes = [*reversed(launcher.children(recursive=True)), launcher]
    for process in processes:
        process.kill()
    psutil.wait_procs(processes, timeout=10)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "pairs", "folder"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    folders = whole, killed = given.folder / "whole", given.folder / "killed"
    for step, export in enumerate(("actor", "reward", "actor"), 1):
        subprocess.run(command(step, given.model, given.pairs, whole), check=True)
        arguments = command(step, given.model, given.pairs, killed)
        steps = run_until_killed(arguments, killed / str(step) / "metrics.jsonl")
        subprocess.run([*arguments, "--resume"], check=True)
        one, other = (load_file(folder / str(step) / export / "model.safetensors") for folder in folders)
        gap = max(float((one[name] - other[name]).abs().max()) for name in one)
        print(
            f"Step {step}, killed after {steps} of {STEPS} steps: the weights differ by {gap:g}", flush=True
        )


if __name__ == "__main__":
    main()
