"""The pool of cache pages, with the prefix cache."""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Sequence


def prefix_keys(prompt: Sequence[int], page_size: int, adapters_digest: bytes) -> list[bytes]:
    """A key for each whole page of a prompt. It covers the adapters, and all tokens up to the page's end."""
    keys, running = [], hashlib.sha256(adapters_digest.ljust(32))
    for start in range(0, len(prompt) - page_size + 1, page_size):
        running.update(struct.pack(f"<{page_size}I", *prompt[start : start + page_size]))
        keys.append(running.digest())
    return keys


class PagePool:
    """Pages are counted by their users. One without users keeps its content, and its key, until it is needed."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._users = [0] * pages
        self._blank = list(range(pages - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed pages without users, oldest first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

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
