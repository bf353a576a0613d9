"""A loaded model: what tasks and the public Engine both work with."""

import time

from doppler_engine.runtime.batcher import Batcher
from doppler_engine.runtime.residence import Residence
from doppler_engine.runtime.setup import Setup


class LoadedModel:
    """Closing it frees its plan. The weights belong to the residence."""

    def __init__(self, setup: Setup, residence: Residence) -> None:
        self.setup = setup
        config, graph = setup.config, setup.graph()
        started = time.perf_counter()
        backend, self.weights_reused = residence.backend(config, setup.checkpoint)
        self.plan = backend.compile(graph, setup.capacity, config.scheduler.run_ahead)
        self.load_seconds = time.perf_counter() - started
        self.batcher = Batcher(
            self.plan, setup.capacity, config.kv_cache.name == "paged" and config.kv_cache.prefix_cache
        )

    def close(self) -> None:
        self.batcher.stop("the engine is closed")
        self.plan.close()
