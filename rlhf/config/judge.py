"""A language model that scores answers, behind an OpenAI-compatible address."""

import re
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rlhf.config.section import Section

USUAL_KEY_VARIABLE = "OPENAI_API_KEY"
_KEY_IN_ADDRESS = re.compile(r"//[^/]*@|[?&][\w-]*(key|token|secret)=", re.IGNORECASE)
_NOT_OPTIONS = ("model", "messages", "stream", "n", "api_key")


class JudgeConfig(Section):
    url: str
    """The API's base address, such as `http://127.0.0.1:8000/v1`."""
    model: str = Field(min_length=1)
    """The name that the server knows the model by."""
    rubric: str = Field(pattern=r"\S")
    """What a good answer is. It may hold `{prompt}`, `{answer}` and `{COLUMN}`."""
    mode: Literal["grade", "compare"] = "grade"
    """`compare` shows the judge [a group's answers side by side](rewards.md#comparing)."""
    scale: tuple[int, int] = (0, 10)
    """The worst and the best score."""
    reasons: bool = True
    """Have the judge give its reasons before the score."""
    max_tokens: int = Field(default=1024, ge=1)
    """The longest reply."""
    key_variable: str = USUAL_KEY_VARIABLE
    """The environment variable that holds the API key."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Further fields of each request, such as `temperature`. `null` removes a field."""

    @property
    def identity(self) -> dict[str, Any]:
        """What decides its scores. Its address and key may change during a run."""
        return self.model_dump(mode="json", include={"model", "rubric", "mode", "scale"})

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not self.url.startswith(("http://", "https://")):
            raise ValueError("url must start with http:// or https://")
        if _KEY_IN_ADDRESS.search(self.url):
            raise ValueError(
                "url holds a key, which would be stored with the run; put it in the environment variable "
                "that key_variable names"
            )
        if not re.fullmatch("[A-Z_][A-Z0-9_]*", self.key_variable):
            raise ValueError(
                f"key_variable takes the name of an environment variable in capitals, such as "
                f"{USUAL_KEY_VARIABLE}, and not the key"
            )
        if not 0 < self.scale[1] - self.scale[0] <= 100:
            raise ValueError("scale is the worst and the best score, at most 100 apart, as in [0, 10]")
        if taken := [name for name in _NOT_OPTIONS if name in self.options]:
            raise ValueError(f"options cannot set {' or '.join(taken)}; remove it")
        return self
