"""A sequence as the scheduler sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from doppler_engine.arrays import Words
from doppler_engine.backends.sampler import Sampler
from doppler_engine.graph.adaptation import Adaptation


@dataclass(eq=False)
class Sequence:
    """It either generates, with a sampler, or scores the `targets` that follow its prompt's last tokens."""

    prompt: list[int]
    sampler: Sampler | None
    max_draws: int
    targets: list[int]
    adaptation: Adaptation | None
    drawn: list[int] = field(default_factory=list)  # as far as the host has seen
    mask: Words | None = None  # the tokens that the next draw may give; its sample renews it after each one
    # With a mask: those that would follow each of some drafted tokens, for as long as the tokens are allowed.
    foresee: Callable[[list[int]], list[Words]] = lambda tokens: []
    slot: int = -1
    page_keys: list[bytes] = field(default_factory=list)
    scheduled: int = 0  # positions that are cached or in a step
    settled: int = 0  # drawn tokens that the device counts already
    state: int = -1  # the slot with its recurrent state after the scheduled positions
    steps_in_flight: int = 0
    has_ended: bool = False

    @property
    def prompt_left(self) -> int:
        return max(0, len(self.prompt) - self.scheduled)

    @property
    def first_output(self) -> int:
        """The first position whose logits are wanted."""
        return len(self.prompt) - max(1, len(self.targets))

    @property
    def known(self) -> int:
        return len(self.prompt) + len(self.drawn)

    @property
    def positions(self) -> int:
        """The last token drawn is never fed back."""
        return len(self.prompt) + max(0, self.max_draws - 1)
