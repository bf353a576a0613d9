"""A loaded model: what tasks and the public Engine both work with."""

import time

from doppler_engine.runtime.batcher import Batcher
from doppler_engine.runtime.diagnostics.observer import Observer
from doppler_engine.runtime.meter import Meter
from doppler_engine.runtime.residence import Residence
from doppler_engine.runtime.setup import Setup


class LoadedModel:
    """Closing it frees its plan. The weights belong to the residence."""

    def __init__(self, setup: Setup, residence: Residence) -> None:
        self.setup = setup
        config, capacity = setup.config, setup.capacity
        self.observer = Observer(config.diagnostics, setup.graph(), capacity.positions)
        started = time.perf_counter()
        backend, self.weights_reused = residence.backend(config, setup.checkpoint)
        self.plan = backend.compile(self.observer.graph, capacity, config.scheduler.run_ahead)
        self.load_seconds = time.perf_counter() - started
        prefix_cache = config.kv_cache.name == "paged" and config.kv_cache.prefix_cache
        self.batcher = Batcher(self.plan, capacity, prefix_cache, self.observer)

    def speeds(self, meter: Meter) -> dict[str, float | None]:
        return meter.speeds(self.observer.graph, self.plan.memory, self.setup.capacity)

    def close(self) -> None:
        self.batcher.stop("the engine is closed")
        self.plan.close()
