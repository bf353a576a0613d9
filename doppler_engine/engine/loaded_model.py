"""A loaded model: what tasks and the public Engine both work with."""

import time
from collections.abc import Iterable
from dataclasses import replace

from doppler_engine.backends.interface import Memory
from doppler_engine.engine.machine import Machine
from doppler_engine.engine.stats import StepStats
from doppler_engine.graph.adaptation import refuse_misfit
from doppler_engine.loading.adapters import AdapterSet, Scaled, warn_of_other_base
from doppler_engine.loading.model_cache import Residence
from doppler_engine.loading.resolve import Setup


class LoadedModel:
    """All that it holds belongs to the residence, which frees it."""

    def __init__(self, setup: Setup, residence: Residence) -> None:
        self.setup = setup
        config, graph = setup.config, setup.graph()
        self._graph = graph
        self._check(setup.adapters.named.values())
        draft_graph = setup.draft.graph(setup.capacity) if setup.draft else None
        started = time.perf_counter()
        backend, self.weights_reused = residence.backend(config, setup.checkpoint)
        models = [(backend, graph)]
        if setup.draft and draft_graph:
            models.append((residence.for_draft().backend(config, setup.draft.checkpoint)[0], draft_graph))
        settings = setup.capacity, setup.spec, config.kv_cache, config.scheduler, config.diagnostics, config.speculative
        # A benchmark must not find its prompts cached.
        key = (
            object()
            if config.task.name in ("bench", "tune")
            else (*settings, bool(config.reference), *(backend for backend, _ in models))
        )
        machine = residence.machine(key, lambda: Machine(setup, models))
        self.plan, self.batcher, self.observer = machine.plans[0], machine.batcher, machine.observer
        self._plans = machine.plans
        self.batcher.hold([setup.adapters.choose(None)])
        self.load_seconds = time.perf_counter() - started

    def _check(self, adapters: Iterable[Scaled]) -> None:
        for adapter, _ in adapters:
            refuse_misfit(adapter, self._graph)
            warn_of_other_base(adapter, self.setup.config.model.source)

    def use_adapters(self, adapters: AdapterSet) -> None:
        """For prompts that are prepared from now on. After a failure, all is as it was."""
        self._check(scaled for scaled in adapters.named.values() if scaled not in self.setup.adapters.named.values())
        self.batcher.hold([adapters.choose(None)])
        self.setup = replace(self.setup, adapters=adapters)

    @property
    def kernel_digests(self) -> dict[str, str]:
        return {name: digest for plan in self._plans for name, digest in plan.kernel_digests.items()}

    @property
    def memory(self) -> Memory:
        parts = [plan.memory for plan in self._plans]
        return Memory(
            weight_bytes=sum(part.weight_bytes for part in parts),
            cache_bytes=sum(part.cache_bytes for part in parts),
            device_bytes=parts[0].device_bytes and sum(part.device_bytes or 0 for part in parts),
            weight_bytes_per_step=parts[0].weight_bytes_per_step,
        )

    def speeds(self, meter: StepStats) -> dict[str, float | None]:
        return meter.speeds(self.observer.graph, self.memory, self.setup.capacity)
