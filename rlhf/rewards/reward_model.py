"""A reward model, which reads text its own way: its tokenizer, template, length limit and position."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from rlhf.config import Config
from rlhf.config.reward import RewardSource
from rlhf.core.errors import InputError, RewardError
from rlhf.data.encoder import spelled
from rlhf.data.prompt import Prompt, is_prefilled, plain_text, transcript
from rlhf.data.template import Template, TemplateRefusal
from rlhf.engine.base import Engine
from rlhf.models import files, value
from rlhf.models.batch import Batch, Span, SpanModel, read_spans
from rlhf.models.loading import LoadOptions, load_transformer
from rlhf.models.value import Format, ValueModel

_DEEPSPEED_CHAT_MARKER = "<|endoftext|>"


class Encoder(SpanModel):
    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self.separator: int | None = None
        """Set where the tokens after the first of these are marked as a second segment."""
        for owner, name in (
            (transformer, "classifier"),
            (getattr(transformer, "classifier", None), "out_proj"),
        ):
            if isinstance(last := getattr(owner, name, None), torch.nn.Linear):
                setattr(owner, name, value.Head(last.weight, last.bias))

    def forward(self, batch: Batch) -> Tensor:
        """[texts, labels]"""
        ids, mask = batch.inputs["input_ids"], batch.inputs["attention_mask"]
        ids = torch.where(mask.bool(), ids, self.transformer.config.pad_token_id or 0)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self.separator is not None:
            is_separator = (ids == self.separator).long()
            inputs["token_type_ids"] = (is_separator.cumsum(1) - is_separator).clamp(max=1)
        return self.transformer(**inputs).logits.float()


class ModelReward:
    def __init__(
        self, source: RewardSource, config: Config, engine: Engine, note: Callable[[str], None]
    ) -> None:
        assert source.model is not None
        self._source, self._location, self._note = source, source.model, note
        self._ranks = engine.ranks
        self._cut = 0
        self._next_notice = 1
        module = engine.ranks.together(
            lambda: self._load(config, LoadOptions(engine.dtype, config.train.fast_path))
        )
        self.model = engine.frozen(module, shard=config.reward_zero_stage == 3, offload=config.reward.offload)

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> list[float | None]:
        texts = self._ranks.together(
            lambda: [self._tokens(p, a) for p, a in zip(prompts, answers, strict=True)]
        )
        self._report_cut_answers()
        outputs = read_spans(self.model, [Span.last(tokens) for tokens in texts])
        if not outputs:
            return []
        logits = torch.cat(outputs).double()
        if self._label is None:
            return list(logits[:, 0].tolist())
        others = logits.index_fill(1, torch.tensor([self._label], device=logits.device), -math.inf)
        return list((logits[:, self._label] - others.logsumexp(1)).tolist())

    def reads(self, column: str) -> bool:
        return False

    def reading(self, prompt: Prompt, answer: str) -> str:
        return spelled(self._tokenizer, self._tokens(prompt, answer))

    def _load(self, config: Config, options: LoadOptions) -> SpanModel:
        self._format = value.detect_format(self._location)
        is_chat = self._format is Format.DEEPSPEED_CHAT
        self._tokenizer = files.load_tokenizer(
            self._location, config.actor.special_tokens if is_chat else None
        )
        self._tokenizer.truncation_side = "left"
        module: SpanModel
        if is_chat:
            module = value.load_deepspeed_chat(self._location, options)
        elif self._format is Format.EXPORTED_CRITIC:
            module = value.load_exported_critic(self._location, options)
        else:
            classifier = load_transformer(AutoModelForSequenceClassification, self._location, options)
            module = value.as_value_model(classifier) or Encoder(classifier)
        model_config = module.transformer.config
        self._causal = isinstance(module, ValueModel)
        self._label = self._choose_label(model_config) if self._format in _CLASSIFIERS else None
        self._limit = self._source.max_tokens or min(
            self._tokenizer.model_max_length, files.context_length(model_config) or 10**6
        )
        # A classifier is read at its last token that is not padding; the others, at the last before EOS.
        self._unread = self._tokenizer.eos_token_id
        if self._format in _CLASSIFIERS:
            self._unread = model_config.get_text_config().pad_token_id
            if self._unread is None or files.adapter_base(self._location):
                self._unread = self._tokenizer.pad_token_id
        if self._source.text == "chat" and not self._tokenizer.chat_template:
            raise InputError(f"reward.text is chat, but '{self._location}' has no chat template. Use plain.")
        if isinstance(module, Encoder):
            self._set_up_pairs(module)
        return module

    def _set_up_pairs(self, module: Encoder) -> None:
        if self._source.text == "pair" and any(self._tokenizer("a", "b").get("token_type_ids", ())):
            module.separator = self._tokenizer.sep_token_id
        # Nothing in a checkpoint tells how it was trained.
        if self._source.text == "auto" and self._label is None and self._tokenizer.sep_token:
            self._note(
                f"'{self._location}' reads prompt and answer as one text. If it was trained on them as two "
                "segments, as cross-encoders such as OpenAssistant's are, set reward.text: pair."
            )

    def _pair_tokens(self, prompt: Prompt, answer: str) -> list[int]:
        # An answer that spells the separator must not open a segment.
        encode = partial(self._tokenizer, split_special_tokens=True, verbose=False)
        length = len(encode(answer, add_special_tokens=False)["input_ids"])
        fits = length + self._tokenizer.num_special_tokens_to_add(pair=True) < self._limit
        self._cut += not fits
        # In lists, since an empty answer given alone would be taken for no second segment.
        texts = [plain_text(prompt.messages or prompt.text)], [answer]
        cut = "only_first" if fits else "longest_first"
        return list(encode(*texts, truncation=cut, max_length=self._limit)["input_ids"][0])

    def _choose_label(self, model_config: Any) -> int | None:
        if model_config.num_labels == 1:
            return None
        for index, name in model_config.id2label.items():
            if str(self._source.label).lower() in (name.lower(), str(index)):
                return int(index)
        raise InputError(
            f"'{self._location}' has the labels {', '.join(model_config.id2label.values())}. "
            "Set reward.label to the one to reward."
        )

    def _tokens(self, prompt: Prompt, answer: str) -> list[int]:
        if self._source.text == "pair":
            return self._pair_tokens(prompt, answer)
        text, templated = self._text(prompt, answer)
        encode = {"add_special_tokens": not templated, "truncation": True, "max_length": self._limit}
        tokens: list[int] = self._tokenizer(text, **encode)["input_ids"]
        if len(tokens) == self._limit and len(self._tokenizer(answer, **encode)["input_ids"]) == self._limit:
            self._cut += 1
        eos = self._tokenizer.eos_token_id
        append_eos = self._source.append_eos
        if append_eos is None:
            append_eos = self._causal and self._label is None
        if append_eos and not templated and eos is not None and tokens[-1:] != [eos]:
            tokens = [*tokens, eos]
        while self._causal and len(tokens) > 1 and tokens[-1] == self._unread:
            tokens.pop()
        return tokens[-self._limit :] or [eos or 0]

    def _text(self, prompt: Prompt, answer: str) -> tuple[str, bool]:
        """What the model reads, and whether its chat template made it."""
        mode = self._source.text
        if mode == "chat" or (mode == "auto" and prompt.messages and self._tokenizer.chat_template):
            try:
                return Template(self._tokenizer).whole(prompt.answered(answer), prompt.options), True
            except TemplateRefusal as refusal:
                raise RewardError(
                    f"The chat template of '{self._location}' refuses the prompt {prompt.text[:60]!r}: "
                    f"{refusal}. Change the data's conversations, or set reward.text: plain."
                ) from None
        if mode == "answer":
            text = answer
        elif prompt.messages and is_prefilled(prompt.messages):
            text = transcript(prompt.messages) + answer
        elif prompt.messages:
            text = f"{transcript(prompt.messages)} {answer.lstrip(' ')}"
        else:
            text = prompt.text + answer
        if self._format is Format.DEEPSPEED_CHAT and not text.endswith(_DEEPSPEED_CHAT_MARKER):
            text += _DEEPSPEED_CHAT_MARKER
        return text, False

    def _report_cut_answers(self) -> None:
        cut = sum(self._ranks.gather(self._cut))
        if cut >= self._next_notice:
            self._next_notice = 10 * cut
            self._note(
                f"{cut} answers so far were longer than the {self._limit} tokens that '{self._location}' "
                "reads, which scored only their end. Lower generation.max_answer_tokens."
            )


_CLASSIFIERS = (Format.CLASSIFIER, Format.NO_HEAD)
