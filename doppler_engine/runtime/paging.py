"""Which pages each running sequence holds. Layers with the same window share a pool and a page table."""

from collections.abc import Sequence

import numpy as np

from doppler_engine.arrays import Ints, ceil_div
from doppler_engine.backends.step import Capacity, first_visible
from doppler_engine.runtime.pages import PagePool


class _Holdings:
    """One pool. Without a window, a sequence takes all its pages at the start.

    With one, it takes and returns pages as it moves, so it is promised as many as it may ever hold at once.
    """

    def __init__(self, capacity: Capacity, window: int | None, table: Ints) -> None:
        self.pool = PagePool(capacity.pool_pages(window))
        self.window = window
        self._capacity = capacity
        self._table = table
        self._held: dict[int, range] = {}  # by slot, the part of its table
        self._promised: dict[int, int] = {}

    def _first_needed(self, position: int) -> int:
        return first_visible(position, self.window) // self._capacity.page_size

    def _needed_after(self, pages: int) -> range:
        return range(self._first_needed(pages * self._capacity.page_size), pages)

    def resumable(self, keys: Sequence[bytes]) -> set[int]:
        """The numbers of pages that a prompt could skip, because all that its next token sees is cached."""
        found, unbroken = {0}, 0
        for pages, key in enumerate(keys, start=1):
            unbroken = unbroken + 1 if self.pool.has(key) else 0
            if unbroken >= len(self._needed_after(pages)):
                found.add(pages)
        return found

    def has_room(self, positions: int, skipped: Sequence[bytes]) -> bool:
        most = self._capacity.pages_held(self.window, positions)
        if self.window:
            return sum(self._promised.values()) + most <= self.pool.size
        return most - len(skipped) <= self.pool.available - self.pool.count_idle(skipped)

    def open(self, slot: int, positions: int, skipped: Sequence[bytes]) -> None:
        self._held[slot] = shared = self._needed_after(len(skipped))
        self._table[slot, shared.start : shared.stop] = [self.pool.share(skipped[index]) for index in shared]
        self._promised[slot] = self._capacity.pages_held(self.window, positions)
        if not self.window:
            self.cover(slot, range(positions))

    def cover(self, slot: int, span: range) -> None:
        """Hold just what these positions see. Steps run in order, so those in flight may still read what goes back."""
        old, new = (
            self._held[slot],
            range(self._first_needed(span.start), ceil_div(span.stop, self._capacity.page_size)),
        )
        if new != old:
            self.pool.release(self._table[slot, old.start : new.start].tolist())
            self._table[slot, old.stop : new.stop] = [self.pool.take() for _ in range(old.stop, new.stop)]
            self._held[slot] = new

    def publish(self, slot: int, index: int, key: bytes) -> None:
        self.pool.publish(int(self._table[slot, index]), key)

    def close(self, slot: int) -> None:
        held = self._held.pop(slot)
        del self._promised[slot]
        self.pool.release(self._table[slot, held.start : held.stop].tolist())


class Paging:
    def __init__(self, capacity: Capacity) -> None:
        self._page_size = capacity.page_size
        self.tables = np.zeros((capacity.sequences, len(capacity.windows), capacity.pages_per_sequence), np.int64)
        self._pools = [
            _Holdings(capacity, window, self.tables[:, pool]) for pool, window in enumerate(capacity.windows)
        ]
        self._sliding = [pool for pool in self._pools if pool.window]

    @property
    def pages_in_use(self) -> list[int]:
        return [holdings.pool.size - holdings.pool.available for holdings in self._pools]

    def open(self, slot: int, positions: int, keys: Sequence[bytes]) -> int | None:
        """Make room for all its positions, and say how many the prefix cache has. None if there is no room."""
        skipped = keys[: max(set.intersection(*(pool.resumable(keys) for pool in self._pools)))]
        if not all(pool.has_room(positions, skipped) for pool in self._pools):
            return None
        for pool in self._pools:
            pool.open(slot, positions, skipped)
        return len(skipped) * self._page_size

    def cover(self, slot: int, span: range) -> None:
        for pool in self._sliding:
            pool.cover(slot, span)

    def publish(self, slot: int, span: range, keys: Sequence[bytes]) -> None:
        """Offer the prompt pages that this span completes to later sequences."""
        for index in range(span.start // self._page_size, min(span.stop // self._page_size, len(keys))):
            for pool in self._pools:
                pool.publish(slot, index, keys[index])

    def close(self, slot: int) -> None:
        for pool in self._pools:
            pool.close(slot)
