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


class StepLayout:
    def __init__(self, token_class: TokenClass, capacity: Capacity, kernels: WgslKernels) -> None:
        self._page_size = capacity.page_size
        self._split_keys = kernels.decode_attention.keys
        self._tile = kernels.prefill_attention.queries if token_class == "prompt" else None
        tokens = capacity.tokens(token_class)
        sequences = min(tokens, capacity.sequences)
        outputs = tokens if capacity.scoring else sequences
        self.bounds = BatchBounds(tokens, outputs, tokens // self._tile + sequences if self._tile else 1)
        table_words = capacity.sequences * capacity.pages_per_sequence
        sizes = [4, 4 * tokens, 2 * self.bounds.query_tiles, outputs, outputs, table_words]
        self._words = np.zeros(sum(sizes), np.uint32)
        fields = np.split(self._words, np.cumsum(sizes[:-1]))
        self._counts, token_words, tile_words, self._outputs, self._targets, self._tables = fields
        self._tokens, self._tiles = token_words.reshape(-1, 4), tile_words.reshape(-1, 2)
        self.buffer = working_buffer(f"{token_class} step", self._words.nbytes, "raise kv_cache.page_size")

    def encode(self, step: Step) -> tuple[Words, tuple[int, int, int, int]]:
        """The words to upload, and the counts of tokens, outputs, query tiles and key splits."""
        tokens = self._tokens[: len(step.token_ids)]
        for column, values in enumerate(
            (step.token_ids, step.positions, step.sequences, step.cache_slots(self._page_size))
        ):
            tokens[:, column] = values
        self._outputs[: len(step.outputs)] = step.outputs
        self._targets[: len(step.targets)] = step.targets
        self._tables[: step.page_tables.size] = step.page_tables.ravel()
        tiles = []
        if size := self._tile:
            tiles = [
                (first, min(size, stop - first)) for start, stop in step.spans() for first in range(start, stop, size)
            ]
            self._tiles[: len(tiles)] = tiles
        counts = len(tokens), len(step.outputs), len(tiles), ceil_div(int(step.positions.max()) + 1, self._split_keys)
        self._counts[:] = counts
        return self._words[: len(self._words) - len(self._tables) + step.page_tables.size], counts
