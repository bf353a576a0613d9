"""Running hand-built graphs on a backend, below the scheduler."""

from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from doppler_engine import load_config
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.gpu.lowering.context import StepContext, Target
from doppler_engine.backends.gpu.lowering.lower import lower
from doppler_engine.backends.gpu.readout import GpuReadout
from doppler_engine.backends.sampler import Sampler
from doppler_engine.backends.step import NOWHERE, StateSlots, Step
from doppler_engine.config import sections
from doppler_engine.config.load import bundled_choice
from doppler_engine.loading.devices import open_backend
from tests.support import tiny
from tests.support.marks import GPU

STOCK = load_config(None, ["backend=numpy", "backend.threads=2", "kernels=numpy"])
COMPILED = replace(STOCK, kernels=sections.CompiledKernelsConfig("compiled", row_tile=8, tile_tokens=96))
GREEDY = Sampler(STOCK.sampling, (), (0, 0))
KERNEL_SETS = {name: bundled_choice("kernels", name, sections.KernelsConfig) for name in ("subgroup", "portable")}


@dataclass(frozen=True, eq=False)
class ArrayTensor(Tensor):
    values: np.ndarray

    def stored(self, start, stop):
        return self.values[start:stop]


def tensor(values, format="f32"):
    return ArrayTensor("test", values.shape, format, tiny.stored_as(values, format.upper()))


def capacity(**changes):
    return replace(Capacity.for_one_sequence(1, positions=4), **changes)


def in_int8(config):
    return replace(config, arithmetic=sections.ArithmeticConfig("int8"))


def on_gpu(kernels, **settings):
    backend = bundled_choice("backend", GPU, sections.BackendConfig)
    own = {name: value for name, value in settings.items() if GPU == "wgpu" or hasattr(backend, name)}
    return replace(STOCK, kernels=kernels, backend=replace(backend, **own))


@contextmanager
def compiled(config, graph, sizes):
    with closing(open_backend(config)) as backend, closing(backend.compile(graph, sizes, 2)) as plan:
        yield plan


def dispatches_of(graph, sizes, kernels, arithmetic="float32"):
    """What a plan would run, found without a device."""
    return lower(
        StepContext(graph, sizes, Target(kernels, 2**31, arithmetic)),
        GpuReadout(graph.logits.width, sizes, kernels.sampling_slice),
        (),
    )


def step(token_ids, positions, sequences, page_tables, samplers, masks=()):
    """A step in which every token is an output."""
    arrays = (
        np.array(values, np.int64)
        for values in (token_ids, positions, sequences, page_tables, range(len(token_ids)), ())
    )
    owners = np.array([owner for owner, _ in groupby(sequences)])
    return Step(
        *arrays,
        samplers,
        dict(masks),
        StateSlots(owners, owners, np.full(len(token_ids), NOWHERE)),
        None,
        {},
    )


def logits_of(config, graph, sizes, steps):
    rows = []
    with compiled(config, graph, sizes) as plan:
        for each in steps:
            plan.submit(each)
            plan.collect()
            rows.append(plan.read_logits())
    return np.concatenate(rows)


def with_product(kernels, kernel):
    """The set with every matrix on the `row` kernel, or on the `tiled` one."""
    return replace(kernels, product=(sections.ProductRuleConfig((), kernel),))
