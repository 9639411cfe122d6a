"""A whole run's peak memory with 150,000 tokens and a tiny model, beside the estimate. For a CPU, on Linux.

python -m benchmarks.long_answers [--tokens 1024 4096] [key.path=value ...]

The model is random and almost never ends an answer, so all run to the limit. The run is one step of PPO on
two answers, with the calibration, the judge, the evaluation and the export.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from functools import wraps
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

import rlhf
from benchmarks.measuring import quieten, read_rows
from benchmarks.timing import in_fresh_process, peak_gigabytes
from rlhf.config import with_overrides
from rlhf.models.memory import estimate_memory
from rlhf.rollout import backend, sampler
from rlhf.tasks.rl.update import Updater

VOCABULARY, PROMPT_TOKENS = 150_000, 8


def write_model(folder: Path, vocabulary: int) -> None:
    words = ["</s>", *islice(map("".join, product(ascii_lowercase, repeat=4)), vocabulary - 1)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "</s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder / "model")
    shape = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(Qwen3Config(vocab_size=vocabulary, eos_token_id=0, **shape))
    model.save_pretrained(folder / "model")
    prompts = (" ".join(words[first : first + PROMPT_TOKENS]) for first in range(1, 41))
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))


def letter_e(completions: list[str]) -> list[float]:
    return [text.count("e") / max(1, len(text)) for text in completions]


def settings(folder: Path, tokens: int, overrides: list[str]) -> rlhf.Config:
    given = {
        "output_dir": str(folder / f"run-{tokens}"),
        "actor": {"model": str(folder / "model"), "learning_rate": 1e-5},
        "reward": {"function": f"{__file__}:letter_e"},
        "data": {"path": str(folder / "prompts.jsonl"), "max_prompt_tokens": PROMPT_TOKENS},
        "generation": {"max_answer_tokens": tokens},
        "train": {"steps": 1, "batch_size": 2},
        "guards": {"probe_answers": 2},
        "eval": {"answers": 2},
    }
    return with_overrides(given, overrides)


def measure(folder: Path, tokens: int, overrides: list[str]) -> dict[str, Any]:
    """Peaks are the kernel's high-water mark of resident memory, which is reset around each phase."""
    quieten()
    peaks: dict[str, float] = defaultdict(float)

    def note(phase: str) -> None:
        peaks[phase] = max(peaks[phase], peak_gigabytes())
        Path("/proc/self/clear_refs").write_text("5")

    def watch(owner: Any, name: str, phase: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            note("the rest")
            result = original(*args, **kwargs)
            note(phase)
            return result

        setattr(owner, name, watched)

    watch(backend, "generate", "sampling")
    watch(sampler.Sampler, "replay_reference", "reference")
    watch(Updater, "update", "update")
    config, start = settings(folder, tokens, overrides), time.process_time()
    result = rlhf.train(config)
    note("the rest")
    if result.exported_step is None:
        raise RuntimeError(f"The run was cut short: {result.message}")
    return {
        "peaks": dict(peaks),
        "seconds": time.process_time() - start,
        "row": read_rows(Path(config.output_dir) / "metrics.jsonl")[0],
        "estimate": estimate_memory(config, torch.float32, "cpu", 1, PROMPT_TOKENS).peak_gb,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096])
    arguments = parser.parse_intermixed_args()
    quieten()
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write_model(small, 1000)
        write_model(large, VOCABULARY)
        bare = max(in_fresh_process(measure, small, 8, [])["peaks"].values())
        print(f"The bare process, as the same run with 1,000 tokens and answers of 8: {bare:.2f} GB")
        for tokens in arguments.tokens:
            found = in_fresh_process(measure, large, tokens, arguments.overrides)
            peak, estimate = max(found["peaks"].values()), found["estimate"]
            print(
                f"Answers of {tokens:,} tokens: peak {peak:.2f} GB, {peak - bare:.3f} over the bare process; "
                f"estimate {estimate:.3f} GB ({estimate / (peak - bare) - 1:+.0%}); {found['seconds']:.0f} s"
            )
            print("  " + ", ".join(f"{phase} {gb:.2f}" for phase, gb in found["peaks"].items()))
            print(
                f"  cut off at the limit: {found['row']['cutoff_share']:.0%} of the step's answers",
                flush=True,
            )


if __name__ == "__main__":
    main()
