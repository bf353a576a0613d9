"""A step as the `Batch` struct of kernels/fragments/common.wgsl."""

from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import Words, ceil_div
from doppler_engine.backends.capacity import Capacity, TokenClass
from doppler_engine.backends.step import NOWHERE, Step
from doppler_engine.backends.wgpu.program import working_buffer
from doppler_engine.config.views import WgslKernels


class BatchBounds(NamedTuple):
    tokens: int
    outputs: int
    query_tiles: int
    spans: int
    pools: int
    has_drafts: bool
    has_siblings: bool


class StepLayout:
    def __init__(self, token_class: TokenClass, capacity: Capacity, kernels: WgslKernels) -> None:
        self._capacity = capacity
        self._split_keys = kernels.decode_attention.keys
        self._tile = kernels.prefill_attention.queries if token_class == "prompt" else None
        tokens, outputs, pools = capacity.tokens(token_class), capacity.outputs(token_class), len(capacity.pools)
        sequences = min(tokens, capacity.sequences)
        tiles = tokens // self._tile + sequences if self._tile else 1
        has_drafts = token_class == "generated" and capacity.draft_tokens > 0
        self.bounds = BatchBounds(
            tokens, outputs, tiles, sequences, pools, has_drafts, has_drafts and capacity.draft_siblings > 0
        )
        table_words = capacity.sequences * pools * capacity.pages_per_sequence
        sizes = [5, (4 + pools) * tokens, 2 * tiles, 4 * sequences, outputs, outputs, outputs, table_words]
        self._words = np.zeros(sum(sizes), np.uint32)
        self._counts, *fields, self._outputs, self._targets, self._parents, self._tables = np.split(
            self._words, np.cumsum(sizes[:-1])
        )
        self._tokens, self._tiles, self._spans = (
            words.reshape(rows, -1) for words, rows in zip(fields, (tokens, tiles, sequences), strict=True)
        )
        self.buffer = working_buffer(f"{token_class} step", self._words.nbytes, "raise kv_cache.page_size")

    def encode(self, step: Step) -> tuple[Words, tuple[int, ...]]:
        """The words to upload, and the counts of tokens, outputs, query tiles, key splits and spans."""
        tokens = self._tokens[: len(step.token_ids)]
        tokens[:, 0], tokens[:, 1], tokens[:, 2] = step.token_ids, step.positions, step.sequences
        tokens[:, 4:] = step.cache_slots(self._capacity)
        self._outputs[: len(step.outputs)] = step.outputs
        self._targets[: len(step.targets)] = step.targets
        if self.bounds.has_drafts:
            self._parents[: len(step.outputs)] = step.drafting.parents if step.drafting else np.array(NOWHERE)
        self._tables[: step.page_tables.size] = step.page_tables.ravel()
        tiles, spans = [], []
        if size := self._tile:
            tiles = [
                (first, min(size, stop - first)) for start, stop in step.spans() for first in range(start, stop, size)
            ]
            self._tiles[: len(tiles)] = tiles
        if step.states:
            spans = [(start, stop - start) for start, stop in step.spans()]
            self._spans[: len(spans)] = np.column_stack([spans, step.states.sources, step.states.finals])
            tokens[:, 3] = step.states.copies
        key_splits = ceil_div(int(step.positions.max()) + 1, self._split_keys)
        self._counts[:] = counts = len(tokens), len(step.outputs), len(tiles), key_splits, len(spans)
        return self._words[: len(self._words) - len(self._tables) + step.page_tables.size], counts
