"""A step as the `Batch` struct of kernels/fragments/common.wgsl."""

from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import Words, ceil_div, round_up
from doppler_engine.backends.arithmetic import BLOCK_KEYS
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.gpu.dispatch import working_buffer
from doppler_engine.backends.step import NOWHERE, Step
from doppler_engine.config.sections import WgslKernelsConfig

_ROWS_UNIT = 128
_MOST_QUERIES = 48  # their weights for a block then fit any device's workgroup memory


def query_tile(kernels: WgslKernelsConfig) -> int:
    return min(kernels.prefill_attention.queries, _MOST_QUERIES)


class BatchBounds(NamedTuple):
    """The struct's sizes. Every shader depends on them, so they are rounded up to let most configs share shaders."""

    rows: int  # of each of the struct's lists
    pools: int
    has_drafts: bool
    has_siblings: bool
    fma: str  # kernels.fma


class StepLayout:
    """The struct's words, and a view of each of its fields."""

    def __init__(self, capacity: Capacity, kernels: WgslKernelsConfig) -> None:
        self._capacity, self._tile = capacity, query_tile(kernels)
        rows, pools = round_up(capacity.tokens, _ROWS_UNIT), len(capacity.pools)
        self.bounds = BatchBounds(rows, pools, capacity.draft_tokens > 0, capacity.draft_siblings > 0, kernels.fma)
        table_words = capacity.sequences * pools * capacity.pages_per_sequence
        sizes = [7, (5 + pools) * rows, 2 * rows, 4 * rows, rows, rows, rows]
        self._words = np.zeros(sum(sizes) + table_words, np.uint32)
        self._counts, *lists, self._outputs, self._targets, self._parents, self._tables = np.split(
            self._words, np.cumsum(sizes)
        )
        self._tokens, self._tiles, self._spans = (words.reshape(rows, -1) for words in lists)
        self.buffer = working_buffer("a step", self._words.nbytes, "raise kv_cache.page_size")

    def encode(self, step: Step, adaptation_numbers: dict[bytes, int]) -> tuple[Words, tuple[int, ...]]:
        """The words to upload, and the counts with which a `StepShape` begins."""
        tokens = self._tokens[: len(step.token_ids)]
        tokens[:, 0], tokens[:, 1], tokens[:, 2] = step.token_ids, step.positions, step.sequences
        tokens[:, 5:] = step.cache_slots(self._capacity)
        if step.adaptations:
            numbers = np.full(len(step.page_tables), NOWHERE)
            numbers[list(step.adaptations)] = [adaptation_numbers[digest] for digest in step.adaptations.values()]
            tokens[:, 4] = numbers[step.sequences]
        self._outputs[: len(step.outputs)] = step.outputs
        self._targets[: len(step.targets)] = step.targets
        if self.bounds.has_drafts:
            self._parents[: len(step.outputs)] = step.drafting.parents if step.drafting else np.array(NOWHERE)
        self._tables[: step.page_tables.size] = step.page_tables.ravel()
        (lone, tiles), spans = step.attention_tiles(self._capacity, self._tile), []
        if tiles:
            self._tiles[: len(tiles)] = tiles
        if step.states:
            spans = [(start, stop - start) for start, stop in step.spans()]
            self._spans[: len(spans)] = np.column_stack([spans, step.states.sources, step.states.finals])
            tokens[:, 3] = step.states.copies
        key_splits = ceil_div(int(step.positions.max()) + 1, BLOCK_KEYS)
        self._counts[:] = counts = len(tokens), len(step.outputs), step.draws, lone, len(tiles), key_splits, len(spans)
        return self._words[: len(self._words) - len(self._tables) + step.page_tables.size], counts
