"""A loaded model: what tasks and the public Engine both work with."""

import time

from doppler_engine.backends.interface import Memory
from doppler_engine.runtime.machine import Machine
from doppler_engine.runtime.meter import Meter
from doppler_engine.runtime.residence import Residence
from doppler_engine.runtime.setup import Setup


class LoadedModel:
    """All that it holds belongs to the residence, which frees it."""

    def __init__(self, setup: Setup, residence: Residence) -> None:
        self.setup = setup
        config, graph = setup.config, setup.graph()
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
            if config.task.name == "bench"
            else (*settings, bool(config.reference), *(backend for backend, _ in models))
        )
        machine = residence.machine(key, lambda: Machine(setup, models))
        self.load_seconds = time.perf_counter() - started
        self.plan, self.batcher, self.observer = machine.plans[0], machine.batcher, machine.observer
        parts = [plan.memory for plan in machine.plans]
        self.memory = Memory(
            weight_bytes=sum(part.weight_bytes for part in parts),
            cache_bytes=sum(part.cache_bytes for part in parts),
            device_bytes=parts[0].device_bytes and sum(part.device_bytes or 0 for part in parts),
            weight_bytes_per_step=parts[0].weight_bytes_per_step,
        )

    def speeds(self, meter: Meter) -> dict[str, float | None]:
        return meter.speeds(self.observer.graph, self.memory, self.setup.capacity)
