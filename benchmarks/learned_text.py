"""What `rlhf sft` learns of each kind of row, under every chat template that TRL ships.

    python -m benchmarks.learned_text [--show] [TEMPLATE ...]

Needs trl 1.20. The tokenizer has a token for each byte, and for each tag in the template.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, PreTrainedTokenizerFast

from rlhf.config import with_overrides
from rlhf.core.errors import InputError
from rlhf.engine.start import plain_engine
from rlhf.tasks.supervised.fine_tuning import FineTuning

TAG = re.compile(r"<[|｜/]?[\w▁:]+[|｜]?>|\[/?[A-Z_]{4,}\]")


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


ASK, ANSWER, THOUGHT = said("user", "Will it rain?"), "Take a coat.", "Clouds gather."
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Rain", "parameters": CITY}}]
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "forecast", "arguments": {"city": "Oslo"}},
}
RESULT = said("tool", "4 mm", name="forecast", tool_call_id="call00001")
LAST = said("assistant", ANSWER)
ROWS = {
    "plain": ([ASK, LAST], [ANSWER]),
    "multi-turn": (
        [said("system", "Be brief."), said("user", "Greetings"), said("assistant", "Good day."), ASK, LAST],
        ["Good day.", ANSWER],
    ),
    "reasoning, inline": (
        [ASK, said("assistant", f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}")],
        [THOUGHT, ANSWER],
    ),
    "reasoning, in a field": ([ASK, LAST | {"reasoning_content": THOUGHT}], [THOUGHT, ANSWER]),
    "tool": ([ASK, said("assistant", "", tool_calls=[CALL]), RESULT, LAST], ["Oslo", ANSWER]),
}
"""Each conversation, with what has to be learned of it, in order."""


def tokenizer_for(template):
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(TAG.findall(template), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def shown(row, tokenizer, folder, options):
    (path := folder / "rows.jsonl").write_text(json.dumps(row))
    data = {"path": str(path), "held_out": 0, "template_options": options}
    data |= {"max_tokens": 20_000, "max_prompt_tokens": 20_000}
    config = with_overrides({"task": "sft", "actor": {"model": str(folder)}, "data": data})
    task = FineTuning(config, tokenizer, plain_engine(config)[0], print)
    return task.shown(task.data.train[0])


def fault(text, turns, wanted, tokenizer, options):
    """Found from the shown text and transformers' own rendering alone."""
    parts = re.findall("⟦(.*?)⟧", text, re.DOTALL)
    learned = "".join(parts)
    if [learned.count(each) for each in wanted] != [1] * len(wanted) or wanted != sorted(
        wanted, key=learned.find
    ):
        return "not once, in order"
    given = [turn["content"] for turn in turns if turn["role"] in ("user", "tool")]
    if any(each in learned or each not in text for each in given):
        return "a question or a result is learned, or not read"
    tags = re.findall("</?think>", text.rpartition(ASK["content"])[2].replace("⟦", "").replace("⟧", ""))
    if tags[-1:] == ["<think>"] or any(tags[at : at + 2] == ["<think>"] * 2 for at in range(len(tags))):
        return "reasoning is opened twice, or never closed"
    ends = [at + 1 for at, turn in enumerate(turns) if turn["role"] == "assistant"]
    for part, end in zip(parts, ends, strict=True):
        last = max((each for each in wanted if each in part), key=part.find)
        ending = "".join(part[part.find(last) :].split())
        wholes = (turns[:end], [*turns, said("user", "Thanks")])
        rendered = (tokenizer.apply_chat_template(whole, tokenize=False, **options) for whole in wholes)
        if not any(ending in "".join(whole.split()) for whole in rendered):
            return "another ending than the template's"
    return None


def outcome(turns, wanted, tokenizer, folder):
    """And the text or the refusal. A refusal that names a switch is followed."""
    tools = {"tools": TOOLS} if RESULT in turns else {}
    options = {}
    while True:
        try:
            text = shown({"messages": turns, **tools}, tokenizer, folder, options)
        except InputError as error:
            text = re.search(r"Left out 1 row (.*) \(", str(error))[1]
            if options or not (switch := re.search(r"template_options\.(\w+)=true", text)):
                return "refused", text
            options = {switch[1]: True}
            continue
        if found := fault(text, turns, wanted, tokenizer, tools | options):
            return f"WRONG: {found}", text
        return "learned, with thinking on" if options else "learned", text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="*")
    parser.add_argument("--show", action="store_true", help="print the end of each text, and each refusal")
    arguments = parser.parse_args()
    paths = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
    paths = [path for path in paths if path.stem in (arguments.templates or [path.stem])]
    counts, causes = {kind: Counter() for kind in ROWS}, Counter()
    with tempfile.TemporaryDirectory() as name:
        GPT2Config().save_pretrained(folder := Path(name))
        for path in paths:
            tokenizer = tokenizer_for(path.read_text())
            for kind, (turns, wanted) in ROWS.items():
                result, text = outcome(turns, wanted, tokenizer, folder)
                counts[kind][result] += 1
                causes[text] += result == "refused"
                if arguments.show or result.startswith("WRONG"):
                    print(f"{path.stem}, {kind}: {result}: {text[max(0, text.find('⟦') - 40) :]!r}")
    print(f"{len(paths)} templates")
    for kind, own in counts.items():
        print(f"{kind}: {', '.join(f'{count} {result}' for result, count in own.most_common())}")
    for cause, count in (+causes).most_common():
        print(f"{count} refused {cause}")
    return any(result.startswith("WRONG") for own in counts.values() for result in own)


if __name__ == "__main__":
    sys.exit(main())
