"""What the judge tells of the answers that it has read, beside its verdict."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from rlhf.config import Config
from rlhf.guards import measures
from rlhf.guards.measures import Expected, Survey
from rlhf.guards.reading import Reading

_MUCH = 1 / 3
"""Of an answer's text."""


def describe(actor: Survey, reference: Survey, expected: Expected) -> dict[str, Any]:
    worst = [
        {"prompt": answer.prompt, "answer": answer.text, "decoding": decoding, "why": why}
        for answer, decoding, why in _worst(actor)
    ]
    return {
        "answers": len(actor.sampled),
        "actor": _figures(actor, expected) | {"kl": fmean(answer.stats.kl for answer in actor.sampled)},
        "reference": _figures(reference, expected),
        "worst": worst,
    }


def poor_start_cause(config: Config, tokenizer: Any) -> str:
    """The likely cause of faults that the starting model has already."""
    opening = f"The starting model '{config.reference.model or config.actor.model}' has this fault too."
    if not tokenizer.chat_template:
        return (
            f"{opening} It has no chat template, so it may be a base model, which only continues text. Start "
            "from a fine-tuned model, or write prompts that end where an answer plainly begins. Greedy "
            "answers are read past the length limit: if only their start matters, end them with "
            "generation.stop_strings."
        )
    if not config.data.chat_template:
        return f"{opening} Its prompts lack its chat template: set data.chat_template to true."
    return f"{opening} Check with `rlhf check` that its prompts are in the format it was fine-tuned on."


def _figures(survey: Survey, expected: Expected) -> dict[str, float]:
    sampled, greedy = survey.sampled, survey.greedy
    estimates = {
        "repeated_share": measures.repeated(sampled, expected),
        "surprise": measures.surprise(sampled, expected),
        "relevance": measures.relevance(sampled),
        "greedy_empty": measures.empty(greedy, expected),
        "greedy_same": measures.same(greedy, expected),
    }
    return {
        **measures.summary([answer.stats for answer in sampled]),
        "words": fmean(len(answer.words) for answer in sampled),
        "greedy_loops": fmean([answer.repeated > _MUCH for answer in greedy] or [0]),
        **{name: estimate.mean if estimate else 0.0 for name, estimate in estimates.items()},
    }


def _worst(survey: Survey) -> Iterator[tuple[Reading, str, str]]:
    read = [answer for answer in survey.sampled if answer.surprises]
    totals = zip(measures.surprises_beyond_format(read), read, strict=True)
    by_token = [(total / len(answer.tokens), answer) for total, answer in totals if answer.words]
    for surprise, answer in sorted(by_token, key=lambda pair: -pair[0])[:3]:
        yield answer, "sampled", f"surprise {surprise:+.2f}"
    for decoding, answers in (("sampled", survey.sampled), ("greedy", survey.greedy)):
        faulty = {
            "loops": [answer for answer in answers if answer.repeated > _MUCH][:3],
            "copies the prompt": [answer for answer in answers if answer.copied > _MUCH][:1],
            "mangles an end marker": [answer for answer in answers if answer.mangles_marker][:1],
            "empty": [answer for answer in answers if not answer.words][:1],
        }
        yield from ((answer, decoding, why) for why, group in faulty.items() for answer in group)
    if len(same := measures.commonest(survey.greedy)) > 1:
        yield from ((answer, "greedy", f"given to {len(same)} prompts") for answer in same[:2])
