"""The compiled plans and what schedules them. They outlive a run, and the prefix cache with them."""

from contextlib import ExitStack, closing
from dataclasses import replace

from doppler_engine.backends.interface import Backend
from doppler_engine.engine.core import Batcher
from doppler_engine.engine.probes.observer import Observer
from doppler_engine.engine.scheduler import Scheduler
from doppler_engine.engine.speculation.drafters import Drafter, ModelDrafter, NgramDrafter
from doppler_engine.engine.speculation.verifier import Verifier
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.resolve import Setup


class Machine:
    def __init__(self, setup: Setup, models: list[tuple[Backend, Graph]]) -> None:
        """`models` is the target, and then the draft model if there is one."""
        config, capacity = setup.config, setup.capacity
        (backend, graph), *drafts = models
        self.observer = Observer(config.diagnostics, graph, capacity.positions, bool(config.reference))
        with ExitStack() as resources:
            self.plans = [
                resources.enter_context(
                    closing(backend.compile(self.observer.graph, capacity, config.scheduler.run_ahead))
                )
            ]
            # A draft's siblings are its likeliest other tokens.
            for_drafts = replace(
                capacity, top_logprobs=capacity.draft_siblings and capacity.draft_siblings + 1, traced=False
            )
            for backend, graph in drafts:
                self.plans.append(
                    resources.enter_context(closing(backend.compile(graph, for_drafts, config.scheduler.run_ahead)))
                )
            self._resources = resources.pop_all()
        self.scheduler = scheduler = Scheduler(capacity, setup.has_prefix_cache, setup.has_state, self.plans)
        drafter: Drafter | None = None
        if config.speculative and config.speculative.name == "ngram":
            drafter = NgramDrafter(config.speculative)
        elif config.speculative and config.speculative.name == "draft":
            drafter = ModelDrafter(self.plans[1], scheduler, config.speculative.temperature, drafts[0][1].logits.width)
        verifier = Verifier(scheduler, drafter, setup.spec.vocabulary) if drafter else None
        self.batcher = Batcher(self.plans[0], scheduler, verifier, self.observer)

    def start_over(self) -> bool:
        return self.batcher.start_over()

    def close(self) -> None:
        self.batcher.stop("the engine is closed")
        self._resources.close()
