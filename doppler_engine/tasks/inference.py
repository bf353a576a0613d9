"""What the tasks share that send samples through the scheduler."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from doppler_engine.engine.loaded_model import LoadedModel
from doppler_engine.engine.results import Row
from doppler_engine.engine.stats import acceptance
from doppler_engine.loading.model_cache import Residence
from doppler_engine.loading.resolve import Setup
from doppler_engine.tasks.metrics import quality_metrics
from doppler_engine.tasks.task import Loaded, Task, loading_figures


class InferenceTask(Task):
    model: LoadedModel
    input_files: tuple[Path, ...] = ()

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.config, self.decisions = setup.config, setup.decisions

    def load(self, residence: Residence) -> Loaded:
        self.model = model = LoadedModel(self.setup, residence)
        files = self.setup.files() | dict.fromkeys(self.input_files, "input")
        return Loaded(model.plan.device, model.kernel_digests, files, model.observer)

    def quality(self, results: Iterable[Row]) -> dict[str, Any]:
        return quality_metrics(results)

    def work_done(self) -> dict[str, Any]:
        """Token counts and speeds."""
        meter = self.model.batcher.meter
        return {**meter.counts(), **self.model.speeds(meter)}

    def metrics(self, results: Iterable[Row]) -> dict[str, Any]:
        model, work = self.model, self.work_done()
        loading = loading_figures(model.load_seconds, model.weights_reused, model.memory)
        return self.quality(results) | work | acceptance(work) | model.observer.expert_load.figures() | loading
