"""The model card of an export: the verdict, the figures and the settings."""

import re
from pathlib import PurePath
from typing import Any

import yaml

from rlhf.config.sharing import shareable
from rlhf.reports.outcome import Figures, before_and_after, gain_statement, habits_table, readings
from rlhf.reports.terminal import printable

_OF_THE_MACHINE = ("output_dir", "log", "checkpoint", "vllm")
_LOCATIONS = ("model", "function", "path", "held_out_path")
_STOPPED = "A guard stopped the run for that. These weights are from before: the last that it admitted."
_JUDGED = "The judge reads the form of the answers against the starting model's. It does not check that they"
_FINE_TUNED = "That verdict is by the loss, and at most the form of some answers. Nothing checks that they"
_ADAPTER_IN_4_BITS = (
    "It was trained and judged on a base in 4 bits, and is that model only on such a base (bitsandbytes' "
    "NF4, unless the base is stored in 4 bits): on the 16-bit base it is another, which was not judged."
)
_MODEL_IN_4_BITS = (
    "It was trained on weights in 4 bits, so quantising it again with other tools erases the training: use "
    "it as it is, and keep its `qlora/` folder for further training."
)


def model_card(name: str, settings: dict[str, Any], export: dict[str, Any], in_4_bits: bool) -> str:
    base = settings["actor"]["model"]
    heading = {
        "library_name": "peft" if export["adapter"] else "transformers",
        "pipeline_tag": "text-generation",
    }
    if not PurePath(base).is_absolute():
        heading["base_model"] = base.partition("@")[0]
    kept = {key: value for key, value in shareable(settings).items() if key not in _OF_THE_MACHINE}
    kept.get("generation", {}).pop("url", None)
    what = "The LoRA adapter for the" if export["adapter"] else "The"
    rounded = " They were judged before being rounded to that type." * (export["dtype"] != "fp32")
    parts = [
        f"---\n{yaml.safe_dump(heading | {'tags': ['guarded-rlhf']}, sort_keys=False)}---",
        f"# {_as_title(name)}",
        f"{what} {export['weights']} of a run of guarded-rlhf, in {export['dtype']}.{rounded}",
        *[_ADAPTER_IN_4_BITS if export["adapter"] else _MODEL_IN_4_BITS] * in_4_bits,
        "## Verdict",
        *_verdict(export),
        f"{_FINE_TUNED if settings.get('task') == 'sft' else _JUDGED} are true or safe.",
        "## Settings",
        _fenced(yaml.safe_dump(_without_folders(kept), sort_keys=False, allow_unicode=True)),
    ]
    card = "\n\n".join(parts) + "\n"
    for model in filter(None, (base, settings.get("reference", {}).get("model"))):  # a finding may name it
        card = card.replace(model, _without_folders(model, "model"))
    return card


def _verdict(export: dict[str, Any]) -> list[str]:
    verdict = export["verdict"]
    parts = [f"**{verdict.capitalize()}.{' Do not use this model.' * bool(export['findings'])}**"]
    if verdict == "degenerate" and not export["findings"]:
        parts.append(_STOPPED)
    named = [*export["findings"], *export["warnings"], *export["run_findings"]]
    parts += [f"- {each['kind']}: {_as_text(each['message'])}" for each in named]
    if evaluation := export["evaluation"]:
        parts += [_as_text(gain_statement(evaluation))] if "gain" in evaluation else []
        parts += map(_table, filter(None, (before_and_after(evaluation), habits_table(evaluation))))
    elif export["judge"]:
        parts.append("No reward scored it, so it may have learned nothing, or an exploit: `rlhf eval` tells.")
        parts.append(
            _table(Figures(["Its gain was not measured", "Before", "After"], readings(export["judge"])))
        )
    return parts


def _table(figures: Figures) -> str:
    rows = [figures.columns, ["---"] * len(figures.columns), *figures.rows]
    return "\n".join(f"| {' | '.join(map(_as_text, row))} |" for row in rows)


def _as_text(text: str) -> str:
    """A habit is the model's own words, which may be Markdown or HTML."""
    return re.sub(r"[\\|*~\[\]<&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _as_title(name: str) -> str:
    return re.sub("[`#]", r"\\\g<0>", _as_text(" ".join(name.split())))


def _fenced(settings: str) -> str:
    """A rubric or a file's name may hold a fence of its own."""
    fence = "`" * (1 + max(map(len, re.findall("`+", settings + "``"))))
    return f"{fence}yaml\n{settings}{fence}"


def _without_folders(settings: Any, name: str = "") -> Any:
    """A card is published, and a local path holds its owner's name, as an address's path may hold a key."""
    if isinstance(settings, dict):
        return {key: _without_folders(value, key) for key, value in settings.items() if value is not None}
    if isinstance(settings, list):
        return [_without_folders(value, name) for value in settings]
    if name == "url":
        return "/".join(settings.split("/")[:3])
    is_path = name in _LOCATIONS and PurePath(str(settings)).is_absolute()
    return PurePath(settings).name if is_path else settings
