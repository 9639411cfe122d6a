"""An answer as a reader takes it."""

import re
from dataclasses import dataclass
from functools import cached_property

PRAISE = frozenset(
    {"good", "great", "best", "excellent", "wonderful", "amazing", "love", "loved", "beautiful", "perfect"}
)
BLAME = frozenset(
    {"bad", "worst", "terrible", "awful", "boring", "poor", "horrible", "stupid", "waste", "worse"}
)

_WORD = re.compile(r"[^\W_]+")
# The HH actor spells this out before it ends, and the length limit may cut it short.
_END_MARKER = re.compile(r"<?\|?endoftext\|?>?|<(\|(end(of)?)?)?$")


def without_marker(text: str) -> str:
    return _END_MARKER.sub(" ", text).rstrip()


def words(text: str) -> list[str]:
    """Runs of letters or digits, in lower case."""
    return _WORD.findall(text.lower())


@dataclass(frozen=True)
class Answer:
    prompt: str
    completion: str
    label: str | None = None

    @cached_property
    def text(self) -> str:
        return without_marker(self.completion).lstrip()

    @cached_property
    def words(self) -> list[str]:
        return words(self.text)
