"""Requests to prompts, a batch at a time, within the length limit."""

from collections.abc import Iterator
from itertools import islice

from jinja2 import TemplateError

from rlhf.config.data import DataConfig
from rlhf.core.errors import first_line
from rlhf.data.encoder import PromptEncoder, plain_text
from rlhf.data.layouts import Content, Request
from rlhf.data.prompt import Prompt
from rlhf.data.rows import Notes
from rlhf.data.shorten import shorten

_BATCH_ROWS = 512


def tokenized(
    requests: Iterator[Request], encoder: PromptEncoder, config: DataConfig, notes: Notes
) -> Iterator[Prompt]:
    limit = config.max_prompt_tokens
    rendered = _rendered(requests, encoder, notes)
    while batch := list(islice(rendered, _BATCH_ROWS)):
        encoded = encoder.tokenize([request.content for request, _ in batch], [text for _, text in batch])
        for (request, _), tokens in zip(batch, encoded, strict=True):
            content: Content | None = request.content
            if len(tokens) > limit:
                content = _fitted(request, encoder, config, notes)
                tokens = encoder.encode(content) if content else []
            if content and tokens:
                yield Prompt(plain_text(content), tokens, encoder.messages(content), request.columns)
            elif content:
                notes.count("Left out {rows} that the tokenizer turns into no tokens", request.place)


def _rendered(
    requests: Iterator[Request], encoder: PromptEncoder, notes: Notes
) -> Iterator[tuple[Request, str]]:
    for request in requests:
        try:
            text = encoder.render(request.content)
            (text + plain_text(request.content)).encode()
        except TemplateError as error:
            notes.count(
                f"Left out {{rows}} that the chat template refuses: {first_line(error)}", request.place
            )
        except UnicodeEncodeError:
            notes.count("Left out {rows} holding half of a Unicode character", request.place)
        else:
            yield request, text


def _fitted(request: Request, encoder: PromptEncoder, config: DataConfig, notes: Notes) -> Content | None:
    limit = f"data.max_prompt_tokens, {config.max_prompt_tokens}"
    if config.overlong == "drop":
        fix = "raise it or set data.overlong to shorten"
        notes.count(f"Left out {{rows}} longer than {limit}; to keep them, {fix}", request.place)
        return None
    content = shorten(request.content, encoder, config.max_prompt_tokens)
    event = "Shortened {rows} to" if content else "Left out {rows} whose template or cue alone fills"
    notes.count(f"{event} {limit}", request.place)
    return content
