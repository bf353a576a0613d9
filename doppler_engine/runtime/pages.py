"""The pool of cache pages, with the prefix cache."""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Sequence


def prefix_keys(prompt: Sequence[int], page_size: int) -> list[bytes]:
    """A key for each whole page of a prompt. It covers all tokens up to the page's end."""
    keys, running = [], hashlib.sha256()
    for start in range(0, len(prompt) - page_size + 1, page_size):
        running.update(struct.pack(f"<{page_size}I", *prompt[start : start + page_size]))
        keys.append(running.digest())
    return keys


class PagePool:
    """Pages are counted by their users. One without users keeps its content, and its key, until it is needed."""

    def __init__(self, pages: int) -> None:
        self._users = [0] * pages
        self._blank = list(range(pages - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed pages without users, oldest first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def acquire(self, count: int, keys: Sequence[bytes]) -> tuple[list[int], int] | None:
        """`count` pages and how many of them, at the start, already hold `keys`; None if there is no room."""
        shared = []
        for key in keys:
            if key not in self._page_by_key:
                break
            shared.append(self._page_by_key[key])
        if count - len(shared) > self.available - sum(page in self._idle for page in shared):
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = shared + [self._take() for _ in range(count - len(shared))]
        for page in pages:
            self._users[page] += 1
        return pages, len(shared)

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

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        page, _ = self._idle.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page
