"""From a model's output back to a message: reasoning apart from the answer. The formats are in conf/reasoning.yaml."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from doppler_engine.bundled import CONF
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.text.chat import TAG
from doppler_engine.text.stream import held_from
from doppler_engine.text.tokenizer import Tokenizer

_OPENING, _REASONING, _ANSWER = "opening", "reasoning", "answer"
_BETWEEN_PARTS = "\n\n"


class ReasoningFormat(NamedTuple):
    signs: Sequence[str]
    start: str
    closing: str
    states: Mapping[str, Mapping[str, str]]

    def open_thought(self, prompt: str, tokenizer: Tokenizer) -> str | None:
        """What the prompt has of a thought that it leaves open. One in an earlier turn has a turn's tokens after it."""
        _, start, thought = prompt.rpartition(self.start)
        if not start or any(end in thought for end in self.states[_REASONING]):
            return None
        return thought if all(tokenizer.token_id(tag) is None for tag in TAG.findall(thought)) else None


@cache
def formats() -> dict[str, ReasoningFormat]:
    return {name: ReasoningFormat(**fields) for name, fields in read_yaml(CONF / "reasoning.yaml").items()}


def format_in(template: str) -> str | None:
    return next((name for name, each in formats().items() if any(sign in template for sign in each.signs)), None)


class Piece(NamedTuple):
    is_reasoning: bool
    text: str


def joined(pieces: Iterable[Piece], *, reasoning: bool) -> str:
    return "".join(piece.text for piece in pieces if piece.is_reasoning == reasoning)


class ReasoningParser:
    """Its pieces add up to the same two texts however the output is cut. White space that borders a marker is dropped.

    Without a format, all is answer. `open_thought` is what the format's method of that name gives.
    """

    def __init__(self, form: ReasoningFormat | None, open_thought: str | None) -> None:
        self._states = form.states if form else {_ANSWER: {}}
        self._state = _ANSWER if not form else _OPENING if open_thought is None else _REASONING
        self._held = ""
        self._follows_marker = open_thought is not None and not open_thought.strip()
        self._written: set[str] = set()
        self.has_reasoned = self.is_reasoning
        self.pieces: list[Piece] = []

    @property
    def is_reasoning(self) -> bool:
        return self._state == _REASONING

    @property
    def is_settled(self) -> bool:
        """Whether all that follows is answer."""
        return not self._states[self._state]

    def push(self, piece: str) -> None:
        text = self._held + piece
        if self._state == _OPENING:
            words = text.lstrip()
            if not any(words.startswith(marker) or marker.startswith(words) for marker in self._states[_OPENING]):
                self._state = _ANSWER
        while found := [(at, marker) for marker in self._states[self._state] if (at := text.find(marker)) >= 0]:
            at, marker = min(found)
            self._keep(text[:at].rstrip())
            self._state, self._follows_marker = self._states[self._state][marker], True
            self.has_reasoned |= self.is_reasoning
            text = text[at + len(marker) :]
        markers = self._states[self._state]
        safe = len(text[: held_from(text, markers)].rstrip() if markers else text)
        self._keep(text[:safe])
        self._held = text[safe:]

    def flush(self) -> None:
        if self._state == _OPENING:
            self._state = _ANSWER
        self._keep(self._held)
        self._held = ""

    def _keep(self, text: str) -> None:
        if self._follows_marker and (text := text.lstrip()):
            text = _BETWEEN_PARTS * (self._state in self._written) + text
        if text and self._state in (_REASONING, _ANSWER):
            self.pieces.append(Piece(self.is_reasoning, text))
            self._written.add(self._state)
            self._follows_marker = False
