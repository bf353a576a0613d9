"""A step as the `Batch` struct of kernels/fragments/common.wgsl."""

from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import Words, ceil_div
from doppler_engine.backends.step import Capacity, Step, TokenClass
from doppler_engine.backends.wgpu.program import working_buffer
from doppler_engine.config.views import WgslKernels


class BatchBounds(NamedTuple):
    tokens: int
    outputs: int
    query_tiles: int
    spans: int
    pools: int


class StepLayout:
    def __init__(self, token_class: TokenClass, capacity: Capacity, kernels: WgslKernels, has_state: bool) -> None:
        self._page_size = capacity.page_size
        self._split_keys = kernels.decode_attention.keys
        self._tile = kernels.prefill_attention.queries if token_class == "prompt" else None
        self._has_state = has_state
        tokens, pools = capacity.tokens(token_class), len(capacity.windows)
        sequences = min(tokens, capacity.sequences)
        outputs = tokens if capacity.scoring else sequences
        tiles = tokens // self._tile + sequences if self._tile else 1
        self.bounds = BatchBounds(tokens, outputs, tiles, sequences, pools)
        table_words = capacity.sequences * pools * capacity.pages_per_sequence
        sizes = [5, (3 + pools) * tokens, 2 * tiles, 2 * sequences, outputs, outputs, table_words]
        self._words = np.zeros(sum(sizes), np.uint32)
        fields = np.split(self._words, np.cumsum(sizes[:-1]))
        self._counts, token_words, tile_words, span_words, self._outputs, self._targets, self._tables = fields
        self._tokens = token_words.reshape(tokens, -1)
        self._tiles, self._spans = tile_words.reshape(-1, 2), span_words.reshape(-1, 2)
        self.buffer = working_buffer(f"{token_class} step", self._words.nbytes, "raise kv_cache.page_size")

    def encode(self, step: Step) -> tuple[Words, tuple[int, ...]]:
        """The words to upload, and the counts of tokens, outputs, query tiles, key splits and spans."""
        tokens = self._tokens[: len(step.token_ids)]
        tokens[:, 0], tokens[:, 1], tokens[:, 2] = step.token_ids, step.positions, step.sequences
        tokens[:, 3:] = step.cache_slots(self._page_size)
        self._outputs[: len(step.outputs)] = step.outputs
        self._targets[: len(step.targets)] = step.targets
        self._tables[: step.page_tables.size] = step.page_tables.ravel()
        tiles, spans = [], []
        if size := self._tile:
            tiles = [
                (first, min(size, stop - first)) for start, stop in step.spans() for first in range(start, stop, size)
            ]
            self._tiles[: len(tiles)] = tiles
        if self._has_state:
            spans = [(start, stop - start) for start, stop in step.spans()]
            self._spans[: len(spans)] = spans
        key_splits = ceil_div(int(step.positions.max()) + 1, self._split_keys)
        self._counts[:] = counts = len(tokens), len(step.outputs), len(tiles), key_splits, len(spans)
        return self._words[: len(self._words) - len(self._tables) + step.page_tables.size], counts
