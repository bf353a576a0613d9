"""What passes between the scheduler and a backend."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints, Words
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.sampler import Sampler
from doppler_engine.graph.edits import Edit, TokenEdits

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

    Only drafted siblings break that order. They come last in their sequence, and no token but themselves sees them.
    """

    token_ids: Ints
    positions: Ints
    sequences: Ints  # of each token, the sequence's place in `page_tables`
    page_tables: Ints  # [sequence, pool, page]
    outputs: Ints  # the tokens from whose logits a token is drawn, and then those by whose logits one is scored
    targets: Ints  # the tokens that are scored, one for each of the last outputs
    new_samplers: dict[int, Sampler]  # by sequence, for those that draw their first token in this step
    masks: dict[int, Words]  # by row of `outputs`, where constrained: a bit for each token that it may draw
    states: StateSlots | None
    drafting: Drafting | None
    adaptations: dict[int, bytes]  # by sequence, for those that have one: the digest of one that the plan holds
    edits: Sequence[TokenEdits] = ()  # of each token, or empty if no sequence has interventions

    @property
    def draws(self) -> int:
        return len(self.outputs) - len(self.targets)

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

    def edits_by_site(self) -> dict[str, list[tuple[list[int], list[Edit]]]]:
        """Groups of tokens, each with the edits that its tokens share there."""
        alike, by_site = defaultdict(list), defaultdict(list)
        for token, edits in enumerate(self.edits):
            alike[edits].append(token)
        for edits, tokens in alike.items():
            own = defaultdict(list)
            for edit in edits:
                own[edit.site].append(edit)
            for site, of_site in own.items():
                by_site[site].append((tokens, of_site))
        return dict(by_site)

    def spans(self) -> list[tuple[int, int]]:
        """The start and stop of each sequence's tokens."""
        edges = [0, *(np.flatnonzero(np.diff(self.sequences)) + 1).tolist(), len(self.sequences)]
        return list(pairwise(edges))

    def attention_tiles(self, capacity: Capacity, size: int) -> tuple[int, list[tuple[int, int]]]:
        """How many of the first tokens attend one by one, and the first token and length of each tile of the rest.

        Both ways give the same bits. The first suits short spans, and is the only one that knows of siblings.
        """
        if capacity.decode_span == 1 and np.diff(self.sequences).all():
            return len(self.sequences), []
        spans = self.spans()
        short = next((index for index, (start, stop) in enumerate(spans) if stop - start > capacity.decode_span), None)
        if short is None:
            return len(self.sequences), []
        firsts = ((first, stop) for start, stop in spans[short:] for first in range(start, stop, size))
        return spans[short][0], [(first, min(size, stop - first)) for first, stop in firsts]


@dataclass(frozen=True)
class Draws:
    """A row for each of a step's outputs. Where `finite` is false, the rest of the row means nothing."""

    token_ids: Ints
    logprobs: Floats
    top_token_ids: Ints
    top_logprobs: Floats
    finite: NDArray[np.bool_]
