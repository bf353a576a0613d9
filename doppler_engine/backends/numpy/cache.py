"""One layer's pages of keys and values."""

import numpy as np

from doppler_engine.arrays import Floats, Ints, ceil_div
from doppler_engine.backends.step import Capacity
from doppler_engine.graph.parts import Cache

KEYS, VALUES = 0, 1
_F16_OVERFLOW = 65520


class PagedStore:
    def __init__(self, cache: Cache, capacity: Capacity) -> None:
        self.pool = capacity.windows.index(cache.window)
        dtype = np.float16 if capacity.cache_dtype == "f16" else np.float32
        pages = capacity.pool_pages(cache.window)
        self.pages = np.zeros((2, pages, capacity.page_size, cache.heads, cache.head_dim), dtype)
        self._slots = self.pages.reshape(2, -1, cache.heads, cache.head_dim).transpose(1, 0, 2, 3)
        self._is_finite_f16 = dtype == np.float16

    def write(self, slots: Ints, keys_and_values: Floats) -> None:
        """What overflows f16 is stored as NaN, which ends the run when it reaches the logits."""
        if self.pages.dtype == np.float16 and not np.abs(keys_and_values).max() < _F16_OVERFLOW:
            keys_and_values = np.where(np.abs(keys_and_values) < _F16_OVERFLOW, keys_and_values, np.float32("nan"))
            self._is_finite_f16 = False
        self._slots[slots] = keys_and_values

    def read(self, half: int, page_table: Ints, wanted: range, padded: range) -> Floats:
        """A sequence's keys or values at the positions `padded`, as [head, position, dim]. Unwanted ones are zero."""
        _, _, page_size, *token_shape = self.pages.shape
        pages = page_table[wanted.start // page_size : ceil_div(wanted.stop, page_size)]
        whole_pages = self.pages[half, pages[0]] if len(pages) == 1 else self.pages[half].take(pages, 0)
        stored = whole_pages.reshape(-1, *token_shape)[wanted.start % page_size :][: len(wanted)]
        wide = np.empty((len(padded), *token_shape), np.float32)
        start, stop = wanted.start - padded.start, wanted.stop - padded.start
        if padded != wanted:
            wide[:start] = wide[stop:] = 0
        if self._is_finite_f16:
            _widen_finite_f16(stored.view(np.int16), wide[start:stop])
        else:
            wide[start:stop] = stored
        return wide.transpose(1, 0, 2)


def _widen_finite_f16(bits: np.ndarray[tuple[int, ...], np.dtype[np.int16]], out: Floats) -> None:
    """Exact, and several times as fast as NumPy's cast: move the fields into place, then correct the exponent."""
    words = out.view(np.int32)
    np.left_shift(bits, 13, out=words, dtype=np.int32)
    words &= ~0x70000000
    out *= np.float32(2.0**112)
