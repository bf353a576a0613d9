"""A known-answer test of a device's real kernels, and from that, where else a run's bits can be had."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from doppler_engine.artifacts.quantize import Encoded
from doppler_engine.artifacts.random_checkpoint import random_matrix
from doppler_engine.artifacts.tensor import Format
from doppler_engine.backends import int8
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.interface import DeviceInfo
from doppler_engine.backends.sampler import Sampler
from doppler_engine.backends.step import Step
from doppler_engine.config.load import bundled_choice
from doppler_engine.config.root import Config
from doppler_engine.config.sections import ArithmeticConfig, SamplingConfig
from doppler_engine.errors import RunError
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Builder, Graph
from doppler_engine.graph.parts import Activation, KvCache, Norm, Projection, Value
from doppler_engine.loading.devices import open_backend
from doppler_engine.models.rope import read_rope
from doppler_engine.storage import cache_folder, write_text
from doppler_engine.version import __version__

log = logging.getLogger(__name__)

# A release freezes these. Any change of a bit then needs the next number.
VERSIONS = {"float32": 1, "int8": 1, "bfloat16": 1}
ANY_DEVICE, THIS_DEVICE = "every conforming device", "this device"
_KNOWN_ANSWERS = {"float32": "5b083521497c6f5d", "int8": "cb73f445c652c07e"}
_FORMATS: dict[str, Format] = {"heads": "q8_0", "halves": "q4_k"}  # the other matrices are in bf16
_WIDTH, _HEAD_DIM, _PROMPT = 40, 8, 67  # the prompt crosses a block of keys, and takes the tiled kernels


def arithmetic_record(config: Config[Any], device: DeviceInfo, graphs: Iterable[Graph]) -> dict[str, Any]:
    """For the receipt of a resolved config."""
    name, scope = config.arithmetic.name, THIS_DEVICE
    if config.kernels and config.kernels.name != "numpy":
        if _remembered(config, device):
            scope = f"NVIDIA cards of {device.generation}" if name == "bfloat16" else ANY_DEVICE
        else:
            cure = "; kernels.fma=software may mend that" * (config.backend.name == "wgpu")
            log.warning(
                "%s fails the conformance test, so other devices will give other last bits%s", device.name, cure
            )
    kept = sorted({each.name for graph in graphs for each in int8.float_weights(graph)}) if name == "int8" else None
    return {"name": name, "version": VERSIONS[name], "same_bits_on": scope, "float32_matrices": kept}


def _remembered(config: Config[Any], device: DeviceInfo) -> bool:
    """A device is tested once for each driver and release."""
    key = device, config.backend.name, getattr(config.kernels, "fma", None), __version__, _known_answer(config)
    note = cache_folder("conformance") / hashlib.sha256(repr(key).encode()).hexdigest()
    with suppress(OSError):
        return note.read_bytes() == b"True"
    passes = conforms(config)
    with suppress(OSError, RunError):  # without a cache, it is only slower
        note.parent.mkdir(parents=True, exist_ok=True)
        write_text(note, str(passes))
    return passes


def conforms(config: Config[Any]) -> bool:
    return answer_of(config) == _known_answer(config)


def _tested(config: Config[Any]) -> ArithmeticConfig:
    """bfloat16 has no one answer, and shares all but its products with float32."""
    return ArithmeticConfig("float32") if config.arithmetic.name == "bfloat16" else config.arithmetic


def _known_answer(config: Config[Any]) -> str:
    return _KNOWN_ANSWERS[_tested(config).name]


def answer_of(config: Config[Any]) -> str:
    """The digest of what a resolved config's device makes of the test."""
    capacity = replace(Capacity.for_one_sequence(_PROMPT, positions=_PROMPT + 2), cache_dtype="f16", top_logprobs=1)
    config, digest = replace(config, arithmetic=_tested(config)), hashlib.sha256()
    with closing(open_backend(config)) as backend, closing(backend.compile(_graph(), capacity, 1)) as plan:
        for step in _steps():
            plan.submit(step)
            draws = plan.collect()
            # Adding zero settles the sign of a zero, which the arithmetic leaves open.
            for values in (plan.read_logits(), plan.observations.readback, draws.logprobs, draws.token_ids):
                digest.update((values + 0).tobytes())
    return digest.hexdigest()[:16]


def _graph() -> Graph:
    """A layer of a decoder, and a sum in which most values underflow."""
    graph = Builder()

    def linear(name: str, x: Value, outputs: int) -> Value:
        weight = random_matrix(outputs, x.width)
        if name in _FORMATS:
            weight = Encoded(weight.name, weight.shape, _FORMATS[name], weight)
        return graph.linear(name, x, Projection(weight, None))

    def normed(x: Value) -> Value:
        return graph.normalize("normed", x, Norm(random_matrix(_WIDTH), 1.0, None, 1e-5))

    table = random_matrix(_PROMPT + 2, _WIDTH)
    tiny = graph.emit(ops.Embed(graph.value("tiny", _WIDTH), table, 2.0**-120, False))
    tiny = graph.add("underflow", tiny, linear("tiny product", tiny, _WIDTH), 0.7)
    graph.emit(ops.Record(graph.like("recorded", tiny), tiny, tuple(range(_WIDTH))))

    x = graph.emit(ops.Embed(graph.value("x", _WIDTH), table, 30.0, False))
    cache = KvCache("cache", 1, _HEAD_DIM, None)
    rotation = read_rope(None, 10_000.0, 1.0, False, _HEAD_DIM, _PROMPT + 2, ()).rotation(_PROMPT + 2)
    heads = linear("heads", normed(x), 4 * _HEAD_DIM)
    rotated = graph.emit(ops.RopeAndCache(graph.value("rotated", 3 * _HEAD_DIM), heads, None, rotation, cache))
    attended = graph.emit(ops.Attention(graph.value("attended", 2 * _HEAD_DIM), rotated, cache, 30.0, None, None, None))
    x = graph.add("mixed", x, linear("projected", attended, _WIDTH), 0.7)
    gated = graph.emit(ops.Gate(graph.like("gated", x), linear("halves", normed(x), 2 * _WIDTH), Activation("silu")))
    graph.select_outputs("logits", graph.add("out", x, gated, 30.0))
    return graph.graph()


def _steps() -> Iterator[Step]:
    sampling = replace(bundled_choice("sampling", "greedy", SamplingConfig), temperature=0.8)
    for first, stop in ((0, _PROMPT), (_PROMPT, _PROMPT + 1), (_PROMPT + 1, _PROMPT + 2)):
        places, samplers = np.arange(first, stop), {} if first else {0: Sampler(sampling, (), (1, 2))}
        tables, last = np.zeros((1, 1, 1), np.int64), np.array([len(places) - 1])
        yield Step(places, places, np.zeros_like(places), tables, last, places[:0], samplers, {}, None, None, {})
