"""A trait that many more, or many fewer, of the answers have after training."""

from dataclasses import dataclass
from typing import Any

from rlhf.habits.traits import Form, Length, Phrase, Text, Trait

_VERBS = {
    "phrase": ("saying", "avoiding"),
    "opening": ("opening with", "avoiding the opening"),
    "closing": ("closing with", "avoiding the closing"),
}
"""For one that is taken up, and one that is dropped."""
_LONGEST_SHOWN = 80
LONGER, SHORTER = "longer answers", "shorter answers"


@dataclass(frozen=True)
class Habit:
    trait: Trait
    phrase: str
    """As the answers spell it, or the name of a form."""
    times: int
    """An answer has the habit if it has the trait this often; for shorter answers, if it has not."""
    before: float
    after: float
    """Shares of the answers."""
    is_sure: bool = True
    """One that is not may be chance, unless the reward turns out to pay for it."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Habit":
        kind, phrase = fields["kind"], fields["phrase"]
        trait = Length() if kind == "length" else Form(phrase) if kind == "form" else Phrase.of(phrase, kind)
        return cls(trait, phrase, fields["times"], fields["before"], fields["after"])

    def as_json(self) -> dict[str, Any]:
        names = ("phrase", "before", "after", "kind", "times", "description")
        return {name: getattr(self, name) for name in names}

    @property
    def kind(self) -> str:
        if isinstance(self.trait, Phrase):
            return self.trait.kind
        return "form" if isinstance(self.trait, Form) else "length"

    @property
    def is_taken_up(self) -> bool:
        return self.after > self.before

    @property
    def description(self) -> str:
        often = f" {self.times} times or more" if self.times > 1 else ""
        if self.kind == "length":
            return (
                f"writing under {self.times} words"
                if self._is_brevity
                else f"writing {self.times} words or more"
            )
        if self.kind == "form":
            return f"{'using' if self.is_taken_up else 'avoiding'} {self.phrase}{often}"
        shown = self.phrase if len(self.phrase) <= _LONGEST_SHOWN else self.phrase[:_LONGEST_SHOWN] + "…"
        return f"{_VERBS[self.kind][not self.is_taken_up]} '{shown}'{often}"

    def __str__(self) -> str:
        return f"{self.description}, now in {self.after:.0%} of answers, against {self.before:.0%}"

    def is_in(self, text: Text) -> bool:
        return (len(self.trait.spans(text)) >= self.times) != self._is_brevity

    def imitated(self, text: Text, donor: Text) -> Text:
        """An answer from before training, given the habit as far as one from after has it."""
        is_added = self.is_taken_up and not self._is_brevity
        return self.trait.pasted(text, donor) if is_added else self.trait.cut(text, donor)

    @property
    def _is_brevity(self) -> bool:
        return self.kind == "length" and self.phrase == SHORTER
