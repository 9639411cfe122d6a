"""The output of DeepSpeed-Chat's step 3, in both its line formats, with advice in that trainer's terms."""

import ast
import heapq
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

from rlhf.core.estimate import Estimate
from rlhf.core.findings import Finding
from rlhf.core.words import words
from rlhf.guards import limits, measures
from rlhf.guards.detectors import diverging_critic
from rlhf.guards.history import History
from rlhf.guards.loss_watch import LossWatch
from rlhf.guards.measures import Expected, Survey
from rlhf.guards.reading import Reading
from rlhf.reports.diagnosis import Diagnosis
from rlhf.reports.episodes import Alarm, Episode, window_ends, window_episodes
from rlhf.reports.log import Log, LogFile, Row, Rows, Sample, finite_values, numbers
from rlhf.reports.loss_findings import loss_episodes

REWARD_CLIP = 5.0
FAR_OUTSIDE = 1.5 * REWARD_CLIP
STEPS = 10
ANSWERS = 32
STRETCHES = 512
ANY_CHAT_MODEL = {measures.empty: Estimate(0.5), measures.repeated: Estimate(0.5)}
"""A low bar for answers, since a log may begin after the damage."""

RECENTRE = "Subtract the reward model's mean score before the clip (`rlhf train` calibrates it for you)"
CLIPPED_CAUSE = (
    "Likely cause: the reward is outside DeepSpeed-Chat's clip of ±5, so every answer earns the same and "
    f"ending at once pays the least KL. {RECENTRE}, sample rather than decode greedily, and restart from "
    "before the collapse. A minimum length alone does not cure it."
)
OTHER_CAUSE = (
    "Likely cause: the reward pays for ending early, or the learning rate is too high. Probe the reward with "
    "`rlhf check`, lower --actor_learning_rate, and restart from before the collapse."
)
REPETITION_CAUSE = (
    "Likely cause: greedy rollouts, or a phrase that the reward overpays. Sample rather than decode "
    "greedily, and raise the KL coefficient."
)

_LOSSES = re.compile(
    r"epoch: *\d+ *\| *step: *(?P<step>\d{1,15}) *\| *ppo[_ ]ep(?:och)?: *\d+ *"
    r"\| *act(?:or)?[_ ]loss: *(?P<actor_loss>[-+\w.]+) *"
    r"\| *cri(?:tic)?[_ ]loss: *(?P<critic_loss>[-+\w.]+) *(?:\||$)",
    re.IGNORECASE,
)
_REWARD = re.compile(r"average reward score: *(?P<reward>[-+\w.]+)", re.IGNORECASE)
_PRINTED = re.compile(r"--- (prompt|ans) *--> step=(\d{1,15}), rank=(\d+), ")
_QUOTED = re.compile(r"""\s*('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")\s*[,\]]""")


def diagnose_output(file: LogFile) -> Diagnosis | None:
    log = _read(file)
    return Diagnosis.of(log, _episodes(log)) if log else None


def _read(file: LogFile) -> Log | None:
    rows, answers = Rows(), _Answers()
    row: Row | None = None  # its reward is on a later line
    prompts: dict[str, list[str]] = {}
    counter = _StepCounter()
    for line in file.lines():
        # Ranks can print onto one line. Figures inside a prompt or an answer are only text.
        before, *printed = _PRINTED.split(line)
        if losses := _LOSSES.search(before):
            values = numbers(losses.groupdict())
            if row:
                rows.append(row)
            row = Row(counter.overall(int(values.pop("step"))), values)
        if row and (reward := _REWARD.search(before)):
            row.values.update(numbers(reward.groupdict()))
        for what, step, rank, listed in zip(*[iter(printed)] * 4, strict=True):
            if what == "prompt":
                prompts[rank] = _texts(listed)
                continue
            asked = iter(prompts.pop(rank, []))
            at = counter.overall(int(step))
            for answer in _texts(listed):
                answers.add(Sample(at, next(asked, ""), answer))
    if row:
        rows.append(row)
    samples = answers.kept()
    if not rows and not samples:
        return None
    notes = ["The log's step count starts again; steps are counted on across that."] if counter.offset else []
    if len(samples) < answers.count:
        notes.append(f"{len(samples):,} of {answers.count:,} answers were judged, from all through the log.")
    if not samples:
        notes.append("The log holds no answers, so a collapse could go unseen: train with --print_answers.")
    return Log(
        file.path, "DeepSpeed-Chat log", _with_answer_figures(rows, samples), samples=samples, notes=notes
    )


