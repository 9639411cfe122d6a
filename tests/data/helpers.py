"""A tokenizer with one token for each byte, so that expected tokens can be read off the text."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from rlhf.config.data import DataConfig
from rlhf.data.prompts import load_prompts

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer(frame="<s> $A", chat_template=None):
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


PLAIN = byte_tokenizer()
CHAT = byte_tokenizer(chat_template=TEMPLATE)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(count, stem="p"):
    return [{"prompt": f"{stem}{number}"} for number in range(count)]


def load(path, tokenizer=PLAIN, seed=0, **settings):
    return load_prompts(DataConfig(path=path, **{"held_out": 0, **settings}), tokenizer, seed)


def texts(prompts):
    return [prompt.text for prompt in prompts]
