"""Reads the output of DeepSpeed-Chat's step 3, in its older and its newer line format."""

import ast
import re
from pathlib import Path

from rlhf.report.log import Log, Row, Sample, numbers
from rlhf.report.text import read_lines

_LOSSES = re.compile(
    r"epoch: *\d+ *\| *step: *(?P<step>\d{1,15}) *\| *ppo[_ ]ep(?:och)?: *\d+ *"
    r"\| *act(?:or)?[_ ]loss: *(?P<actor_loss>[-+\w.]+) *"
    r"\| *cri(?:tic)?[_ ]loss: *(?P<critic_loss>[-+\w.]+) *(?:\||$)",
    re.IGNORECASE,
)
_REWARD = re.compile(r"average reward score: *(?P<reward>[-+\w.]+)", re.IGNORECASE)
_PRINTED = re.compile(r"--- (prompt|ans) *--> step=(\d{1,15}), rank=(\d+), ")
_QUOTED = re.compile(r"""\s*('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")\s*[,\]]""")


def read_dschat_log(path: Path) -> Log | None:
    rows: list[Row] = []
    samples: list[Sample] = []
    prompts: dict[str, list[str]] = {}
    counter = _StepCounter()
    for line in read_lines(path):
        # Ranks can print onto one line. Figures inside a prompt or an answer are only text.
        before, *printed = _PRINTED.split(line)
        if losses := _LOSSES.search(before):
            values = numbers(losses.groupdict())
            rows.append(Row(counter.overall(int(values.pop("step"))), values))
        if rows and (reward := _REWARD.search(before)):
            rows[-1].values.update(numbers(reward.groupdict()))
        for what, step, rank, listed in zip(*[iter(printed)] * 4, strict=True):
            if what == "prompt":
                prompts[rank] = _texts(listed)
                continue
            asked = iter(prompts.pop(rank, []))
            at = counter.overall(int(step))
            samples += [Sample(at, next(asked, ""), answer) for answer in _texts(listed)]
    if not rows and not samples:
        return None
    notes = ["The log's step count starts again; steps are counted on across that."] if counter.offset else []
    return Log(path, "DeepSpeed-Chat log", rows, samples=samples, notes=notes)


class _StepCounter:
    """DeepSpeed-Chat counts from 0 in every epoch."""

    def __init__(self) -> None:
        self.offset = 0
        self._highest = 0

    def overall(self, step: int) -> int:
        if step < self._highest - 1:  # a slow rank can print one step late
            self.offset += self._highest + 1
            self._highest = step
        self._highest = max(self._highest, step)
        return self.offset + step


def _texts(listed: str) -> list[str]:
    """The whole strings of a printed list, which may be cut short or followed by other output."""
    texts: list[str] = []
    position = listed.find("[") + 1
    while quoted := _QUOTED.match(listed, position):
        try:
            texts.append(ast.literal_eval(quoted[1]))
        except (SyntaxError, ValueError):
            break
        position = quoted.end()
    return texts
