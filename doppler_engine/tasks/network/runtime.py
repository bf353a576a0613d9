"""What a network runs on: a machine for each model and each use of it, and the mergers of its ensembles."""

import time
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from doppler_engine.backends.capacity import TokenClass
from doppler_engine.backends.interface import Backend, Memory
from doppler_engine.config.sections import ProbeConfig
from doppler_engine.engine.ensembles.runner import Lockstep
from doppler_engine.engine.machine import Machine
from doppler_engine.graph.adaptation import refuse_misfit
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.adapters import warn_of_other_base
from doppler_engine.loading.resolve import Setup
from doppler_engine.tasks.network.experts import Expert, ExpertSet
from doppler_engine.tasks.task import loading_figures

_HIDDEN_STATES = ProbeConfig("hidden", "final_norm", None, None, None, "tensors")
_SECONDS_OF_SPEED: dict[str, TokenClass] = {
    "prefill_tokens_per_second": "prompt",
    "decode_tokens_per_second": "generated",
    "decode_gb_per_second": "generated",
}


class Use(NamedTuple):
    model: int
    purpose: Literal["generate", "score", "embed"]


class _Machines:
    """They outlive a run, and their prefix caches with them."""

    def __init__(self, parts: dict[Use, tuple[Setup, Backend, Graph]], merging: dict[int, list[Use]]) -> None:
        with ExitStack() as resources:
            self.by_use = {
                use: resources.enter_context(closing(Machine(setup, [(backend, graph)])))
                for use, (setup, backend, graph) in parts.items()
            }
            self.by_vocabulary = {
                width: resources.enter_context(
                    closing(Lockstep(parts[uses[0]][1], [self.by_use[use] for use in uses], width))
                )
                for width, uses in merging.items()
            }
            self._resources = resources.pop_all()

    def start_over(self) -> bool:
        return all(machine.start_over() for machine in self.by_use.values())

    def close(self) -> None:
        self._resources.close()


class ExpertRuntime:
    """It loads only what the voices need that are to generate and to score. All of it belongs to the residences."""

    def __init__(self, roster: ExpertSet, generating: Collection[str], scoring: Collection[str]) -> None:
        users: dict[Use, list[Setup]] = {}
        merging: dict[int, list[Use]] = {}
        for name, voice in roster.voices.items():
            # An ensemble scores a token at a time, as it generates.
            generates = name in generating or (name in scoring and voice.ensemble is not None)
            for member in voice.members if generates else ():
                users.setdefault(use := Use(member.model, "generate"), []).append(member.setup)
                if voice.ensemble and use not in merging.setdefault(voice.vocabulary, []):
                    merging[voice.vocabulary].append(use)
            if name in scoring and not voice.ensemble:
                users.setdefault(Use(voice.members[0].model, "score"), []).append(voice.members[0].setup)
        if roster.task.router and roster.task.router.vectors == "hidden":
            users[Use(0, "embed")] = [roster.models[0]]
        self._setups = {use: _setup_for(use, roster) for use in users}
        graphs = {use: setup.graph() for use, setup in self._setups.items()}
        adapters = {
            (adapter.digest, use.model): (adapter, use)
            for use, setups in users.items()
            for setup in setups
            for adapter, _ in setup.adapters.named.values()
        }
        for adapter, use in adapters.values():
            refuse_misfit(adapter, graphs[use])
            warn_of_other_base(adapter, self._setups[use].config.model.source)

        started, config = time.perf_counter(), roster.config
        backends = [
            residence.backend(config, model.checkpoint)
            for residence, model in zip(roster.residences, roster.models, strict=True)
        ]
        parts = {use: (setup, backends[use.model][0], graphs[use]) for use, setup in self._setups.items()}
        shapes = {use: (setup.capacity, setup.spec, backend) for use, (setup, backend, _) in parts.items()}
        key = shapes, merging, config.kernels, config.kv_cache, config.scheduler, config.diagnostics
        held = roster.residences[0].machine(key, lambda: _Machines(parts, merging))
        self.machines, self.locksteps = held.by_use, held.by_vocabulary
        for use, machine in self.machines.items():
            machine.batcher.hold(setup.adapters.choose(None) for setup in users[use])
        self._plans = {use: machine.plans[0] for use, machine in self.machines.items()}
        self.device = next(iter(self._plans.values())).device
        self._weights_reused = all(is_reused for _, is_reused in backends)
        self._load_seconds = time.perf_counter() - started

    def generator_of(self, member: Expert) -> Machine:
        return self.machines[Use(member.model, "generate")]

    @property
    def kernel_digests(self) -> dict[str, str]:
        parts = [plan.kernel_digests for plan in self._plans.values()]
        parts += [lockstep.merger.kernel_digests for lockstep in self.locksteps.values()]
        return {name: digest for part in parts for name, digest in part.items()}

    def figures(self) -> dict[str, Any]:
        """Counts, speeds and memory over all machines, and the load on the base model's own experts if it has any."""
        meters = {use: machine.batcher.meter for use, machine in self.machines.items()}
        counts = [meter.counts() for meter in meters.values()]
        found: dict[str, Any] = {name: sum(each[name] for each in counts) for name in counts[0]}
        speeds = {
            use: meter.speeds(self.machines[use].observer.graph, self._plans[use].memory, self._setups[use].capacity)
            for use, meter in meters.items()
        }
        for name, token_class in _SECONDS_OF_SPEED.items():
            seconds = {use: meter.seconds[token_class] for use, meter in meters.items()}
            amount = sum((speeds[use][name] or 0) * seconds[use] for use in meters)
            found[name] = amount / sum(seconds.values()) if amount else None
        firsts = (meter.first_token_seconds for meter in meters.values() if meter.first_token_seconds)
        found["time_to_first_token_seconds"] = min(firsts, default=None)
        if base := self.machines.get(Use(0, "generate")) or self.machines.get(Use(0, "score")):
            found |= base.observer.expert_load.figures()
        return found | loading_figures(self._load_seconds, self._weights_reused, self._memory())

    def _memory(self) -> Memory:
        """The plans of one model share its weights."""
        parts = {use: plan.memory for use, plan in self._plans.items()}
        weights = sum(
            max(part.weight_bytes for use, part in parts.items() if use.model == model)
            for model in {use.model for use in parts}
        )
        working = [part.device_bytes - part.weight_bytes for part in parts.values() if part.device_bytes]
        mergers = sum(lockstep.merger.device_bytes for lockstep in self.locksteps.values())
        return Memory(
            weight_bytes=weights,
            cache_bytes=sum(part.cache_bytes for part in parts.values()),
            device_bytes=weights + sum(working) + mergers if working else None,
            weight_bytes_per_step=0,
        )


def _setup_for(use: Use, roster: ExpertSet) -> Setup:
    model = roster.models[use.model]
    config = replace(model.config, sampling=None)
    if use.purpose == "generate":
        listed = [ensemble.agreement.top_k for ensemble in roster.task.ensembles if ensemble.agreement]
        top_logprobs = min(max([model.sampling.top_logprobs, *listed]), model.spec.vocabulary)
        config = replace(config, sampling=replace(model.sampling, top_logprobs=top_logprobs))
    elif use.purpose == "embed":
        config = replace(config, diagnostics=replace(config.diagnostics, probes=(_HIDDEN_STATES,)))
        if config.kv_cache.name != "contiguous":  # a cached token would be missing from the mean
            config = replace(config, kv_cache=replace(config.kv_cache, prefix_cache=False))
    return replace(model, config=config)
