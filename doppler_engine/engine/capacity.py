"""What a core is built from: the graphs and backends of its models, and the sizes of its plan."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from doppler_engine.backends import int8
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.interface import Backend
from doppler_engine.config.sections import ProbeConfig
from doppler_engine.engine.sequence import Sequence
from doppler_engine.errors import refuse
from doppler_engine.graph.edits import EditSite, covering_sites
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.adapters import AdapterSet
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


class Placement(NamedTuple):
    """Of a model, and then of its draft if it has one."""

    graphs: list[Graph]
    backends: list[Backend]
    weights_reused: bool
    started: float  # when loading began, after any download


def place(model: ResolvedModel, models: ModelCache) -> Placement:
    """Every tensor and adapter is checked before a backend opens."""
    parts = [model, *filter(None, [model.draft])]
    graphs = [part.graph(model.config.kv_cache.max_seq_len) for part in parts]
    if model.config.arithmetic.name == "int8" and not int8.integer_weights(graphs[0]):
        problem = f"int8 multiplies quantised weights, and {model.config.model.source} has none"
        raise refuse("arithmetic", f"{problem}; add model.quantize=q8_0, or use arithmetic=float32")
    model.adapters.check(graphs[0], model.config.model.source, AdapterSet({}))
    started, opened = time.perf_counter(), [models.backend(part.role, model.config) for part in parts]
    return Placement(graphs, [backend for backend, _ in opened], opened[0][1], started)


def capacity_of(model: ResolvedModel, options: CoreOptions) -> Capacity:
    config, specs = model.config, [part.spec for part in (model, model.draft) if part]
    cache, scheduler, speculative = config.kv_cache, config.scheduler, config.speculative
    if cache.name == "contiguous":  # one page for each sequence
        page_size, pages, has_snapshots = cache.max_seq_len, scheduler.max_batch, False
    else:
        page_size, pages = cache.page_size, cache.num_pages
        has_snapshots = cache.prefix_cache and any(spec.is_recurrent for spec in specs)
    return Capacity(
        sequences=scheduler.max_batch,
        prompt_tokens=scheduler.prefill_chunk,
        draft_tokens=speculative.num_draft_tokens if speculative and speculative.name != "none" else 0,
        draft_siblings=speculative.max_rejection_retries if speculative and speculative.name == "draft" else 0,
        positions=cache.max_seq_len,
        page_size=page_size,
        pages=pages,
        snapshots=scheduler.max_batch + 1 if has_snapshots else 0,
        windows=tuple(dict.fromkeys(window for spec in specs for window in spec.windows)),
        cache_dtype=cache.dtype,
        compression=compression_of(cache),
        top_logprobs=options.top_logprobs,
        generates=options.generates,
        scores=options.scores,
        traced=config.diagnostics.trace is not None,
    )
