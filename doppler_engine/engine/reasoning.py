"""The limit on a sample's reasoning, after which the model is made to close its thought."""

from collections import deque

from doppler_engine.arrays import all_bits, only_bit
from doppler_engine.engine.sequence import Sequence
from doppler_engine.text.reasoning import ReasoningParser


class ReasoningLimit:
    """It sets the sequence's mask. One that allows all keeps the scheduler from drawing ahead of a forced token."""

    def __init__(
        self, sequence: Sequence, parser: ReasoningParser, max_tokens: int, closing: list[int], vocabulary: int
    ) -> None:
        self._sequence, self._parser, self._left, self._closing = sequence, parser, max_tokens, closing
        self._free = free = all_bits(vocabulary)
        self._vocabulary = vocabulary
        self._forced: deque[int] = deque()
        self.was_reached = False
        sequence.foresee = lambda tokens: [free] * len(tokens)  # a guess, which fails only at a forced token
        self._set_mask()

    @property
    def is_forcing(self) -> bool:
        return bool(self._forced)

    def push(self, piece: str) -> None:
        """Takes the text of one token."""
        if self._forced:
            self._forced.popleft()
        elif self._parser.is_reasoning:
            self._left -= 1
        self._parser.push(piece)
        self._set_mask()

    def _set_mask(self) -> None:
        if self._parser.is_reasoning and self._left <= 0 and not self._forced:
            self._forced.extend(self._closing)
            self.was_reached = True
        if self._forced:
            self._sequence.mask = only_bit(self._forced[0], self._vocabulary)
        else:
            self._sequence.mask = None if self._parser.is_settled else self._free
