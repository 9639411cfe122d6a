"""Requests to prompts, a batch at a time, within the length limit."""

from collections.abc import Iterator
from itertools import islice

from rlhf.config.data import DataConfig
from rlhf.data.encoder import PromptEncoder, Verbatim
from rlhf.data.layouts import Request
from rlhf.data.limits import MAX_CHARACTERS_A_TOKEN
from rlhf.data.prompt import HUMAN_CUE, Content, Prompt, plain_text
from rlhf.data.rows import Notes
from rlhf.data.shorten import shorten
from rlhf.data.template import TemplateRefusal, has_known_opening
from rlhf.data.unread import Unread

_BATCH_ROWS = 512


def tokenized(
    requests: Iterator[Request], encoder: PromptEncoder, config: DataConfig, notes: Notes, unread: Unread
) -> Iterator[Prompt]:
    completed = (_completed(request, encoder, config, notes) for request in requests)
    rendered = _rendered(completed, encoder, notes, unread)
    most = MAX_CHARACTERS_A_TOKEN * config.max_prompt_tokens
    while batch := list(islice(rendered, _BATCH_ROWS)):
        encoded = encoder.tokenize(
            [request.content for request, _ in batch], [text[:most] for _, text in batch]
        )
        for (request, text), tokens in zip(batch, encoded, strict=True):
            content, asked = request.content, request.asked
            if len(text) > most or len(tokens) > config.max_prompt_tokens:
                own = encoder.using(request.options)
                if (fitted := _fitted(request, own, config, notes)) is None:
                    continue
                content, tokens = fitted, own.encode(fitted)
                if isinstance(asked, str) and not isinstance(fitted, str):  # rewards still get the bare text
                    asked = next(turn["content"] for turn in reversed(fitted) if turn["role"] == "user")
                else:
                    asked = fitted
            if tokens:
                messages = encoder.messages(content)
                yield Prompt(str(plain_text(asked)), tokens, messages, request.columns, request.options)
            else:
                notes.count("Left out {rows} that the tokenizer turns into no tokens", request.place)


def _completed(request: Request, encoder: PromptEncoder, config: DataConfig, notes: Notes) -> Request:
    """With the settings that hold for all rows, or kept as it is where it is formatted already."""
    content = request.content
    if config.system_prompt:
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if turns[0]["role"] == "system":
            notes.count(
                "Kept the own system message of {rows}, in place of data.system_prompt", request.place
            )
        else:
            content = [{"role": "system", "content": config.system_prompt}, *turns]
    if (
        config.whole_rows
        and isinstance(request.asked, str)
        and _is_formatted(request, encoder, config, notes)
    ):
        if not isinstance(content, str):
            notes.count("Added no system message or history to {rows} used as written", request.place)
        content = Verbatim(request.asked)
    return request._replace(content=content, options=config.template_options | request.options)


def _is_formatted(request: Request, encoder: PromptEncoder, config: DataConfig, notes: Notes) -> bool:
    text = str(request.asked)
    if not config.chat_template or not encoder.template:
        return not config.chat_template or text.startswith(HUMAN_CUE) or has_known_opening(text)
    if encoder.template.wrote(text):
        notes.count("Used as written {rows} already in the chat template", request.place)
    elif has_known_opening(text):
        notes.count(
            "Used as written {rows} already in a chat template, but without the actor's cue for an answer",
            request.place,
        )
    else:
        return False
    return True


def _rendered(
    requests: Iterator[Request], encoder: PromptEncoder, notes: Notes, unread: Unread
) -> Iterator[tuple[Request, str]]:
    for request in requests:
        try:
            text = encoder.using(request.options).render(request.content)
            (text + plain_text(request.content)).encode()
        except TemplateRefusal as refusal:
            notes.count(f"Left out {{rows}} that the chat template refuses: {refusal}", request.place)
        except UnicodeEncodeError:
            notes.count("Left out {rows} holding half of a Unicode character", request.place)
        else:
            unread.observe(request, text)
            yield request, text


def _fitted(request: Request, encoder: PromptEncoder, config: DataConfig, notes: Notes) -> Content | None:
    limit = f"data.max_prompt_tokens, {config.max_prompt_tokens}"
    if config.overlong == "drop":
        fix = "raise it or set data.overlong to shorten"
        notes.count(f"Left out {{rows}} longer than {limit}; to keep them, {fix}", request.place)
        return None
    if isinstance(request.content, Verbatim) and config.chat_template and encoder.template:
        notes.count(f"Left out {{rows}} longer than {limit}, whose template a cut would break", request.place)
        return None
    content = shorten(request.content, encoder, config.max_prompt_tokens)
    event = "Shortened {rows} to" if content else "Left out {rows} whose template or cue alone fills"
    notes.count(f"{event} {limit}", request.place)
    return content
