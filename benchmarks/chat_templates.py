"""Our prompt tokens beside those of TRL's data preparation, under the chat templates that TRL ships.

    python benchmarks/chat_templates.py [TEMPLATE ...]

Needs trl 1.20. One real tokenizer serves every template, with that family's special tokens added.
"""

import argparse
import json
import re
import sys
import tempfile
from copy import deepcopy
from pathlib import Path

import trl
from transformers import AutoTokenizer
from trl.data_utils import apply_chat_template

from rlhf.config.data import DataConfig
from rlhf.core.errors import InputError
from rlhf.data.prompts import load_prompts
from rlhf.data.template import Template

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = "llama3 llama3_1 llama3_2 qwen2_5 qwen3 qwen3_5_think gemma gemma3 gemma4 mistral mistral_v3"
TEMPLATES += " mistral_medium_3_5 smollm2 phi3 gptoss glm4moe"
SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


ASK = said("user", "Will it rain in Oslo?")
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "rain", "description": "Forecast", "parameters": CITY}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "rain", "arguments": {"city": "Oslo"}}}
CALLED = [
    said("assistant", "", tool_calls=[CALL]),
    said("tool", "4 mm", name="rain", tool_call_id="call00001"),
]
ROWS = {
    "plain": {"prompt": [ASK]},
    "multi-turn": {"prompt": [said("user", "Hello"), said("assistant", "Good day."), ASK]},
    "system": {"prompt": [said("system", "Be brief."), ASK]},
    "tools": {"prompt": [ASK], "tools": TOOLS},
    "tool call": {"prompt": [ASK, *CALLED], "tools": TOOLS},
    "prefilled": {"prompt": [ASK, said("assistant", "Let me see. <answer>")]},
    "option": {"prompt": [ASK], "chat_template_kwargs": {"enable_thinking": False}},
}


def with_template(tokenizer, name):
    tokenizer = deepcopy(tokenizer)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(SPECIAL.findall(tokenizer.chat_template), special_tokens=True)
    return tokenizer


def ours(row, tokenizer):
    """None where the template refuses the row."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rows.jsonl")).write_text(json.dumps(row))
        try:
            config = DataConfig(path=path, held_out=0, max_prompt_tokens=2048)
            return load_prompts(config, tokenizer, 0).train[0].tokens
        except InputError:
            return None


def theirs(row, tokenizer):
    try:
        text = apply_chat_template(deepcopy(row), tokenizer, tools=row.get("tools"))["prompt"]
    except Exception:  # a template may raise anything
        return None
    return tokenizer.encode(text, add_special_tokens=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="*", default=TEMPLATES.split())
    base, differences = AutoTokenizer.from_pretrained(TOKENIZER), 0
    print(f"trl {trl.__version__}\n| Template | {' | '.join(ROWS)} | given as text | Turn ends at |")
    for name in parser.parse_args().templates:
        tokenizer = with_template(base, name)
        pairs = [(ours(row, tokenizer), theirs(row, tokenizer)) for row in ROWS.values()]
        templated = pairs[0][1]
        pairs.append((ours({"prompt": tokenizer.decode(templated)}, tokenizer), templated))
        cells = ["DIFFERENT" if a != b else "equal" if a else "both refuse" for a, b in pairs]
        differences += cells.count("DIFFERENT")
        end = Template(tokenizer).turn_end()
        print(f"| {name} | {' | '.join(cells)} | {end and tokenizer.decode([end])} |")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main())
