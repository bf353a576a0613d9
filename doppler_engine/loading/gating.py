"""Whether a tiered cache compresses. Unpacking costs arithmetic and saves traffic, so `auto` asks the device."""

import time
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from doppler_engine.artifacts.random_checkpoint import random_matrix
from doppler_engine.backends.capacity import Capacity, Compression
from doppler_engine.backends.interface import Backend
from doppler_engine.backends.step import Step
from doppler_engine.config.root import Config, decided
from doppler_engine.config.sections import GatingConfig, KvCacheConfig
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Builder
from doppler_engine.graph.parts import Projection
from doppler_engine.loading.devices import Decisions, open_backend


def resolve_gating(config: Config[Any], gating: GatingConfig, decisions: Decisions) -> Config[Any]:
    """Measures the ratio if `auto` needs it, and says what that comes to. Other modes drop their ratios."""
    key = "kv_cache.tiering.gating"
    if gating.mode != "auto":
        for name in ("min_alu_bw_ratio", "alu_bw_ratio"):
            if getattr(gating, name) is not None:
                reason = f"the mode is {gating.mode}, so no ratio counts"
                config = decisions.apply(config, f"{key}.{name}", None, reason)
        return config
    if (ratio := gating.alu_bw_ratio) == "auto":
        ratio = measure_ratio(config)
        config = decisions.apply(config, f"{key}.alu_bw_ratio", ratio, "FLOP per byte, measured on this device")
    verdict, relation = ("on", "reaches") if _is_open(replace(gating, alu_bw_ratio=ratio)) else ("off", "is below")
    reason = f"{ratio} FLOP per byte {relation} the minimum of {gating.min_alu_bw_ratio}"
    decisions.note("kv_cache.tiering.compression", verdict, reason)
    return config


def compression_of(cache: KvCacheConfig) -> Compression | None:
    """How a resolved cache compresses its older tokens, if it does."""
    if cache.name != "tiered" or not _is_open(cache.tiering.gating):
        return None
    keys, values = cache.tiering.compression.keys, cache.tiering.compression.values
    if keys == values == "none":
        return None
    return Compression(
        cache.tiering.hot_window, cache.dtype if keys == "none" else keys, cache.dtype if values == "none" else values
    )


def _is_open(gating: GatingConfig) -> bool:
    if gating.mode != "auto":
        return gating.mode == "force_on"
    assert gating.alu_bw_ratio is not None
    assert gating.min_alu_bw_ratio is not None
    return decided(gating.alu_bw_ratio) >= gating.min_alu_bw_ratio


# The matrix grows until a step is long enough to time, and too large for a fast device's caches.
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_ENOUGH_SECONDS = 0.05
_PRODUCTS = 8
_PROMPT_TOKENS = 256
_measured: dict[object, float] = {}


def measure_ratio(config: Config[Any]) -> float:
    """FLOP/s of the tiled product over bytes/s of the row product. A process measures each device once."""
    if (key := (config.backend, config.kernels)) not in _measured:
        with closing(open_backend(config)) as backend:
            _measured[key] = float(f"{_rate(backend, _PROMPT_TOKENS) / _rate(backend, 1):.3g}")
    return _measured[key]


def _rate(backend: Backend, tokens: int) -> float:
    capacity = Capacity.for_one_sequence(tokens, positions=tokens)
    places, none, tables = np.arange(tokens), np.empty(0, np.int64), np.zeros((1, 1, 1), np.int64)
    step = Step(places, places, np.zeros_like(places), tables, none, none, {}, {}, None, None, {})
    for side in _SIDES:
        matrix, graph = random_matrix(side, side), Builder()
        x = graph.emit(ops.Embed(graph.value("x", side), matrix, 1.0, False))
        for _ in range(_PRODUCTS):
            x = graph.linear("x", x, Projection(matrix, None))
        graph.select_outputs("out", x)
        with closing(backend.compile(graph.graph(), capacity, 1)) as plan:
            times = []
            for _ in range(4):
                started = time.perf_counter()
                plan.submit(step)
                plan.collect()
                times.append(time.perf_counter() - started)
            work = 2 * tokens * side * side if tokens > 1 else plan.memory.weight_bytes
        if min(times) >= _ENOUGH_SECONDS:
            break
    return _PRODUCTS * work / min(times)