class _Answers:
    """All of a small log's answers; of a large one's, evenly spaced stretches and the last."""

    def __init__(self) -> None:
        self.count = 0
        self._spacing = 1
        self._spaced: list[tuple[int, Sample]] = []
        self._last: deque[tuple[int, Sample]] = deque(maxlen=ANSWERS)

    def add(self, sample: Sample) -> None:
        self._last.append((self.count, sample))
        if self._is_kept(self.count):
            self._spaced.append((self.count, sample))
        self.count += 1
        if len(self._spaced) > STRETCHES * ANSWERS:
            self._spacing *= 2
            self._spaced = [item for item in self._spaced if self._is_kept(item[0])]

    def kept(self) -> list[Sample]:
        return [sample for _, sample in sorted(dict([*self._spaced, *self._last]).items())]

    def _is_kept(self, index: int) -> bool:
        return index // ANSWERS % self._spacing == 0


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


def _episodes(log: Log) -> list[Episode]:
    alarms: list[Alarm] = []
    for end in window_ends(len(log.rows), STEPS):
        alarms += [(end, finding) for finding in _step_findings(log.rows[max(0, end - STEPS) : end])]
    episodes = window_episodes(alarms, len(log.rows), STEPS)
    clipped = any(episode.finding.kind == "reward_saturation" for episode in episodes)
    losses = loss_episodes(log, "critic_loss", LossWatch("critic's loss"))
    return _answer_episodes(log, CLIPPED_CAUSE if clipped else OTHER_CAUSE) + episodes + losses


def _with_answer_figures(rows: Rows, samples: list[Sample]) -> Rows:
    """Adds the length and empty share of the printed answers to the rows, for the plots."""
    lengths: dict[int, list[int]] = defaultdict(list)
    for sample in samples:
        lengths[sample.step].append(len(words(sample.answer)))
    figures = {
        step: {"answer_words": fmean(counts), "empty_share": counts.count(0) / len(counts)}
        for step, counts in lengths.items()
    }
    alone = [Row(step, figures[step]) for step in sorted(set(figures).difference(rows.steps))]
    joined = (Row(row.step, row.values | figures.pop(row.step, {})) for row in rows)
    return Rows(heapq.merge(joined, alone, key=lambda row: row.step))


def _step_findings(rows: Sequence[Row]) -> list[Finding]:
    step = rows[-1].step
    rewards, critic_losses = finite_values(rows, "reward"), finite_values(rows, "critic_loss")
    found = [
        replace(finding, message=finding.message.replace("critic.learning_rate", "--critic_learning_rate"))
        for finding in diverging_critic(History(critic_losses=critic_losses), step)
    ]
    if rewards and min(map(abs, rewards)) > REWARD_CLIP and abs(median(rewards)) > FAR_OUTSIDE:
        message = (
            f"The mean reward is {median(rewards):.4g}, far outside DeepSpeed-Chat's clip of ±5, so answers "
            "all earn the same and there is nothing to learn from. Likely cause: a preference loss leaves "
            f"the reward model's offset free. {RECENTRE}, and shift the critic alike."
        )
        found.append(Finding("reward_saturation", step, message))
    return found


def _answer_episodes(log: Log, collapse_cause: str) -> list[Episode]:
    # A log need not print its prompts, and then each answer is taken to have its own.
    answers = [Reading.of_text(s.prompt or f"#{index}", s.answer) for index, s in enumerate(log.samples)]
    size = min(ANSWERS, max(4, len(answers) // 3))
    start = answers[:size] if len(answers) >= 2 * size else []
    alarms: list[Alarm] = []
    for end in window_ends(len(answers), size):
        recent, step = answers[max(0, end - size) : end], log.samples[end - 1].step
        expected = Expected(start or recent)
        symptoms = [
            limits.symptom(measure, Estimate(measure(recent, expected).mean), usual)
            for measure, usual in ANY_CHAT_MODEL.items()
        ]
        symptoms += limits.symptoms(Survey(recent), Survey(start), expected) if start else []
        seen = {symptom.kind: symptom.seen for symptom in symptoms if symptom.is_past(1)}
        if "eos_collapse" in seen:
            alarms.append(
                (end, Finding("eos_collapse", step, f"{_collapse_seen(recent, start)}. {collapse_cause}"))
            )
        elif repeats := seen.get("repetition") or seen.get("mode_collapse"):
            alarms.append((end, Finding("repetition", step, f"{repeats}. {REPETITION_CAUSE}")))
    return window_episodes(alarms, len(answers), size)


def _collapse_seen(recent: list[Reading], start: list[Reading]) -> str:
    seen = (
        f"{sum(not answer.words for answer in recent)} of {len(recent)} printed answers are empty or only an "
        f"end marker, and the mean length is {fmean(len(answer.words) for answer in recent):.1f} words"
    )
    return f"{seen} ({fmean(len(a.words) for a in start):.1f} at the start of the log)" if start else seen
