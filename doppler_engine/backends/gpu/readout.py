"""The end of a step: the kernels that sample from or score the logits, and the small report that they leave."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Words, ceil_div
from doppler_engine.backends import arithmetic
from doppler_engine.backends.capacity import Capacity, Seating
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch, StepShape, padded, working_buffer
from doppler_engine.backends.gpu.programs import Gpu, Programs
from doppler_engine.backends.gpu.shaders import specialise
from doppler_engine.backends.gpu.step_layout import StepLayout
from doppler_engine.backends.interface import Merger
from doppler_engine.backends.sampler import MAX_LOGIT_GAP, Merge, Sampler, Strategy
from doppler_engine.backends.step import Draws, Step

Upload = tuple[BufferSpec, int, NDArray[Any]]


# These follow kernels/fragments/sampling.wgsl.
_THREADS = 256
_ROUNDS = 4
_SLICE_BYTES = 40
# More draws fill the device anyway, and longer slices then spend less of their time on reductions.
_FEW_DRAWS, _LONGER = 32, 8
_SAMPLER = struct.Struct("<2I2f4I4f")


class GpuReadout:
    def __init__(self, vocabulary: int, capacity: Capacity, slice_length: int) -> None:
        self._vocabulary, self._capacity = vocabulary, capacity
        # This follows kernels/fragments/report.wgsl.
        token = [("gap", "<f4"), ("id", "<u4")]
        self._report = np.dtype(
            [("is_finite", "<u4"), ("mass", "<u8"), ("tokens", token, (1 + capacity.top_logprobs,))]
        )
        self.reports = working_buffer("reports", capacity.outputs * self._report.itemsize, "lower scheduler.max_batch")
        self.last_drawn = working_buffer("last drawn tokens", 4 * capacity.sequences, "lower scheduler.max_batch")
        self._slice_length = max(slice_length, ceil_div(vocabulary, _THREADS))
        self._slices = ceil_div(vocabulary, self._slice_length)
        self._mask_words = 1 + ceil_div(vocabulary, 32)
        self._masked_rows = 0  # on the device, no row from this one on has a mask
        self._counts_draws = not capacity.draft_tokens
        self._counts: dict[int, Words] = {}  # by penalised sequence, where the host does the counting
        by_sequence = {"samplers": _SAMPLER.size, "biases": 4 * vocabulary, "counts": 4 * vocabulary}
        by_output = {
            "masks": 4 * self._mask_words,
            "adjusted": 4 * padded(vocabulary),
            "slices": _SLICE_BYTES * self._slices,
            "histograms": 4 * 2 * _ROUNDS * _THREADS,
        }
        self._buffers = {
            name: working_buffer(f"sampling {name}", size * rows, "lower scheduler.max_batch")
            for sizes, rows in ((by_sequence, capacity.sequences), (by_output, capacity.draws))
            for name, size in sizes.items()
        }
        self._buffers |= {"last_drawn": self.last_drawn, "reports": self.reports}
        self._needs = np.zeros((capacity.sequences, 3), bool)

    @property
    def buffers(self) -> list[BufferSpec]:
        return list(self._buffers.values()) if self._capacity.generates else [self.reports]

    def take_over(self, smaller: "GpuReadout") -> list[tuple[BufferSpec, BufferSpec]]:
        """Goes on with its sequences. Returns its buffers that last from step to step, each with its successor."""
        self._counts, self._needs[: len(smaller._needs)] = smaller._counts, smaller._needs
        lasting = ("samplers", "biases", "counts", "last_drawn") * self._capacity.generates
        return [(smaller._buffers[name], self._buffers[name]) for name in lasting]

    def dispatches(self, layout: StepLayout, logits: BufferSpec) -> list[Dispatch]:
        available = self._buffers | {"batch": layout.buffer, "logits": logits}
        sizes = {"batch": layout.bounds, "vocabulary": self._vocabulary, "stride": padded(self._vocabulary)}
        dispatches = self._sampling(available, sizes) if self._capacity.generates else []
        if self._capacity.scores:
            shader = specialise("score", **sizes, top_logprobs=self._capacity.top_logprobs)
            buffers = {name: available[name] for name in shader.bindings}
            dispatches.append(Dispatch("score", shader, buffers, lambda shape: shape.outputs - shape.draws))
        return dispatches

    def _sampling(self, available: dict[str, BufferSpec], sizes: dict[str, Any]) -> list[Dispatch]:
        length, slices = self._slice_length, self._slices
        if self._capacity.draws <= _FEW_DRAWS or slices == 1:
            return self._stages(available, sizes, length, range(1, self._capacity.draws + 1))
        few, many = range(1, _FEW_DRAWS + 1), range(_FEW_DRAWS + 1, self._capacity.draws + 1)
        return self._stages(available, sizes, length, few) + self._stages(available, sizes, _LONGER * length, many)

    def _stages(
        self, available: dict[str, BufferSpec], sizes: dict[str, Any], length: int, draws: range
    ) -> list[Dispatch]:
        common, slices = (
            sizes | {"slice_length": length, "max_logit_gap": MAX_LOGIT_GAP},
            ceil_div(self._vocabulary, length),
        )
        top_logprobs = self._capacity.top_logprobs

        def stage(kernel: str, groups: int, runs: Callable[[StepShape], bool], **parameters: Any) -> Dispatch:
            shader = specialise(kernel, **common, **parameters)
            buffers = {name: available[name] for name in shader.bindings}
            return Dispatch(
                kernel, shader, buffers, lambda shape: shape.draws * groups * (shape.draws in draws and runs(shape))
            )

        filters: dict[str, Callable[[StepShape], bool]] = {
            "top_k": lambda shape: shape.has_top_k,
            "top_p": lambda shape: shape.has_top_p,
        }
        return [
            stage("sample_scan", slices, lambda shape: True),
            stage("sample_sum", slices, lambda shape: True),
            *(
                stage("sample_histogram", slices, runs, kind=kind, round=number)
                for kind, runs in filters.items()
                for number in range(_ROUNDS)
            ),
            stage("sample_draw", slices, lambda shape: shape.is_random),
            stage("sample_finish", 1, lambda shape: True, top_logprobs=top_logprobs, counts_draws=self._counts_draws),
        ]

    def uploads(self, step: Step) -> Iterator[Upload]:
        """What these kernels need on the device before the step runs."""
        for sequence, sampler in step.new_samplers.items():
            yield from self._begin(sequence, sampler)
        for sequence, tokens in step.drafting.settled.items() if step.drafting else ():
            for token in tokens if sequence in self._counts else ():
                self._counts[sequence][token] += 2
                offset = 4 * (sequence * self._vocabulary + token)
                yield self._buffers["counts"], offset, self._counts[sequence][token : token + 1]
        if step.masks or self._masked_rows:
            masked_rows = max(step.masks, default=-1) + 1
            table = np.zeros((max(masked_rows, self._masked_rows), self._mask_words), np.uint32)
            for row, mask in step.masks.items():
                table[row, 0], table[row, 1:] = True, mask
            self._masked_rows = masked_rows
            yield self._buffers["masks"], 0, table

    def _begin(self, sequence: int, sampler: Sampler) -> Iterator[Upload]:
        settings, bias = sampler.settings, sampler.bias(self._vocabulary)
        top_k = sampler.top_k(self._vocabulary) or 0
        top_p = sampler.top_p or 0
        self._needs[sequence] = sampler.is_random, top_k, top_p
        packed = _SAMPLER.pack(
            *sampler.key,
            sampler.inverse_temperature,
            sampler.score_floor,
            top_k,
            top_p,
            bias is not None,
            sampler.is_penalised,
            settings.repetition_penalty,
            1 / settings.repetition_penalty,
            settings.presence_penalty,
            settings.frequency_penalty,
        )
        yield self._buffers["samplers"], sequence * _SAMPLER.size, np.frombuffer(packed, np.uint32)
        if bias is not None:
            yield self._buffers["biases"], sequence * bias.nbytes, bias
        self._counts.pop(sequence, None)
        if sampler.is_penalised:
            self._counts[sequence] = counts = np.zeros(self._vocabulary, np.uint32)
            counts[list(sampler.prompt)] = 1
            yield self._buffers["counts"], sequence * counts.nbytes, counts

    def needs(self, step: Step) -> list[bool]:
        """Whether any of the step's draws is random, has top-k, and has top-p."""
        return [any(column) for column in self._needs[step.sequences[step.outputs[: step.draws]]].T.tolist()]

    def read(self, data: bytes, outputs: int) -> Draws:
        reports = np.frombuffer(data, self._report, outputs)
        ids = reports["tokens"]["id"].astype(np.int64)
        with np.errstate(all="ignore"):
            logprobs = arithmetic.logprobs(reports["tokens"]["gap"], reports["mass"])
        return Draws(ids[:, 0], logprobs[:, 0], ids[:, 1:], logprobs[:, 1:], reports["is_finite"] != 0)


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
        self._device = gpu.device
        self._seat_bytes = 4 * padded(seating.widest)
        self._layout = StepLayout(capacity, gpu.kernels)
        self._sampling = GpuReadout(seating.vocabulary, capacity, gpu.kernels.sampling_slice)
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
        with self._device.errors("gathering an ensemble's logits"):
            parts = [(row * row_bytes, seat * self._seat_bytes, row_bytes) for row, seat in seats.items()]
            self._device.copy(logits.buffer, table, parts)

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
