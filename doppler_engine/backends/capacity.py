"""The most that a plan is ever asked to hold, and how its cache is laid out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from doppler_engine.arrays import ceil_div
from doppler_engine.graph.parts import KvCache

CacheFormat = Literal["f16", "f32", "int8", "int4"]
CACHE_BITS: dict[CacheFormat, int] = {"f32": 32, "f16": 16, "int8": 8, "int4": 4}


def first_visible(position: int, window: int | None) -> int:
    return max(0, position + 1 - window) if window else 0


def head_words(format: CacheFormat, head_dim: int) -> int:
    """The 32-bit words of one token's key or value head. Integer codes are followed by their float32 scale."""
    return ceil_div(head_dim * CACHE_BITS[format], 32) + format.startswith("int")


class Tier(NamedTuple):
    """A copy of a layer's keys and values, from which a query reads those of ages `youngest` up to `window`."""

    youngest: int
    window: int | None
    keys: CacheFormat
    values: CacheFormat

    def visible(self, first: int, last: int) -> range:
        """The keys that any query from position `first` to `last` reads here."""
        return range(first_visible(first, self.window), last + 1 - self.youngest)

    def formats(self, cache: KvCache) -> tuple[CacheFormat, ...]:
        """Of the keys, and of the values if the cache has any."""
        return (self.keys, self.values) if cache.has_values else (self.keys,)

    def token_bytes(self, cache: KvCache) -> int:
        return 4 * cache.heads * sum(head_words(format, cache.head_dim) for format in self.formats(cache))


class Compression(NamedTuple):
    hot_window: int
    keys: CacheFormat
    values: CacheFormat


@dataclass(frozen=True)
class Capacity:
    sequences: int
    prompt_tokens: int
    draft_tokens: int  # a sequence's chain of them in one step
    draft_siblings: int  # of each token in the chain
    positions: int
    page_size: int
    pages: int
    snapshots: int  # recurrent states that the prefix cache keeps
    windows: tuple[int | None, ...]  # of the attention layers
    cache_dtype: Literal["f16", "f32"]
    compression: Compression | None
    top_logprobs: int
    generates: bool
    scores: bool  # its steps may have `targets`
    traced: bool  # steps then time each of their kernels

    @classmethod
    def for_one_sequence(cls, prompt_tokens: int, positions: int) -> "Capacity":
        """The least that a graph can generate with: one page in float32, and no drafts."""
        return cls(
            sequences=1,
            prompt_tokens=prompt_tokens,
            draft_tokens=0,
            draft_siblings=0,
            positions=positions,
            page_size=positions,
            pages=1,
            snapshots=0,
            windows=(None,),
            cache_dtype="f32",
            compression=None,
            top_logprobs=0,
            generates=True,
            scores=False,
            traced=False,
        )

    @property
    def draws(self) -> int:
        """The most outputs that a step draws a token from."""
        return self.generates * self.sequences * (1 + self.draft_tokens * (1 + self.draft_siblings))

    @property
    def outputs(self) -> int:
        return self.draws + self.scores * self.prompt_tokens

    @property
    def decode_span(self) -> int:
        """The most tokens of one decoding sequence in a step. An accepted sibling is computed again in its place."""
        return 1 + self.draft_tokens * (1 + self.draft_siblings) + bool(self.draft_siblings)

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generates * self.sequences * self.decode_span

    def tiers(self, window: int | None) -> tuple[Tier, ...]:
        """Of a layer with that window, the oldest keys first."""
        dtype, compression = self.cache_dtype, self.compression
        if not compression or compression.hot_window >= min(window or self.positions, self.positions):
            return (Tier(0, window, dtype, dtype),)
        return Tier(compression.hot_window, window, *compression[1:]), Tier(0, compression.hot_window, dtype, dtype)

    @cached_property
    def all_tiers(self) -> tuple[Tier, ...]:
        return tuple(dict.fromkeys(tier for window in self.windows for tier in self.tiers(window)))

    @cached_property
    def pools(self) -> tuple[int | None, ...]:
        """Tiers with the same window share a pool of pages and a page table."""
        return tuple(dict.fromkeys(tier.window for tier in self.all_tiers))

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.positions, self.page_size)

    def pages_promised(self, window: int, positions: int) -> int:
        """The most that a sequence of that length holds of a window's pool, besides its share of a prefill chunk."""
        return min(ceil_div(positions, self.page_size), ceil_div(window + self.draft_tokens + 1, self.page_size) + 2)

    def chunk_pages(self, window: int) -> int:
        """What a window's pool keeps back for the chunk in flight."""
        ever_slides = self.pages_promised(window, self.positions) < self.pages_per_sequence
        return ceil_div(self.prompt_tokens, self.page_size) if ever_slides else 0

    def pool_pages(self, window: int | None) -> int:
        if window is None:
            return self.pages
        return min(self.pages, self.sequences * self.pages_promised(window, self.positions)) + self.chunk_pages(window)

    @cached_property
    def paged_slots(self) -> tuple[int, ...]:
        return tuple(self.pool_pages(window) * self.page_size for window in self.pools)

    def cache_slots(self, window: int | None) -> int:
        """After the pages come spare slots, for drafted siblings."""
        return self.pool_pages(window) * self.page_size + self.sequences * self.draft_tokens * self.draft_siblings

    def own_state(self, sequence: int, depth: int) -> int:
        """Where a sequence keeps its recurrent state after `depth` drafted tokens. Snapshots follow the last one's."""
        return sequence * (1 + self.draft_tokens) + depth

    @property
    def states(self) -> int:
        return self.own_state(self.sequences, 0) + self.snapshots

    def moved_states(self, larger: "Capacity") -> list[tuple[int, int, int]]:
        """For the sequences' states and for the snapshots: the first one here, its place in `larger`, and a count."""
        own = self.own_state(self.sequences, 0)
        return [(0, 0, own), *[(own, larger.own_state(larger.sequences, 0), self.snapshots)] * (self.snapshots > 0)]


class Seating(NamedTuple):
    """A merger's table, with a seat for the logits of each member. Heads may be padded to different widths."""

    seats: int
    vocabulary: int  # of the narrowest head, which is all that is merged
    widest: int
