"""Whether generated text is a right answer."""

import re
from dataclasses import dataclass
from typing import Literal

from doppler_engine.errors import InputError


@dataclass(frozen=True)
class Expected:
    answers: list[str]
    match: Literal["exact", "contains", "regex"]

    def __post_init__(self) -> None:
        for pattern in self.answers if self.match == "regex" else ():
            try:
                re.compile(pattern)
            except re.error as error:
                raise InputError(f"expected {pattern!r} is not a regular expression: {error}") from error

    def matches(self, text: str) -> bool:
        if self.match == "exact":
            return any(text.strip() == answer.strip() for answer in self.answers)
        if self.match == "contains":
            return any(answer in text for answer in self.answers)
        return any(re.search(pattern, text) for pattern in self.answers)
