"""Drafts from the sequence's own text: what followed the last time that it ended as it does now."""

from weakref import WeakKeyDictionary

from doppler_engine.config.views import NgramSpeculationConfig
from doppler_engine.runtime.sequence import Sequence
from doppler_engine.runtime.speculation.drafter import Draft, Drafter


class _Index:
    def __init__(self, lengths: range) -> None:
        self._lengths = lengths
        self.tokens: list[int] = []
        self._followers: dict[tuple[int, ...], int] = {}  # by n-gram, the position after its latest occurrence

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self._followers |= dict.fromkeys(self._endings(), len(self.tokens))
            self.tokens.append(token)

    def _endings(self) -> list[tuple[int, ...]]:
        return [tuple(self.tokens[-length:]) for length in self._lengths if length <= len(self.tokens)]

    def continuation(self, count: int) -> list[int]:
        start = next((self._followers[ending] for ending in self._endings() if ending in self._followers), None)
        if start is None:
            return []
        # A match near the end means that the text is repeating itself, so the draft goes round again.
        return [self.tokens[start + index % (len(self.tokens) - start)] for index in range(count)]


class NgramDrafter(Drafter):
    def __init__(self, settings: NgramSpeculationConfig) -> None:
        self._lengths = range(settings.max_ngram, settings.min_ngram - 1, -1)
        self._indices: WeakKeyDictionary[Sequence, _Index] = WeakKeyDictionary()

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, Draft]:
        drafts = {}
        for sequence, count in wanted.items():
            if sequence not in self._indices:
                self._indices[sequence] = _Index(self._lengths)
                self._indices[sequence].extend(sequence.prompt)
            index = self._indices[sequence]
            index.extend(sequence.drawn[len(index.tokens) - len(sequence.prompt) :])
            drafts[sequence] = Draft(index.continuation(count), [])
        return drafts
