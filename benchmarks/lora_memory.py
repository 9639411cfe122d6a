"""Peak memory of a LoRA run on a random model of 1.1 billion weights, of its export and of later commands.

    python -m benchmarks.lora_memory FOLDER [--stored bf16] [key.path=value ...]

Linux only. FOLDER needs 10 GB. The figures are resident memory, the process and mapped files included.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

GB = 1e9
WORDS = "red green blue black white pink grey brown".split()  # noqa: SIM905
SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "vocab_size": 32000}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 4}  # TinyLlama's
CONTEXT = 6
"""So short that the judge's greedy answers cannot run on."""


def memory(field: str = "VmHWM") -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / GB


def build(folder: Path, stored: str) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from rlhf.engine.start import DTYPES
    from rlhf.toy.tiny import EOS, train_tokenizer

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SHAPE, max_position_embeddings=CONTEXT, eos_token_id=EOS))
    torch.manual_seed(0)
    for weight in model.to(DTYPES[stored]).to_empty(device="cpu").parameters():
        weight.data.copy_(torch.empty(weight.shape).uniform_(-0.03, 0.03) + (weight.ndim == 1))
    model.save_pretrained(folder)
    train_tokenizer(WORDS, 400).save_pretrained(folder)


def length(completions: list[str]) -> list[float]:
    return [float(len(answer)) for answer in completions]


def train(folder: Path, model: Path, overrides: list[str]) -> dict[str, float]:
    import rlhf
    from rlhf.tasks.rl.task import RLTask

    export, figures = RLTask.export, {}

    def measured(task: RLTask, learner: str, to: Path) -> None:
        figures.update({"training": memory(), "held before the export": memory("VmRSS")})
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        export(task, learner, to)
        figures["the run's export"] = memory()

    RLTask.export = measured
    config = rlhf.Config(
        output_dir=folder / "run",
        algorithm="grpo",
        group={"size": 2},
        actor={"model": model, "lora_rank": 16, "learning_rate": 1e-4},
        reward={"function": f"{__file__}:length"},
        data={"path": [{"prompt": word} for word in WORDS], "held_out": 0.25},
        generation={"max_answer_tokens": CONTEXT - 4, "min_answer_tokens": 0},
        train={"steps": 1, "batch_size": 2, "warmup_steps": 0},
        guards={"enabled": False, "probe_answers": 2},
        eval={"answers": 2},
    )
    rlhf.train(config, overrides=overrides)
    return figures


def measure(part: str, folder: Path, model: Path, stored: str, overrides: list[str]) -> dict[str, float]:
    import rlhf

    if part == "build":
        build(model, stored)
        return {}
    if part == "train":
        return train(folder, model, overrides)
    if part == "eval":
        rlhf.eval(folder / "run", answers=2)
        return {"rlhf eval": memory()}
    rlhf.export(folder / "run", folder / "out", dtype="bf16")
    return {"rlhf export --dtype bf16": memory()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--stored", choices=("bf16", "fp32"), default="bf16", help="the base's type on disk")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    given = parser.parse_intermixed_args()
    folder = given.folder.absolute()
    model = folder / f"base-{given.stored}"
    if given.part:
        print(json.dumps(measure(given.part, folder, model, given.stored, given.overrides)))
        return
    for old in ("run", "out"):
        shutil.rmtree(folder / old, ignore_errors=True)
    figures: dict[str, float] = {}
    for part in ["build"] * (not model.exists()) + [
        "train",
        "eval",
        "export",
    ]:  # each in a process of its own
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--part", part]
        said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        figures |= json.loads(said.splitlines()[-1])
    on_disk = sum(path.stat().st_size for path in model.glob("*.safetensors")) / GB
    for name, size in ({"the base on disk": on_disk} | figures).items():
        print(f"{name:26} {size:6.2f} GB {size / on_disk:5.2f}×")


if __name__ == "__main__":
    main()
