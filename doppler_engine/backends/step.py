"""What passes between the scheduler and a backend."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints, Words, ceil_div
from doppler_engine.backends.sampler import Sampler

# Prompt tokens and generated tokens run on different kernels, so a step holds one class.
TokenClass = Literal["prompt", "generated"]
TOKEN_CLASSES: tuple[TokenClass, ...] = ("prompt", "generated")
# In place of a token id: the token that was last drawn for this sequence. The host may not have seen it yet.
LAST_DRAWN = 0xFFFFFFFF


def first_visible(position: int, window: int | None) -> int:
    return max(0, position + 1 - window) if window else 0


@dataclass(frozen=True)
class Capacity:
    """The most that a plan is ever asked to hold."""

    sequences: int
    prompt_tokens: int
    positions: int
    page_size: int
    pages: int
    windows: tuple[int | None, ...]  # layers with the same window share a pool of pages and a page table
    cache_dtype: Literal["f16", "f32"]
    top_logprobs: int
    scoring: bool  # steps then give the log-probabilities of their `targets`, and draw nothing
    traced: bool  # steps then time each of their kernels

    @property
    def token_classes(self) -> tuple[TokenClass, ...]:
        return ("prompt",) if self.scoring else TOKEN_CLASSES

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.positions, self.page_size)

    def pages_held(self, window: int | None, positions: int) -> int:
        """The most that a sequence of that length holds at one time. Pages go back as they leave a window."""
        whole = ceil_div(positions, self.page_size)
        return min(whole, ceil_div(window - 1 + self.prompt_tokens, self.page_size) + 1) if window else whole

    def pool_pages(self, window: int | None) -> int:
        return min(self.pages, self.sequences * self.pages_held(window, self.positions)) if window else self.pages

    def tokens(self, token_class: TokenClass) -> int:
        return self.prompt_tokens if token_class == "prompt" else self.sequences


@dataclass(frozen=True)
class Step:
    """Flat arrays over one token axis. A sequence's tokens lie together, at consecutive positions."""

    token_class: TokenClass
    token_ids: Ints
    positions: Ints
    sequences: Ints  # of each token, the sequence's place in `page_tables` and in each recurrent state
    page_tables: Ints  # [sequence, pool, page]
    outputs: Ints  # the tokens from whose logits a token is drawn or scored
    targets: Ints  # when scoring, the token that follows each output; otherwise empty
    new_samplers: dict[int, Sampler]  # by sequence, for those that draw their first token in this step
    masks: dict[
        int, Words
    ]  # by row of `outputs`, for those that are constrained: a bit for each token that it may draw

    def cache_slots(self, page_size: int) -> Ints:
        """As [token, pool]."""
        page, place = np.divmod(self.positions, page_size)
        return np.asarray(self.page_tables[self.sequences, :, page] * page_size + place[:, None])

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
