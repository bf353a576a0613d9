"""Measuring a device's arithmetic-to-bandwidth ratio with the engine's own products."""

import time
from contextlib import closing

import numpy as np

from doppler_engine.artifacts.random_checkpoint import random_matrix
from doppler_engine.backends.capacity import Capacity, TokenClass
from doppler_engine.backends.interface import Backend
from doppler_engine.config.root import Config
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Builder
from doppler_engine.graph.parts import Projection
from doppler_engine.runtime.devices import open_backend
from doppler_engine.runtime.sequence import Sequence
from doppler_engine.runtime.steps import Chunk, build_step

# The matrix grows until a step is long enough to time, and too large for a fast device's caches.
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_ENOUGH_SECONDS = 0.05
_PRODUCTS = 8
_PROMPT_TOKENS = 256
_measured: dict[object, float] = {}


def measure_ratio(config: Config) -> float:
    """FLOP/s of the tiled product over bytes/s of the row product. A process measures each device once."""
    if (key := (config.backend, config.kernels)) not in _measured:
        with closing(open_backend(config)) as backend:
            _measured[key] = float(f"{_rate(backend, 'prompt') / _rate(backend, 'generated'):.3g}")
    return _measured[key]


def _rate(backend: Backend, token_class: TokenClass) -> float:
    tokens = _PROMPT_TOKENS if token_class == "prompt" else 1
    capacity = Capacity(
        sequences=1,
        prompt_tokens=tokens,
        draft_tokens=0,
        draft_siblings=0,
        positions=tokens,
        page_size=tokens,
        pages=1,
        snapshots=0,
        windows=(None,),
        cache_dtype="f32",
        compression=None,
        top_logprobs=0,
        scoring=False,
        traced=False,
    )
    share = Chunk(Sequence([], None, 0, [], None, slot=0), range(tokens), range(tokens), 0, 0, 0, {})
    step = build_step(token_class, [share], np.zeros((1, 1, 1), np.int64), has_state=False).step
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
            work = 2 * tokens * side * side if token_class == "prompt" else plan.memory.weight_bytes
        if min(times) >= _ENOUGH_SECONDS:
            break
    return _PRODUCTS * work / min(times)
