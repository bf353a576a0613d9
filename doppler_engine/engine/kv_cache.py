"""The paged KV cache on the host: pools of pages, each sequence's page tables, and the prefix cache."""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from doppler_engine.arrays import Ints, ceil_div
from doppler_engine.backends.capacity import Capacity, first_visible
from doppler_engine.backends.interface import SavedPages


def prefix_keys(tokens: Sequence[int], page_size: int, before: bytes, edits: Callable[[int], bytes]) -> Iterator[bytes]:
    """A key for each whole page. It covers the key `before` it, which for a first page is the adapters' digest.

    `edits` gives the digest of the interventions in the page that begins at an index of `tokens`.
    """
    for start in range(0, len(tokens) - page_size + 1, page_size):
        page = struct.pack(f"<32s{page_size}I", before, *tokens[start : start + page_size])
        yield (before := hashlib.sha256(page + edits(start)).digest())


class PagePool:
    """Pages are counted by their users. One without users keeps its content, and its key, until it is needed."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._users = [0] * pages
        self._blank = list(range(pages - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed pages without users, oldest first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    def enlarge(self, pages: int) -> None:
        self._users += [0] * (pages - self.size)
        self._blank[:0] = range(pages - 1, self.size - 1, -1)
        self.size = pages

    @property
    def idle(self) -> int:
        """The pages that only the prefix cache keeps."""
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def has(self, key: bytes) -> bool:
        return key in self._page_by_key

    def count_idle(self, keys: Sequence[bytes]) -> int:
        """How many of these pages count as available, until they are shared."""
        return sum(self._page_by_key[key] in self._idle for key in keys)

    def share(self, key: bytes) -> int:
        page = self._page_by_key[key]
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
        self._users[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        # Last pages first: they are useless once an earlier one is gone.
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._key_by_page:
                    self._idle[page] = None
                else:
                    self._blank.append(page)


class PageHolder(Protocol):
    """The part of a plan that parking needs."""

    def read_pages(self, pool: int, pages: Ints) -> SavedPages: ...

    def write_pages(self, pool: int, pages: Ints, saved: SavedPages) -> None: ...


class _PoolTables:
    """One pool. With a window, a sequence is promised all that it may ever hold at once, so the pool cannot run out."""

    def __init__(self, capacity: Capacity, window: int | None, table: Ints) -> None:
        self.pool = PagePool(capacity.pool_pages(window))
        self.window = window
        self.held: dict[int, range] = {}  # by slot, the part of its table
        self._capacity = capacity
        self._table = table
        self._positions: dict[int, int] = {}

    def enlarge(self, capacity: Capacity, table: Ints) -> None:
        self._capacity, self._table = capacity, table
        self.pool.enlarge(capacity.pool_pages(self.window))

    def pages_of(self, slot: int) -> Ints:
        return self._table[slot, self.held[slot].start : self.held[slot].stop]

    def _needed_from(self, position: int) -> range:
        size = self._capacity.page_size
        return range(first_visible(position, self.window) // size, ceil_div(position, size))

    def _needed_after(self, pages: int) -> range:
        return self._needed_from(pages * self._capacity.page_size)

    def resumable(self, keys: Sequence[bytes]) -> set[int]:
        """The numbers of pages that a prompt could skip, because all that its next token sees is cached."""
        found, unbroken = {0}, 0
        for pages, key in enumerate(keys, start=1):
            unbroken = unbroken + 1 if self.pool.has(key) else 0
            if unbroken >= len(self._needed_after(pages)):
                found.add(pages)
        return found

    @property
    def spare(self) -> int:
        """What is free once each sequence that is still growing has one more page."""
        size = self._capacity.page_size
        return self.pool.available - sum(
            0 < held.stop * size < self._positions[slot] for slot, held in self.held.items()
        )

    def has_room(self, prompt: int, positions: int, skipped: Sequence[bytes]) -> bool:
        capacity = self._capacity
        if window := self.window:
            promised = sum(capacity.pages_promised(window, each) for each in (*self._positions.values(), positions))
            return promised + capacity.chunk_pages(window) <= self.pool.size
        return ceil_div(prompt, capacity.page_size) - len(skipped) <= self.spare - self.pool.count_idle(skipped)

    def open(self, slot: int, prompt: int, positions: int, skipped: Sequence[bytes]) -> None:
        self.held[slot], self._positions[slot] = self._needed_after(len(skipped)), positions
        self.pages_of(slot)[:] = [self.pool.share(skipped[index]) for index in self.held[slot]]
        if not self.window:
            self.grow(slot, prompt)

    def lacking(self, slot: int, stop: int) -> int:
        return max(0, ceil_div(stop, self._capacity.page_size) - self.held[slot].stop)

    def grow(self, slot: int, stop: int) -> None:
        if count := self.lacking(slot, stop):
            held = self.held[slot]
            self._table[slot, held.stop : held.stop + count] = [self.pool.take() for _ in range(count)]
            self.held[slot] = range(held.start, held.stop + count)

    def slide(self, slot: int, position: int) -> None:
        held, first = self.held[slot], self._needed_from(position).start
        if first > held.start:
            self.pool.release(self._table[slot, held.start : first].tolist())
            self.held[slot] = range(first, held.stop)

    def publish(self, slot: int, index: int, key: bytes) -> None:
        if index in self.held[slot]:
            self.pool.publish(int(self._table[slot, index]), key)

    def empty(self, slot: int) -> None:
        self.pool.release(self.pages_of(slot).tolist())
        self.held[slot] = range(0)

    def close(self, slot: int) -> None:
        self.empty(slot)
        del self.held[slot], self._positions[slot]


class BlockManager:
    """Only the pool without a window can run out, so that is what parking frees. The rest stays with the slot."""

    def __init__(self, capacity: Capacity, holders: Sequence[PageHolder]) -> None:
        self._page_size = capacity.page_size
        self._holders = holders
        self.tables = np.zeros((capacity.sequences, len(capacity.pools), capacity.pages_per_sequence), np.int64)
        self._pools = [
            _PoolTables(capacity, window, self.tables[:, pool]) for pool, window in enumerate(capacity.pools)
        ]
        self._sliding = [pool for pool in self._pools if pool.window]
        self._growing = next((pool for pool in self._pools if not pool.window), None)
        self.parked: dict[int, tuple[int, list[SavedPages]]] = {}  # by slot: how many pages, and each holder's copy

    def enlarge(self, capacity: Capacity) -> None:
        """Every page keeps its number."""
        sequences, pools, pages = self.tables.shape
        self.tables = np.pad(
            self.tables, [(0, capacity.sequences - sequences), (0, 0), (0, capacity.pages_per_sequence - pages)]
        )
        for pool in range(pools):
            self._pools[pool].enlarge(capacity, self.tables[:, pool])

    @property
    def idle_pages(self) -> int:
        return max(holdings.pool.idle for holdings in self._pools)

    @property
    def pages_in_use(self) -> list[int]:
        return [holdings.pool.size - holdings.pool.available for holdings in self._pools]

    def resumable(self, keys: Sequence[bytes]) -> set[int]:
        return set.intersection(*(pool.resumable(keys) for pool in self._pools))

    def shared_start(self, keys: Sequence[bytes]) -> int:
        """How many pages an earlier prompt had in common with this one, as far as any pool remembers."""
        return max(max(pool.resumable(keys)) for pool in self._pools)

    def open(self, slot: int, prompt: int, positions: int, skipped: Sequence[bytes]) -> bool:
        """Share the `skipped` pages and make room for the rest of the prompt, if there is room."""
        if self.parked or not all(pool.has_room(prompt, positions, skipped) for pool in self._pools):
            return False
        for pool in self._pools:
            pool.open(slot, prompt, positions, skipped)
        return True

    def can_grow(self, stops: dict[int, int]) -> bool:
        """Whether those slots can all hold pages up to those positions, with none parked."""
        if not (growing := self._growing):
            return True
        return not self.parked and sum(map(growing.lacking, stops, stops.values())) <= growing.pool.available

    def grow(self, slot: int, stop: int) -> bool:
        """Hold pages up to that position, if there are any."""
        if self._growing and self._growing.lacking(slot, stop) > self._growing.pool.available:
            return False
        for pool in self._pools:
            pool.grow(slot, stop)
        return True

    def slide(self, slot: int, position: int) -> None:
        """Return what that position no longer sees. Steps run in order, so those in flight may still read it."""
        for pool in self._sliding:
            pool.slide(slot, position)

    def publish(self, slot: int, span: range, keys: Sequence[bytes]) -> None:
        """Offer the pages that this span completes to later sequences, unless they were given back."""
        for index in range(span.start // self._page_size, min(span.stop // self._page_size, len(keys))):
            for pool in self._pools:
                pool.publish(slot, index, keys[index])

    def park(self, slot: int) -> None:
        """Nothing changes until every copy is on the host."""
        assert self._growing
        pool, pages = self._pools.index(self._growing), self._growing.pages_of(slot)
        self.parked[slot] = len(pages), [holder.read_pages(pool, pages) for holder in self._holders]
        self._growing.empty(slot)

    def unpark(self, slot: int, stop: int) -> bool:
        """Bring it back if it can then run up to `stop`. After a failure it is still parked, and holds no pages."""
        assert self._growing
        growing, (count, copies) = self._growing, self.parked[slot]
        if max(count, growing.lacking(slot, stop)) > growing.spare:
            return False
        growing.grow(slot, count * self._page_size)
        try:
            for holder, saved in zip(self._holders, copies, strict=True):
                holder.write_pages(self._pools.index(growing), growing.pages_of(slot), saved)
        except BaseException:
            growing.empty(slot)
            raise
        del self.parked[slot]
        return True

    def close(self, slot: int) -> None:
        self.parked.pop(slot, None)
        for pool in self._pools:
            pool.close(slot)


class Snapshots:
    """What the step being built reads or writes is pinned, so that the same step cannot hand it to another."""

    def __init__(self, capacity: Capacity) -> None:
        self._pool = PagePool(capacity.snapshots)
        self._first = capacity.own_state(capacity.sequences, 0)
        self._pinned: list[int] = []
        self._being_written: dict[bytes, int] = {}

    def enlarge(self, capacity: Capacity) -> None:
        self._pool.enlarge(capacity.snapshots)
        self._first = capacity.own_state(capacity.sequences, 0)

    def has(self, key: bytes) -> bool:
        return self._pool.has(key)

    def is_being_written(self, key: bytes) -> bool:
        return key in self._being_written

    def read(self, key: bytes) -> int:
        self._pinned.append(self._pool.share(key))
        return self._first + self._pinned[-1]

    def write(self, key: bytes) -> int | None:
        """A slot for it, unless it is there already or every slot is pinned."""
        if self.has(key) or self.is_being_written(key) or not self._pool.available:
            return None
        self._being_written[key] = self._pool.take()
        self._pinned.append(self._being_written[key])
        return self._first + self._pinned[-1]

    def finish_step(self) -> None:
        for key, slot in self._being_written.items():
            self._pool.publish(slot, key)
        self._pool.release(self._pinned)
        self._being_written, self._pinned = {}, []
