"""From a prompt and its answer, or a whole conversation, to the tokens to read and those to learn."""

from typing import NamedTuple

from rlhf.data.answers import Answers
from rlhf.data.encoder import PromptEncoder, Verbatim, bare_tokens, opening_tokens
from rlhf.data.prompt import Content, Message, Prompt, is_prefilled
from rlhf.data.targets import Unlearnable, templated, untemplated
from rlhf.data.turns import MIXED, is_answer, weight_of

IGNORED = -100


class Demonstration(NamedTuple):
    tokens: list[int]
    targets: list[int]
    """What should follow each of the last so many tokens, or `IGNORED` where that is not the model's turn."""


class Demonstrator:
    """Each answer is learned after exactly the tokens that the actor would read as its prompt."""

    def __init__(self, encoder: PromptEncoder, limit: int) -> None:
        self._encoder, self._tokenizer, self._limit = encoder, encoder.tokenizer, limit
        eos = encoder.tokenizer.eos_token_id
        turn_end = encoder.template.turn_end() if encoder.template else None
        self._turn_end = eos if turn_end is None else turn_end
        self._text_end = self._turn_end if eos is None else eos
        self.end_ids = {self._turn_end, self._text_end} - {None}
        """It grows by those that the template ends calls with."""
        self._opening = opening_tokens(encoder.tokenizer)

    def of(self, prompt: Prompt, answers: Answers) -> tuple[list[Demonstration], bool]:
        """And whether any was cut. There are several only if a template rewrites the earlier turns."""
        encoder, found = self._encoder.using(prompt.options), list[Demonstration]()
        for asked, answer in _exchanges(prompt, answers):
            before, own = self._tokenized(encoder, asked, answer, prompt)
            tokens, targets = before + own[:-1], own
            if found and before[: len(found[-1].tokens)] == found[-1].tokens and before != found[-1].tokens:
                earlier = found.pop()
                targets = earlier.targets + [IGNORED] * (len(before) - 1 - len(earlier.tokens)) + own
            found.append(Demonstration(tokens, targets))
        is_cut = any(len(each.tokens) >= self._limit for each in found)
        return [cut for each in found if (cut := self._cut(each)).targets], is_cut

    def _tokenized(
        self, encoder: PromptEncoder, asked: Content, answer: Message, prompt: Prompt
    ) -> tuple[list[int], list[int]]:
        """The prompt's tokens, and the answer's with its end token."""
        if not asked:
            text = untemplated(answer, "")
            tokens = self._opening + self._ended(bare_tokens(self._tokenizer, [text])[0], self._text_end)
            return tokens[:1], tokens[1:]
        opening, template, end = encoder.render(asked), encoder.template, self._text_end
        if isinstance(asked, str):
            text = untemplated(answer, opening)
            end = self._turn_end if template and template.wrote(asked) else end
        elif template:
            text, own_end = templated(template, asked, answer, opening, prompt.options)
            end = self._turn_end if own_end is None else own_end
            self.end_ids.add(end)
        else:
            text = " " * (not is_prefilled(asked)) + untemplated(answer, opening)
        before, joined = encoder.tokenize([asked, asked], [opening, opening + text])
        # Where a token would span both, the answer gets its own: the actor cannot take back its prompt's.
        is_apart = joined[: len(before)] == before
        own = joined[len(before) :] if is_apart else bare_tokens(self._tokenizer, [text])[0]
        return before, self._ended(own, end)

    def _ended(self, tokens: list[int], end: int) -> list[int]:
        return tokens if tokens[-1:] == [end] else [*tokens, end]

    def _cut(self, whole: Demonstration) -> Demonstration:
        """An answer that is cut gets no end token, which would teach stopping in mid-sentence."""
        excess = max(0, len(whole.tokens) - (self._limit - 1))
        targets = whole.targets[: max(0, len(whole.targets) - excess)]
        return Demonstration(whole.tokens[: self._limit - 1], targets)


def _exchanges(prompt: Prompt, answers: Answers) -> list[tuple[Content, Message]]:
    """Each of the assistant's turns that is to be learned, with what comes before it."""
    side = answers.sides[0]
    following = [{"role": "assistant", "content": side}] if isinstance(side, str) else side
    if prompt.messages is None and len(following) == 1:
        exchanges: list[tuple[Content, Message]] = [(Verbatim(prompt.text), following[0])]
    else:
        turns = [*prompt.conversation(), *following]
        question = next((at for at, turn in enumerate(turns) if turn["role"] == "user"), 0)
        first = question + 1 if answers.is_conversation else len(turns) - len(following)
        exchanges = [(turns[:at], turns[at]) for at in range(first, len(turns)) if is_answer(turns[at])]
    if any(MIXED in turn.values() for _, turn in exchanges):
        raise Unlearnable("in which the text and the calls of one turn differ in weight; mark them alike")
    if any(weight_of(turn) is None for _, turn in exchanges):
        raise Unlearnable("with a turn whose weight is no number; write 0 or false, or else 1 or true")
    learned = [(asked, turn) for asked, turn in exchanges if weight_of(turn)]
    if exchanges and not learned:
        raise Unlearnable("in which every answer is marked as not to be learned")
    return learned
