"""The tokens that a reward model reads for a prompt and an answer, in its training and in RL alike."""

from functools import partial
from typing import Any

from rlhf.config.reward import RewardSource
from rlhf.core.errors import InputError, RewardError
from rlhf.data.prompt import Prompt, is_prefilled, plain_text, transcript
from rlhf.data.template import Template, TemplateRefusal

_REMEMBERED = {"text", "append_eos", "max_tokens"}


def remember_reading(source: RewardSource, model_config: Any) -> None:
    model_config.rlhf_reading = source.model_dump(include=_REMEMBERED)


def with_remembered_reading(source: RewardSource, model_config: Any) -> RewardSource:
    """What `rlhf reward` wrote into the model's config takes the place of each default."""
    chosen = source.model_dump(include=_REMEMBERED, exclude_defaults=True)
    remembered = getattr(model_config, "rlhf_reading", {})
    return source.model_copy(
        update={key: remembered[key] for key in remembered.keys() & _REMEMBERED} | chosen
    )


class Reader:
    def __init__(self, source: RewardSource, tokenizer: Any, unread: int | None, marker: str = "") -> None:
        """`source` leaves no default open. A closing `unread` token is dropped, and `marker` ends a text."""
        assert source.max_tokens
        if source.text == "chat" and not tokenizer.chat_template:
            raise InputError(f"reward.text is chat, but '{source.model}' has no chat template. Use plain.")
        tokenizer.truncation_side = "left"
        self.source, self.tokenizer, self.limit = source, tokenizer, source.max_tokens
        self._unread, self._marker = unread, marker
        self.cut_answers = 0

    @property
    def separator(self) -> int | None:
        """The token after which a second segment is marked as one, if it is."""
        marks_segments = self.source.text == "pair" and any(
            self.tokenizer("a", "b").get("token_type_ids", ())
        )
        return self.tokenizer.sep_token_id if marks_segments else None

    def tokens(self, prompt: Prompt, answer: str) -> list[int]:
        if self.source.text == "pair":
            return self._pair_tokens(prompt, answer)
        text, templated = self._text(prompt, answer)
        encode = {"add_special_tokens": not templated, "truncation": True, "max_length": self.limit}
        tokens: list[int] = self.tokenizer(text, **encode)["input_ids"]
        if len(tokens) == self.limit and len(self.tokenizer(answer, **encode)["input_ids"]) == self.limit:
            self.cut_answers += 1
        eos = self.tokenizer.eos_token_id
        if self.source.append_eos and not templated and eos is not None and tokens[-1:] != [eos]:
            tokens = [*tokens, eos]
        while len(tokens) > 1 and tokens[-1] == self._unread:
            tokens.pop()
        return tokens[-self.limit :] or [eos or 0]

    def _pair_tokens(self, prompt: Prompt, answer: str) -> list[int]:
        # An answer that spells the separator must not open a segment.
        encode = partial(self.tokenizer, split_special_tokens=True, verbose=False)
        length = len(encode(answer, add_special_tokens=False)["input_ids"])
        fits = length + self.tokenizer.num_special_tokens_to_add(pair=True) < self.limit
        self.cut_answers += not fits
        # In lists, since an empty answer given alone would be taken for no second segment.
        texts = [plain_text(prompt.messages or prompt.text)], [answer]
        cut = "only_first" if fits else "longest_first"
        return list(encode(*texts, truncation=cut, max_length=self.limit)["input_ids"][0])

    def _text(self, prompt: Prompt, answer: str) -> tuple[str, bool]:
        """What the model reads, and whether its chat template made it."""
        mode, messages = self.source.text, prompt.messages
        if mode == "chat" or (mode == "auto" and messages and self.tokenizer.chat_template):
            try:
                return Template(self.tokenizer).whole(prompt.answered(answer), prompt.options), True
            except TemplateRefusal as refusal:
                raise RewardError(
                    f"The chat template of '{self.source.model}' refuses the prompt {prompt.text[:60]!r}: "
                    f"{refusal}. Change the data's conversations, or set reward.text: plain."
                ) from None
        if messages and not is_prefilled(messages) and mode != "answer":
            answer = f" {answer.lstrip(' ')}"
        if mode == "answer":
            text = answer
        elif mode == "bare":
            text = (plain_text(messages or prompt.text) + answer).rstrip()
        else:
            text = (transcript(messages) if messages else prompt.text) + answer
        return text if text.endswith(self._marker) else text + self._marker, False
