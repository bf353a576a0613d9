"""The prefix cache's copies of recurrent state. Pages alone cannot resume a convolution or a delta net."""

from doppler_engine.backends.capacity import Capacity
from doppler_engine.runtime.pages import PagePool


class Snapshots:
    """What the step being built reads or writes is pinned, so that the same step cannot hand it to another."""

    def __init__(self, capacity: Capacity) -> None:
        self._pool = PagePool(capacity.snapshots)
        self._first = capacity.own_state(capacity.sequences, 0)
        self._pinned: list[int] = []
        self._being_written: dict[bytes, int] = {}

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
