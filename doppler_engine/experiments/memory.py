"""`doppler check --memory`: what a config would take on this machine. It loads no weights."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from doppler_engine.artifacts.outline import outlined
from doppler_engine.config.root import Config
from doppler_engine.engine.capacity import CoreOptions, place
from doppler_engine.engine.probes.observer import Observer
from doppler_engine.engine.sizing import Sizer, Workload
from doppler_engine.errors import refuse
from doppler_engine.experiments import store
from doppler_engine.graph.passes import with_interventions
from doppler_engine.loading.adapters import AdapterSet
from doppler_engine.loading.devices import Decisions
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.tasks.task import InferenceTask, RunContext, task_class


def memory_reports(configs: Iterable[Config[Any]]) -> Iterator[str]:
    with closing(ModelCache()) as models:
        for config in configs:
            if not issubclass(task_class(config), InferenceTask):
                raise refuse(
                    "task", f"--memory is for tasks that generate or score with one model, not {config.task.name}"
                )
            models.begin_run()
            task = task_class(config).create(config, RunContext(models, Decisions(), store.open_moved))
            assert isinstance(task, InferenceTask)
            if config.server:
                yield _report(task.model, models, CoreOptions.for_server(config.server), None)
            else:
                yield _report(task.model, models, task.options(), task.workload)


def _outlined(model: ResolvedModel) -> ResolvedModel:
    checkpoint, draft = outlined(model.checkpoint, model.config.model), model.draft and _outlined(model.draft)
    return replace(model, checkpoint=checkpoint, draft=draft, adapters=AdapterSet({}))


def _report(model: ResolvedModel, models: ModelCache, options: CoreOptions, workload: Workload | None) -> str:
    placement = place(model := _outlined(model), models)
    graph = with_interventions(Observer(model, placement.graphs[0], options).graph, model.interventions.needs.sites)
    sizer = Sizer(model, placement, graph, options)
    sizes = sizer.choose(sizer.demand(workload or Workload()), None, grows=not workload)
    footprint, backend = sizer.footprint(sizes), placement.backends[0]
    total, free = footprint.weights + footprint.cache + footprint.working, backend.free_bytes()
    pages = f"{sizes.pages:,} pages" + ", which grow with the requests" * bool(sizer.automatic and not workload)
    rows = [
        ("weights", footprint.weights, ""),
        ("cache", footprint.cache, pages),
        ("working", footprint.working, f"a batch of {sizes.sequences:,}, a prefill chunk of {sizes.prompt_tokens:,}"),
        ("total", total, f"on {backend.device.name}"),
        *([] if free is None else [("free", free, "too little" * (total > free))]),
    ]
    lines = [f"{name:<8}{size / 2**20:>9,.0f} MiB  {note}".rstrip() for name, size, note in rows]
    lines += ["WebGPU cannot tell how much is free"] * (free is None)
    lines += ["a buffer exceeds what this device can bind, so a run would be refused"] * bool(footprint.oversize)
    return "\n".join(lines)
