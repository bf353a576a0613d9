"""Whether generated text is a right answer."""

from dataclasses import dataclass
from typing import Literal

from doppler_engine.text.patterns import Pattern


@dataclass(frozen=True)
class Expected:
    answers: list[str]
    match: Literal["exact", "contains", "regex"]

    def __post_init__(self) -> None:
        for pattern in self.answers if self.match == "regex" else ():
            Pattern(pattern)

    def matches(self, text: str) -> bool:
        if self.match == "exact":
            return any(text.strip() == answer.strip() for answer in self.answers)
        if self.match == "contains":
            return any(answer in text for answer in self.answers)
        return any(Pattern(pattern).is_found_in(text) for pattern in self.answers)
