"""The free text that a thinking model writes before its answer."""

from dataclasses import dataclass
from typing import Literal

from doppler_engine.arrays import Words
from doppler_engine.text.grammar import Vocabulary
from doppler_engine.text.stream import StopFilter


@dataclass(frozen=True)
class ReasoningRule:
    end: str
    end_token_ids: list[int]
    max_tokens: int | None


class Reasoning:
    """It is over once its text reaches the rule's `end`. After `max_tokens`, the model is made to write that."""

    def __init__(self, rule: ReasoningRule, vocabulary: Vocabulary) -> None:
        self._rule = rule
        self._vocabulary = vocabulary
        self._filter = StopFilter([rule.end])
        self._pieces: list[str] = []

    def push(self, piece: str) -> None:
        """Takes the text of one token."""
        self._pieces.append(self._filter.push(piece))

    @property
    def _forced(self) -> int:
        """How many of the end's tokens have been forced; negative while the model is free."""
        return -1 if self._rule.max_tokens is None else len(self._pieces) - self._rule.max_tokens

    @property
    def is_over(self) -> bool:
        return self._filter.stopped or self._forced == len(self._rule.end_token_ids)

    def mask(self) -> Words:
        if self._forced < 0:
            return self._vocabulary.all_but_stops  # the answer is still to come
        return self._vocabulary.mask_of([self._rule.end_token_ids[self._forced]])

    def finish(self) -> tuple[str, Literal["stop", "length"]]:
        """Its text, and whether the model ended it or a limit did."""
        is_its_own_end = self._filter.stopped and self._forced <= 0
        return "".join(self._pieces) + self._filter.flush(), "stop" if is_its_own_end else "length"
