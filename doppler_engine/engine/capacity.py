"""What a core is built from: the graphs and backends of its models, and the sizes of its plan."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from doppler_engine.arrays import ceil_div
from doppler_engine.backends import int8
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.interface import Backend
from doppler_engine.config.sections import ProbeConfig, ServerConfig
from doppler_engine.engine.probes.probes import find_taps
from doppler_engine.engine.sequence import Sequence
from doppler_engine.errors import refuse
from doppler_engine.graph.edits import EditSite, covering_sites
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.adapters import AdapterSet
from doppler_engine.loading.allocation import cuda_cards
from doppler_engine.loading.gating import compression_of
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.loading.model_cache import ModelCache


class CoreOptions(NamedTuple):
    """What a core's requests ask for. Its plan has kernels and buffers for no more than that."""

    generates: bool
    scores: bool
    top_logprobs: int
    keeps_logits: bool = False  # the whole row behind each token comes to the host
    keeps_hidden: bool = False  # the last hidden states of probed requests do
    sites: tuple[EditSite, ...] = ()  # where interventions can act
    probes: tuple[ProbeConfig, ...] = ()  # of calls from Python

    @classmethod
    def of(cls, model: ResolvedModel) -> "CoreOptions":
        """A scored token is compared with the likeliest one."""
        sampling = model.config.sampling
        return cls(True, False, sampling.top_logprobs) if sampling else cls(False, True, 1)

    @classmethod
    def for_server(cls, server: ServerConfig) -> "CoreOptions":
        """Room for all that any request may ask for, so that none makes the core rebuild."""
        return cls(True, server.score_prompts, max(server.max_top_logprobs, int(server.score_prompts)))

    def covering(self, sequence: Sequence, top_logprobs: int) -> "CoreOptions":
        return self._replace(
            generates=self.generates or not sequence.targets,
            scores=self.scores or bool(sequence.targets),
            top_logprobs=max(self.top_logprobs, top_logprobs),
        )

    def with_sites(self, *sites: EditSite) -> "CoreOptions":
        return self._replace(sites=covering_sites((*self.sites, *sites))) if sites else self

    def with_probes(self, wanted: tuple[ProbeConfig, ...], in_use: Iterable[ProbeConfig]) -> "CoreOptions":
        """Every step pays for reading probes back, so those that no request uses go at the first chance."""
        if not (wanted or self.probes) or (wanted and set(wanted) <= set(self.probes)):
            return self
        needed = tuple(dict.fromkeys((*in_use, *wanted)))
        return self._replace(probes=needed) if wanted or not needed else self


class Sizes(NamedTuple):
    sequences: int
    prompt_tokens: int
    pages: int
    positions: int  # of the longest sequence, at most kv_cache.max_seq_len


class Placement(NamedTuple):
    """Of a model, and then of its draft if it has one."""

    graphs: list[Graph]
    backends: list[Backend]
    weights_reused: bool
    started: float  # when loading began, after any download
    sharers: int  # the workers that share the device's memory


def place(model: ResolvedModel, models: ModelCache) -> Placement:
    """Every tensor and adapter is checked before a backend opens, and every probe before a download."""
    if model.config.probes:
        find_taps(model.config.probes, model.outline(), model, "diagnostics.probes")
    parts = [model, *filter(None, [model.draft])]
    graphs = [part.graph(model.config.kv_cache.max_seq_len) for part in parts]
    if model.config.arithmetic.name == "int8" and not int8.integer_weights(graphs[0]):
        problem = f"int8 multiplies quantised weights, and {model.config.model.source} has none"
        raise refuse("arithmetic", f"{problem}; add model.quantize=q8_0, or use arithmetic=float32")
    model.adapters.check(graphs[0], model.config.model.source, AdapterSet({}))
    started, opened = time.perf_counter(), [models.backend(part.role, model.config) for part in parts]
    sharers = ceil_div(models.rank.of, max(1, len(cuda_cards()[0])) if model.config.backend.name == "cuda" else 1)
    return Placement(graphs, [backend for backend, _ in opened], opened[0][1], started, sharers)


def capacities(model: ResolvedModel, options: CoreOptions, sizes: Sizes) -> list[Capacity]:
    """The model's, and then its draft's."""
    capacity = capacity_of(model, options, sizes)
    # A draft's siblings are its likeliest other tokens.
    siblings = capacity.draft_siblings and capacity.draft_siblings + 1
    for_draft = replace(capacity, top_logprobs=siblings, generates=True, scores=False, traced=False)
    return [capacity, for_draft] if model.draft else [capacity]


def capacity_of(model: ResolvedModel, options: CoreOptions, sizes: Sizes) -> Capacity:
    config, specs = model.config, [part.spec for part in (model, model.draft) if part]
    cache, speculative = config.kv_cache, config.speculative
    if cache.name == "contiguous":  # one page for each sequence
        page_size, has_snapshots = cache.max_seq_len, False
    else:
        page_size = cache.page_size
        has_snapshots = cache.prefix_cache and any(spec.is_recurrent for spec in specs)
    return Capacity(
        sequences=sizes.sequences,
        prompt_tokens=sizes.prompt_tokens,
        draft_tokens=speculative.num_draft_tokens if speculative and speculative.name != "none" else 0,
        draft_siblings=speculative.max_rejection_retries if speculative and speculative.name == "draft" else 0,
        positions=sizes.positions,
        page_size=page_size,
        pages=sizes.pages,
        snapshots=sizes.sequences + 1 if has_snapshots else 0,
        windows=tuple(dict.fromkeys(window for spec in specs for window in spec.windows)),
        cache_dtype=cache.dtype,
        compression=compression_of(cache),
        top_logprobs=options.top_logprobs,
        generates=options.generates,
        scores=options.scores,
        traced=config.diagnostics.trace is not None,
    )
