"""Merging the logits of an ensemble's members, and drawing from the result. No logit leaves the device."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, get_args

import numpy as np

from doppler_engine.arrays import ceil_div
from doppler_engine.backends.capacity import Capacity, Seating
from doppler_engine.backends.gpu.dispatch import Dispatch, StepShape, padded, working_buffer
from doppler_engine.backends.gpu.programs import Gpu, Programs
from doppler_engine.backends.gpu.readout import SamplingReadout
from doppler_engine.backends.gpu.shaders import specialise
from doppler_engine.backends.gpu.step_layout import StepLayout
from doppler_engine.backends.gpu.wgpu.device import gpu_errors
from doppler_engine.backends.interface import Merger
from doppler_engine.backends.sampler import Merge, Strategy
from doppler_engine.backends.step import Draws, Step

_PROGRAM = "an ensemble's merge"
# These follow kernels/merge_logits.wgsl.
_TERM = np.dtype("<u4,<u4,<f4,<f4")
_MERGE = np.dtype("<u4,<f4,<u4,<u4")
_STRATEGIES = get_args(Strategy)


class DeviceLogits(NamedTuple):
    buffer: Any
    vocabulary: int


class GpuMerger(Merger):
    def __init__(self, seating: Seating, capacity: Capacity, gpu: Gpu) -> None:
        self._device = gpu.device.handle
        self._seat_bytes = 4 * padded(seating.widest)
        self._layout = StepLayout("generated", capacity, gpu.kernels)
        self._sampling = SamplingReadout(seating.vocabulary, capacity, gpu.kernels.sampling_slice)
        sizes = {
            "merges": capacity.sequences * _MERGE.itemsize,
            "terms": seating.seats * _TERM.itemsize,
            "seats": seating.seats * self._seat_bytes,
            "logits": capacity.sequences * 4 * padded(seating.vocabulary),
        }
        self._buffers = {
            name: working_buffer(f"the ensembles' {name}", size, "lower scheduler.max_batch")
            for name, size in sizes.items()
        }
        shader = specialise(
            "merge_logits",
            batch=self._layout.bounds,
            strategies=_STRATEGIES,
            vocabulary=seating.vocabulary,
            stride=padded(seating.vocabulary),
            seat_stride=padded(seating.widest),
        )
        groups = ceil_div(seating.vocabulary, shader.threads)
        buffers = self._buffers | {"batch": self._layout.buffer}
        merge = Dispatch("merge_logits", shader, buffers, lambda shape: shape.outputs * groups)
        self._programs = Programs(gpu, {_PROGRAM: [merge, *self._sampling.dispatches(self._layout, buffers["logits"])]})
        self.kernel_digests, self.device_bytes = self._programs.kernel_digests, self._programs.memory.device_bytes or 0

    def seat(self, logits: DeviceLogits, seats: Mapping[int, int]) -> None:
        table, row_bytes = self._programs.buffers[self._buffers["seats"]], 4 * padded(logits.vocabulary)
        with gpu_errors("gathering an ensemble's logits"):
            encoder = self._device.create_command_encoder()
            for row, seat in seats.items():
                encoder.copy_buffer_to_buffer(logits.buffer, row * row_bytes, table, seat * self._seat_bytes, row_bytes)
            self._device.queue.submit([encoder.finish()])

    def draw(self, step: Step, merges: Sequence[Merge]) -> Draws:
        programs = self._programs
        described = [
            (_STRATEGIES.index(merge.strategy), merge.inverse_temperature, stop - len(merge.terms), stop)
            for merge, stop in zip(merges, accumulate(len(merge.terms) for merge in merges), strict=True)
        ]
        terms = [tuple(term) for merge in merges for term in merge.terms]
        words, counts = self._layout.encode(step, {})
        for spec, offset, data in self._sampling.uploads(step):
            programs.write(spec, data, offset)
        programs.write(self._layout.buffer, words)
        programs.write(self._buffers["merges"], np.array(described, _MERGE).view(np.uint32))
        programs.write(self._buffers["terms"], np.array(terms, _TERM).view(np.uint32))
        programs.run(_PROGRAM, StepShape._make((*counts, *self._sampling.needs(step))))
        return self._sampling.read(bytes(programs.read(self._sampling.reports)), len(merges))

    def close(self) -> None:
        self._programs.close()
