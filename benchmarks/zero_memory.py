"""What each ZeRO rank holds and writes: while it loads, over two runs in one process, and in a checkpoint.

deepspeed --num_gpus 2 --module benchmarks.zero_memory [STAGE]

Memory is the process's own, as Linux counts it: pages of a file, which a node's ranks share, are left out.
"""

import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import rlhf
from benchmarks.measuring import quieten
from benchmarks.shapes import write_prompts
from rlhf.config import with_overrides
from rlhf.engine.cpu.heap import return_freed_memory
from rlhf.engine.start import start_engine
from rlhf.models.actor import load_language_model
from rlhf.models.learners import learner_options

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WIDTH, _LAYERS = 512, 12


def own_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


@contextmanager
def watching() -> Iterator[list[int]]:
    readings, done = [own_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(own_bytes())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
        readings.append(own_bytes())


def write_model(folder: Path, width: int, layers: int) -> int:
    """In bf16, as models are published. Returns its number of weights."""
    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=8, tie_word_embeddings=True, **shape)
    )
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def length(completions: list[str]) -> list[int]:
    return [len(answer) for answer in completions]


def config_for(folder: Path, model: str, run: str, stage: int) -> rlhf.Config:
    settings = {
        "output_dir": str(folder / run),
        "algorithm": "grpo",
        "group": {"size": 2},
        "actor": {"model": str(folder / model), "zero_stage": stage, "learning_rate": 1e-6},
        "reward": {"function": f"{__file__}:length", "calibrate": False},
        "data": {"path": str(folder / "prompts.jsonl")},
        "generation": {"max_answer_tokens": 3, "min_answer_tokens": 0},
        "train": {"steps": 1, "batch_size": 2, "dtype": "fp32"},
        "guards": {"enabled": False, "probe_answers": 2},
        "eval": {"answers": 0},
    }
    return with_overrides(settings, [])


def main(stage: int) -> None:
    quieten()
    ranks = start_engine(config_for(Path(), "", "", stage))[0].ranks
    folder = Path(ranks.on_main(tempfile.mkdtemp))
    ranks.on_main(lambda: write_prompts([f"Say {number}" for number in range(40)], folder / "prompts.jsonl"))
    ranks.on_main(lambda: write_model(folder / "tiny", 16, 1))
    weights = ranks.on_main(lambda: write_model(folder / "model", _WIDTH, _LAYERS))
    rlhf.train(config_for(folder, "tiny", "warm-up", stage), progress=False)  # the libraries' one-off costs
    return_freed_memory()
    base = own_bytes()

    def report(what: str, amount: float) -> None:
        each = ", ".join(f"{value / weights:.2f}" for value in ranks.gather(amount))
        if ranks.is_main:
            print(f"{what}: {each} bytes a weight", flush=True)

    config = config_for(folder, "model", "", stage)
    options = learner_options(config, start_engine(config)[0], "actor")
    with watching() as readings:
        model = load_language_model(config.actor.model, options)
    report(f"Loading {weights / 1e6:.0f} million weights", max(readings) - base)
    del model
    for run in ("first", "second"):
        return_freed_memory()
        with watching() as readings:
            rlhf.train(config_for(folder, "model", run, stage), progress=False)
        report(f"Peak of the {run} run", max(readings) - base)
        report("Left after it", readings[-1] - base)
    files = (folder / "second" / "checkpoints" / "step-000001").glob(f"*-rank{ranks.rank}.safetensors")
    report("Written into a checkpoint", sum(path.stat().st_size for path in files))
    ranks.on_main(lambda: shutil.rmtree(folder))


if __name__ == "__main__":
    numbers = [argument for argument in sys.argv[1:] if argument.isdigit()]  # the launcher adds --local_rank
    main(int(numbers[0]) if numbers else 3)
