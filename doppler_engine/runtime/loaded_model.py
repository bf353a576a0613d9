"""A loaded model: what tasks and the public Engine both work with."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from doppler_engine.runtime.batcher import Batcher
from doppler_engine.runtime.devices import open_backend
from doppler_engine.runtime.prompts import Prompt
from doppler_engine.runtime.results import Result
from doppler_engine.runtime.sample import Sample
from doppler_engine.runtime.setup import Setup


class LoadedModel:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        config, graph = setup.config, setup.graph()
        started = time.perf_counter()
        with ExitStack() as resources:
            backend = open_backend(config)
            resources.callback(backend.close)
            self.plan = backend.compile(graph, setup.capacity, config.scheduler.run_ahead)
            resources.callback(self.plan.close)
            self._resources = resources.pop_all()
        self.load_seconds = time.perf_counter() - started
        self.batcher = Batcher(
            self.plan, setup.capacity, config.kv_cache.name == "paged" and config.kv_cache.prefix_cache
        )

    def complete(self, prompts: Iterable[Prompt], samples: int) -> Iterator[str | Result]:
        """For each sample in input order, the pieces of its text and then its result."""
        return self.batcher.run(Sample(self.setup, prompt, index) for prompt in prompts for index in range(samples))

    def close(self) -> None:
        self.batcher.stop("the engine is closed")
        self._resources.close()
