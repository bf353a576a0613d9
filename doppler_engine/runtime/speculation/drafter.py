"""What proposes tokens. Nothing that it does can change a result."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from doppler_engine.backends.step import Step
from doppler_engine.runtime.sequence import Sequence


class Draft(NamedTuple):
    chain: list[int]
    siblings: list[list[int]]  # for each token of the chain, others to try in its place


class Drafter(ABC):
    @abstractmethod
    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, Draft]:
        """For each sequence, a chain of at most that many tokens."""

    def prefill(self, step: Step) -> None:
        """Sees each step of prompt tokens."""
        return

    def accepted(self, counts: dict[Sequence, int]) -> None:
        """Hears how much of each chain was right, for the sequences that go on, before they move on."""
        return
