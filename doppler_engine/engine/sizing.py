"""Choosing the batch, the prefill chunk and the cache's pages that a config leaves to `auto`. None changes a result."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from doppler_engine.arrays import ceil_div
from doppler_engine.backends.interface import Footprint
from doppler_engine.engine import sequence
from doppler_engine.engine.capacity import CoreOptions, Placement, Sizes, capacities, capacity_of
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.loading.resolve import size_rules

SIZE_KEYS = ("scheduler.max_batch", "scheduler.prefill_chunk", "kv_cache.num_pages")


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


@dataclass
class Workload:
    """The sequences that a job will run, by their lengths alone."""

    together: int = 1  # so many must run at once
    least_chunk: int = 1
    groups: Counter[tuple[int, int, int]] = field(default_factory=Counter)  # by prompt, further tokens and samples
    digest: int = 0  # equal for jobs with the same prompts

    def add(self, prompt: Sequence[int], further: int = 0, samples: int = 1) -> None:
        self.groups[len(prompt), further, samples] += 1
        self.digest += hash(tuple(prompt))

    @classmethod
    def under_way(cls, sequences: Iterable[sequence.Sequence], ahead: int) -> "Workload":
        """Up to `ahead` tokens from where each is, since most end long before `max_tokens`."""
        samples: dict[int, list[sequence.Sequence]] = {}
        for each in sequences:
            samples.setdefault(id(each.prompt), []).append(each)
        workload = cls(together=max(1, sum(each.is_fed for group in samples.values() for each in group)))
        for group in samples.values():
            # An ensemble's member that is parked would stall the others, so it gets all of its pages at once.
            length = max(each.positions if each.is_fed else min(each.positions, each.known + ahead) for each in group)
            workload.groups[len(group[0].prompt), length - len(group[0].prompt), len(group)] += 1
        return workload


class Demand(NamedTuple):
    """A workload in pages."""

    shares: list[tuple[int, int]]  # what a sequence adds to the pool, largest first, and how many sequences do
    longest: int  # the most tokens that one sequence needs pages for
    reach: int  # the most that one may come to
    prompt_tokens: int
    kept_pages: int  # worth keeping in the prefix cache
    together: int
    least_chunk: int

    @property
    def sequences(self) -> int:
        return sum(count for _, count in self.shares)

    def pages_of(self, running: int) -> int:
        """For any `running` of its sequences."""
        pages = 0
        for share, count in self.shares:
            pages, running = pages + share * min(count, running), running - min(count, running)
        return pages


class Sizer:
    """Sizes follow the demand, and are then halved until they fit the device. Those that the config fixes stay."""

    def __init__(self, model: ResolvedModel, placement: Placement, graph: Graph, options: CoreOptions) -> None:
        """`graph` is the model's, with its observers and interventions."""
        self._model, self._placement, self._options = model, placement, options
        self.graphs, self._rules = [graph, *placement.graphs[1:]], size_rules()
        config = model.config
        cache, self._scheduler = config.kv_cache, config.scheduler
        self._device = self._rules["devices"]["host" if placement.backends[0].is_on_host else config.arithmetic.name]
        # A contiguous cache has a page for each sequence.
        self._pages = None if cache.name == "contiguous" else cache.num_pages
        self._shares_pages = cache.name != "contiguous" and cache.prefix_cache
        self._layout = capacity_of(model, options, Sizes(1, 1, 1, cache.max_seq_len))
        self._footprints: dict[Sizes, Footprint] = {}
        self._ceiling = inf
        stated = (self._scheduler.max_batch, self._scheduler.prefill_chunk, self._pages)
        self.automatic = [key for key, value in zip(SIZE_KEYS, stated, strict=True) if value == "auto"]
        self.most_sequences: int = self._device["max_batch"] if stated[0] == "auto" else stated[0]

    def tokens_ahead(self, steps: int) -> int:
        """Enough for that many steps, and for all that a window's pool promises a sequence."""
        layout = self._layout
        promised = (layout.pages_promised(window, layout.positions) for window in layout.pools if window)
        drawn = (steps + self._scheduler.run_ahead + 1) * (1 + layout.draft_tokens)
        return int(max(self._rules["tokens_ahead"], drawn, max(promised, default=0) * layout.page_size))

    def demand(self, workload: Workload, kept_pages: int = 0) -> Demand:
        """`kept_pages` are those that earlier work has left in the prefix cache."""
        layout, shares, longest, prompt_tokens = self._layout, Counter[int](), 1, 0
        for (prompt, further, samples), count in workload.groups.items():
            length = min(prompt + further, layout.positions)
            # Samples share their prompt's whole pages, though a window's pool promises each its own.
            shared = (prompt - 1) // layout.page_size * self._shares_pages
            share = ceil_div(length, layout.page_size) - shared + ceil_div(shared, samples)
            share = max([share, *(layout.pages_promised(window, length) for window in layout.pools if window)])
            shares[share] += count * samples
            longest = max(longest, length)
            prompt_tokens += count * (prompt * samples - shared * layout.page_size * (samples - 1))
        kept = kept_pages + sum(share * count for share, count in shares.items())
        kept = min(kept, ceil_div(self._rules["kept_tokens"], layout.page_size)) * self._shares_pages
        ordered = sorted(shares.items(), reverse=True)
        return Demand(ordered, longest, longest, prompt_tokens, kept, workload.together, workload.least_chunk)

    def choose(self, demand: Demand, held: Sizes | None, *, grows: bool, freed: int = 0) -> Sizes:
        """Nowhere less than `held`. If nothing fits, the least with which the longest sequence can run.

        What `grows` is rounded up, so that it does so seldom. `freed` bytes count as free.
        """
        running, chunk = self._wanted(demand, grows)

        def sizes(running: int, chunk: int, kept: int = 0) -> Sizes:
            own = self._sizes(demand._replace(kept_pages=kept), running, chunk, grows)
            return Sizes(*map(max, own, held or own))

        def cost(steps: tuple[int, int]) -> tuple[int, int]:
            footprint = self.footprint(sizes(*steps))
            return footprint.oversize, footprint.cache + footprint.working

        roomy = sizes(running, chunk, demand.kept_pages)
        if roomy == held or not self.automatic or self.fits(roomy, freed):
            return roomy
        while sizes(running, chunk) != held and not self.fits(sizes(running, chunk), freed):
            smaller = [(max(running // 2, demand.together), chunk)] * (running > demand.together)
            least = self._rules["least_chunk"] if cost((running, chunk))[0] else self._device["chunks"][0]
            if self._scheduler.prefill_chunk == "auto" and chunk // 2 >= max(least, demand.least_chunk):
                smaller.append((running, chunk // 2))
            if not smaller:
                break
            running, chunk = min(smaller, key=cost)
        return sizes(running, chunk)

    def _wanted(self, demand: Demand, grows: bool) -> tuple[int, int]:
        """How many sequences would run together, and in what chunks, if memory were no object."""
        running, chunk = min(power_of_two(demand.sequences), self.most_sequences), self._scheduler.prefill_chunk
        # More sequences than a given pool holds would only be parked.
        while isinstance(self._pages, int) and running > 1 and demand.pages_of(running // 2) >= self._pages:
            running //= 2
        if chunk == "auto":
            chunks, tokens = (
                self._device["chunks"],
                max(demand.prompt_tokens, grows * self._rules["unknown_prompt_tokens"]),
            )
            chunk = next((each for each in chunks if each >= tokens), chunks[-1])
            chunk = max(chunk, power_of_two(demand.least_chunk))
        return max(running, demand.together), chunk

    def _sizes(self, demand: Demand, running: int, chunk: int, grows: bool) -> Sizes:
        layout, batch = self._layout, self._scheduler.max_batch
        batch = running if batch == "auto" else batch
        if self._pages != "auto":
            return Sizes(batch, chunk, self._pages or batch, layout.positions)
        longest = ceil_div(demand.longest, layout.page_size)
        # The first of a prompt's samples takes more than its share.
        pages = demand.pages_of(running) + longest - demand.pages_of(1)
        if not self._options.generates:  # a scored sequence ends with its prompt
            in_flight = ceil_div((self._scheduler.run_ahead + 1) * chunk, layout.page_size)
            pages = min(pages, 2 * longest + in_flight + running)
        pages = max(pages, longest, demand.kept_pages, ceil_div(self._rules["least_cache_tokens"], layout.page_size))
        # Within the hot window, a tiered cache would be laid out as a plain one.
        hot = layout.compression.hot_window + 1 if layout.compression else 0
        positions = min(layout.positions, power_of_two(max(demand.reach, hot, self._rules["least_positions"])))
        return Sizes(batch, chunk, power_of_two(pages) if grows else pages, positions)

    def footprint(self, sizes: Sizes) -> Footprint:
        """Of the model and its draft."""
        if sizes not in self._footprints:
            own = capacities(self._model, self._options, sizes)
            parts = zip(self._placement.backends, self.graphs, own, strict=True)
            each = [backend.footprint(graph, capacity) for backend, graph, capacity in parts]
            self._footprints[sizes] = Footprint(*map(sum, zip(*each, strict=True)))
        return self._footprints[sizes]

    def note_loaded(self) -> None:
        self._footprints = {sizes: each._replace(unloaded_weights=0) for sizes, each in self._footprints.items()}

    def note_failure(self, sizes: Sizes) -> None:
        """The device had less memory than it seemed to."""
        self._ceiling = min(self._ceiling, self.plan_bytes(sizes) / 2)

    def plan_bytes(self, sizes: Sizes) -> int:
        return (footprint := self.footprint(sizes)).cache + footprint.working

    def fits(self, sizes: Sizes, freed: int = 0) -> bool:
        footprint, unknown = self.footprint(sizes), self._rules["unknown_memory"]
        if (free := self._placement.backends[0].free_bytes()) is None:
            room = max(unknown["bytes"], unknown["share_of_weights"] * footprint.weights)
        else:
            room = self._device["share"] * (free + freed - footprint.unloaded_weights) / self._placement.sharers
        return not footprint.oversize and self.plan_bytes(sizes) <= min(room, self._ceiling)
