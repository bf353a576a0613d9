"""What a network runs on: a core for each of its models, and the runners of its ensembles."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

from doppler_engine.engine.capacity import CoreOptions
from doppler_engine.engine.core import load_core
from doppler_engine.engine.ensembles.runner import EnsembleRunner
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.tasks.metrics import work_metrics
from doppler_engine.tasks.network.experts import Expert, ExpertSet


class ExpertRuntime:
    """Loads only what the responders need that are to generate and to score. The model cache frees all of it."""

    def __init__(
        self, experts: ExpertSet, models: ModelCache, generating: Collection[str], scoring: Collection[str]
    ) -> None:
        task = experts.config.task
        writers, scorers = defaultdict[int, list[Expert]](list), defaultdict[int, list[Expert]](list)
        merged: defaultdict[int, dict[int, None]] = defaultdict(dict)  # the models of ensembles, by their vocabulary
        for name, responder in experts.responders.items():
            # An ensemble scores a token at a time, as it generates.
            for expert in responder.members if name in generating or (name in scoring and responder.ensemble) else ():
                writers[expert.number].append(expert)
                if responder.ensemble:
                    merged[responder.vocabulary][expert.number] = None
            if name in scoring and not responder.ensemble:
                scorers[responder.members[0].number].append(responder.members[0])
        embeds = [0] if task.router and task.router.vectors == "hidden" else []
        users = {number: writers[number] + scorers[number] for number in sorted({*writers, *scorers, *embeds})}
        for number, own in users.items():  # all are checked before any weights load
            model = experts.models[number]
            graph = model.graph(model.config.kv_cache.max_seq_len)
            for expert in own:
                expert.model.adapters.check(graph, model.config.model.source, model.adapters)
        listed = [ensemble.agreement.top_k for ensemble in task.ensembles if ensemble.agreement]
        self.cores = {}
        for number, own in users.items():
            model, scores = experts.models[number], bool(scorers[number]) or number in embeds
            top = min(max(model.sampling.top_logprobs, int(scores), *listed), model.spec.vocabulary)
            options = CoreOptions(bool(writers[number]), scores, top, keeps_hidden=number in embeds)
            self.cores[number] = load_core(model, models, options)
            self.cores[number].hold(expert.model.adapters.choose(None) for expert in own)
        self.ensembles: dict[int, EnsembleRunner] = {}
        for vocabulary, numbers in merged.items():
            cores = [self.cores[number] for number in numbers]
            build = partial(EnsembleRunner, cores, vocabulary)
            self.ensembles[vocabulary] = models.compiled(
                f"merger {vocabulary}", None, cores[0].placement.backends, build
            )

    @property
    def kernel_digests(self) -> dict[str, str]:
        parts = [core.kernel_digests for core in self.cores.values()]
        parts += [runner.merger.kernel_digests for runner in self.ensembles.values()]
        return {name: digest for part in parts for name, digest in part.items()}

    def metrics(self) -> dict[str, Any]:
        found = work_metrics(list(self.cores.values()))
        if found["peak_device_bytes"]:
            found["peak_device_bytes"] += sum(runner.merger.device_bytes for runner in self.ensembles.values())
        return found
