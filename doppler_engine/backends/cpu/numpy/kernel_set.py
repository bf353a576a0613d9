"""The NumPy kernel set. BLAS must be limited to one thread while an op is prepared or run."""

from collections.abc import Callable
from functools import partial

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.cpu import rowwise
from doppler_engine.backends.cpu.cache import Store
from doppler_engine.backends.cpu.kernel_set import Compute, Frame, KernelSet, Tensors, Update, weight_count
from doppler_engine.backends.cpu.numpy.attention import PagedAttention, TokenSlots
from doppler_engine.backends.cpu.numpy.matmul import Matrix
from doppler_engine.backends.cpu.recurrent import delta_scan
from doppler_engine.backends.cpu.rowwise import RopeAngles
from doppler_engine.backends.cpu.threads import ThreadPool, blas_build
from doppler_engine.backends.step import Step
from doppler_engine.config.sections import NumpyKernelsConfig
from doppler_engine.graph import ops
from doppler_engine.graph.parts import Axis


class NumpyKernelSet(KernelSet[Matrix]):
    folder, math = "numpy", rowwise.Math()

    def __init__(self, workers: ThreadPool, settings: NumpyKernelsConfig) -> None:
        super().__init__(workers)
        self.settings, self.libraries = settings, blas_build()

    def held_bytes(self, stack: Tensors) -> int:
        return 4 * weight_count(stack)

    def _load(self, stack: Tensors) -> Matrix:
        return Matrix(stack, self.settings)

    def _times_groups(self, groups: list[tuple[Matrix, slice]], x: Floats) -> Floats:
        """Even prompt tokens go row by row, since an expert gets too few of them to fill tiles."""
        out = np.empty((len(x), groups[0][0].height), np.float32)

        def work(job: tuple[Matrix, slice, slice]) -> None:
            matrix, members, band = job
            matrix.band_times_rows(band, x[members], out[members])

        self.workers.each([(matrix, members, band) for matrix, members in groups for band in matrix.row_bands], work)
        return out

    def product(self, matrix: Matrix, axis: Axis) -> Callable[[Floats, Frame], Floats]:
        return lambda x, frame: matrix.times_rows(x, self.workers)

    def update(self, a: Floats, b: Floats) -> Update:
        return lambda x: (b @ (a @ x[:, :, None]))[:, :, 0]

    def by_tokens(self, op: ops.Op, compute: Callable[..., Floats], *inputs: Floats) -> Floats:
        return self.workers.by_rows(compute, self.settings.tile_tokens, op.out.width, *inputs)

    def normalize(self, op: ops.Normalize) -> Compute:
        normalize = rowwise.normalizer(op.norm)
        return lambda frame: self.by_tokens(op, normalize, frame[op.x])

    def gate(self, op: ops.Gate) -> Compute:
        return lambda frame: self.by_tokens(op, partial(rowwise.gate, function=op.function), frame[op.x])

    def rope_and_cache(self, op: ops.RopeAndCache, hot: Store) -> Compute:
        return partial(self._rope_and_cache, op, hot, [rowwise.normalizer(norm) for norm in op.norms or ()])

    def _rope_and_cache(
        self, op: ops.RopeAndCache, hot: Store, norms: list[Callable[[Floats], Floats]], frame: Frame
    ) -> Floats:
        x, cache, angles = frame[op.x], op.cache, frame.once(RopeAngles, lambda: RopeAngles(frame.step.positions))
        out, size = np.empty((len(x), op.out.width), np.float32), self.settings.tile_tokens

        def work(first: int) -> None:
            own = slice(first, first + size)
            heads = x[own, : op.out.width + cache.heads * cache.head_dim].reshape(len(x[own]), -1, cache.head_dim)
            rotated, values = heads[:, : -cache.heads], heads[:, -cache.heads :]
            if norms:
                parts = zip(norms, np.split(rotated, [-cache.heads], axis=1), strict=True)
                rotated = np.concatenate([normalize(part) for normalize, part in parts], axis=1)
            if op.rotation:
                rotated = angles.rotate(rotated, op.rotation, own, backwards=False)
            out[own] = rotated.reshape(len(rotated), -1)
            for half, stored in zip(hot.halves, (rotated[:, -cache.heads :], values), strict=True):
                half.write(frame.cache_slots[own, hot.pool], stored)

        self.workers.each(range(0, len(x), size), work)
        return out

    def attend(self, op: ops.Attention, stores: list[Store], order: Ints) -> Compute:
        attention = PagedAttention(op, stores, self.workers)

        def attend(frame: Frame) -> Floats:
            queries, step = frame[op.rotated][:, : op.out.width] * np.float32(op.scale), frame.step
            return attention.of_generated(queries, frame.once(TokenSlots, lambda: TokenSlots(step, frame.cache_slots)))

        return attend

    def delta_scan(self, x: Floats, decays: Floats, strengths: Floats, states: Floats, step: Step) -> Floats:
        return delta_scan(x, decays, strengths, states, step, self.workers)
