"""Reads the scores in a judge's reply, and none that it only quotes from an answer."""

import re
import unicodedata

from rlhf.rewards.replies import BadScores
from rlhf.rewards.rubric import Question

_NUMBER = r"-?\d+(?:\.\d+)?"
_GRADE = rf"(?P<score>{_NUMBER})(?!\w|[.,\-–]\d)(?:\s*(?:/|out of)\s*(?P<best>{_NUMBER}))?"
_DECORATION = r"""[\s"'*`\[]*"""


def read_grades(reply: str, question: Question, scale: tuple[int, int]) -> list[float]:
    """The reply may be JSON, lines such as `Score: 7`, or a lone number. A label's last mention counts."""
    reply = reply.rpartition("</think>")[2].strip()
    shown = unicodedata.normalize("NFKC", " ".join(question.shown))
    quotable = {abs(float(number)) for number in re.findall(_NUMBER, shown)}
    scores = []
    for number, label in enumerate(question.labels, 1):
        usual = f"score_{number}" if len(question.labels) > 1 else "score"
        # An answer may spell the usual label, so it counts only with a number that no answer holds.
        grades = _labelled(reply, label) or [
            grade for grade in _labelled(reply, usual) if abs(float(grade["score"])) not in quotable
        ]
        if not grades and len(question.labels) == 1 and reply != question.shown[-1].strip():
            grades = list(re.finditer(rf"\A{_DECORATION}{_GRADE}[\s*\].]*\Z", reply))
        if not grades:
            raise BadScores(f"no {label} of its own")
        score, best = float(grades[-1]["score"]), float(grades[-1]["best"] or scale[1])
        if best != scale[1] or not scale[0] <= score <= scale[1]:
            raise BadScores(f"a score that is not on the scale of {scale[0]} to {scale[1]}")
        scores.append(score)
    return scores


def _labelled(reply: str, label: str) -> list[re.Match[str]]:
    pattern = rf"\b{label.replace('_', '[_ ]')}{_DECORATION}[:=]{_DECORATION}{_GRADE}"
    return list(re.finditer(pattern, reply, re.IGNORECASE))
