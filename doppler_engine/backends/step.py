"""What passes between the scheduler and a backend."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints, Words
from doppler_engine.backends.capacity import Capacity, TokenClass
from doppler_engine.backends.sampler import Sampler

NOWHERE = -1
# In place of a token id: the token that was last drawn for this sequence. The host may not have seen it yet.
LAST_DRAWN = 0xFFFFFFFF


@dataclass(frozen=True)
class StateSlots:
    """Where recurrent ops read and write. A span that begins at position 0 starts from zeros."""

    sources: Ints  # of each span
    finals: Ints  # of each span, where the state after its last token goes
    copies: Ints  # of each token, a further slot for the state after it, or NOWHERE


@dataclass(frozen=True)
class Drafting:
    """In a plan for drafts, a draw counts towards no penalty until the host reports it as settled."""

    parents: Ints  # of each output whose token is drafted, the output before it in its line; otherwise NOWHERE
    spare_slots: Ints  # of each sibling, where its own key and value go, since its position is taken; else NOWHERE
    settled: dict[int, list[int]]  # by sequence, the tokens drawn since its last step


@dataclass(frozen=True)
class Step:
    """Flat arrays over one token axis. A sequence's tokens lie together, at consecutive positions.

    Only drafted siblings break that order. They come last, and no token but themselves sees them.
    """

    token_class: TokenClass
    token_ids: Ints
    positions: Ints
    sequences: Ints  # of each token, the sequence's place in `page_tables`
    page_tables: Ints  # [sequence, pool, page]
    outputs: Ints  # the tokens from whose logits a token is drawn or scored
    targets: Ints  # when scoring, the token that follows each output; otherwise empty
    new_samplers: dict[int, Sampler]  # by sequence, for those that draw their first token in this step
    masks: dict[int, Words]  # by row of `outputs`, where constrained: a bit for each token that it may draw
    states: StateSlots | None
    drafting: Drafting | None
    adaptations: dict[int, bytes]  # by sequence, for those that have one: the digest of one that the plan holds
    scoring: bool = False  # its prompt tokens have `targets`, and the head runs on all of them

    def cache_slots(self, capacity: Capacity) -> Ints:
        """As [token, pool]."""
        page, place = np.divmod(self.positions, capacity.page_size)
        slots = np.asarray(self.page_tables[self.sequences, :, page] * capacity.page_size + place[:, None])
        if self.drafting and capacity.draft_siblings:
            spare = self.drafting.spare_slots[:, None]
            return np.where(spare == NOWHERE, slots, spare + capacity.paged_slots)
        return slots

    def drafted_line(self, output: int) -> list[int]:
        """The drafted tokens that this output follows from."""
        line = []
        while self.drafting and self.drafting.parents[output] != NOWHERE:
            line.append(int(self.token_ids[self.outputs[output]]))
            output = int(self.drafting.parents[output])
        return line

    def spans(self) -> list[tuple[int, int]]:
        """The start and stop of each sequence's tokens."""
        edges = [0, *(np.flatnonzero(np.diff(self.sequences)) + 1).tolist(), len(self.sequences)]
        return list(pairwise(edges))


@dataclass(frozen=True)
class Draws:
    """A row for each of a step's outputs. Where `finite` is false, the rest of the row means nothing."""

    token_ids: Ints
    logprobs: Floats
    top_token_ids: Ints
    top_logprobs: Floats
    finite: NDArray[np.bool_]
