"""A reward model, which reads text its own way: its tokenizer, template, length limit and position."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from rlhf.config import Config
from rlhf.config.reward import RewardSource
from rlhf.core.errors import InputError
from rlhf.data.encoder import spelled
from rlhf.data.prompt import Prompt
from rlhf.engine.base import Engine
from rlhf.models import files, value
from rlhf.models.batch import Span, SpanModel, read_spans
from rlhf.models.classifier import Encoder
from rlhf.models.loading import LoadOptions, load_transformer
from rlhf.models.value import Format, ValueModel
from rlhf.rewards.reader import Reader, with_remembered_reading

_DEEPSPEED_CHAT_MARKER = "<|endoftext|>"


class ModelReward:
    def __init__(
        self, source: RewardSource, config: Config, engine: Engine, note: Callable[[str], None]
    ) -> None:
        assert source.model is not None
        self._source, self._location, self._note = source, source.model, note
        self._ranks = engine.ranks
        self._next_notice = 1
        shard = config.reward_zero_stage == 3
        mapped_for = engine.dtype if shard and engine.ranks.size > 1 else None
        options = LoadOptions(engine.dtype, config.train.fast_path, mapped_for=mapped_for)
        module = engine.ranks.together(lambda: self._load(config, options))
        self.model = engine.frozen(module, shard=shard, offload=config.reward.offload)

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], answer_tokens: Sequence[list[int]]
    ) -> list[float | None]:
        texts = self._ranks.together(
            lambda: [self._reader.tokens(p, a) for p, a in zip(prompts, answers, strict=True)]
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
        return spelled(self._reader.tokenizer, self._reader.tokens(prompt, answer))

    def _load(self, config: Config, options: LoadOptions) -> SpanModel:
        self._format = value.detect_format(self._location)
        is_chat = self._format is Format.DEEPSPEED_CHAT
        tokenizer = files.load_tokenizer(self._location, config.actor.special_tokens if is_chat else None)
        module: SpanModel
        if is_chat:
            module = value.load_deepspeed_chat(self._location, options)
        elif self._format is Format.EXPORTED_CRITIC:
            module = value.load_exported_critic(self._location, options)
        else:
            classifier = load_transformer(AutoModelForSequenceClassification, self._location, options)
            module = value.as_value_model(classifier) or Encoder(classifier)
        model_config = module.transformer.config
        self._source = with_remembered_reading(self._source, model_config)
        self._label = self._choose_label(model_config) if self._format in _CLASSIFIERS else None
        self._reader = self._reader_for(tokenizer, model_config, isinstance(module, ValueModel))
        if isinstance(module, Encoder):
            self._set_up_pairs(module)
        return module

    def _reader_for(self, tokenizer: Any, model_config: Any, is_causal: bool) -> Reader:
        source, context = self._source, files.context_length(model_config) or 10**6
        limit = source.max_tokens or min(tokenizer.model_max_length, context)
        append_eos = is_causal and self._label is None if source.append_eos is None else source.append_eos
        # A classifier is read at its last token that is not padding; the others, at the last before EOS.
        unread = tokenizer.eos_token_id
        if self._format in _CLASSIFIERS:
            unread = model_config.get_text_config().pad_token_id
            if unread is None or files.adapter_base(self._location):
                unread = tokenizer.pad_token_id
        marker = _DEEPSPEED_CHAT_MARKER if self._format is Format.DEEPSPEED_CHAT else ""
        source = source.model_copy(update={"max_tokens": limit, "append_eos": append_eos})
        return Reader(source, tokenizer, unread if is_causal else None, marker)

    def _set_up_pairs(self, module: Encoder) -> None:
        module.separator = self._reader.separator
        # Nothing in a checkpoint tells how it was trained.
        if self._source.text == "auto" and self._label is None and self._reader.tokenizer.sep_token:
            self._note(
                f"'{self._location}' reads prompt and answer as one text. If it was trained on them as two "
                "segments, as cross-encoders such as OpenAssistant's are, set reward.text: pair."
            )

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

    def _report_cut_answers(self) -> None:
        cut = sum(self._ranks.gather(self._reader.cut_answers))
        if cut >= self._next_notice:
            self._next_notice = 10 * cut
            self._note(
                f"{cut} answers so far were longer than the {self._reader.limit} tokens that "
                f"'{self._location}' reads, which scored only their end. Lower generation.max_answer_tokens."
            )


_CLASSIFIERS = (Format.CLASSIFIER, Format.NO_HEAD)
