"""The NumPy kernel set. BLAS may add in another order for another shape, so every token is a product of its own."""

from functools import partial

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.artifacts.tensor import row_ranges
from doppler_engine.backends import int8
from doppler_engine.backends.cpu import rowwise
from doppler_engine.backends.cpu.cache import Store
from doppler_engine.backends.cpu.kernel_set import Compute, Frame, KernelSet, Tensors, Update, weight_count
from doppler_engine.backends.cpu.numpy.attention import attend, attention_gradient
from doppler_engine.backends.cpu.recurrent import delta_scan, selective_scan
from doppler_engine.backends.cpu.threads import ThreadPool, blas_build
from doppler_engine.backends.planes import INTEGER_FORMATS
from doppler_engine.backends.step import Step
from doppler_engine.graph import ops
from doppler_engine.graph.training_ops import AttentionGradient

_BAND_FLOATS = 2**17  # of the rows that a thread takes, which stay in its cache while the tokens pass


class Matrix:
    """Weight matrices stacked into one float32 array."""

    def __init__(self, stack: Tensors) -> None:
        self.height, first = sum(tensor.shape[0] for tensor in stack), 0
        self.rows = np.empty((self.height, stack[0].shape[1]), np.float32)
        self.has_codes = np.repeat(
            [each.format in INTEGER_FORMATS for each in stack], [each.shape[0] for each in stack]
        )
        for tensor in stack:
            for start, stop in tensor.pieces():
                self.rows[first + start : first + stop] = tensor.widened(start, stop)
            first += tensor.shape[0]

    def rows_at(self, ids: Ints) -> Floats:
        return self.rows[ids]


class NumpyKernelSet(KernelSet[Matrix]):
    folder, math = "numpy", rowwise.Math()

    def __init__(self, workers: ThreadPool) -> None:
        super().__init__(workers)
        self.libraries = blas_build()

    def held_bytes(self, stack: Tensors) -> int:
        return 4 * weight_count(stack)

    def _load(self, stack: Tensors) -> Matrix:
        return Matrix(stack)

    def times(self, matrix: Matrix, x: Floats, in_int8: bool) -> Floats:
        if in_int8:
            codes, scales = int8.quantize(x)
            rounded = self.times(matrix, (codes * scales[..., None]).reshape(len(x), -1)[:, : x.shape[1]], False)
            return (
                rounded if matrix.has_codes.all() else np.where(matrix.has_codes, rounded, self.times(matrix, x, False))
            )
        out = np.empty((len(x), matrix.height), np.float32)

        def work(band: slice) -> None:
            out[:, band] = (matrix.rows[band] @ x[:, :, None])[:, :, 0]

        bands = row_ranges(0, matrix.height, max(1, _BAND_FLOATS // x.shape[1]))
        self.workers.each([slice(*band) for band in bands], work)
        return out

    def update(self, a: Floats, b: Floats) -> Update:
        return lambda x: (b @ (a @ x[:, :, None]))[:, :, 0]

    def normalize(self, op: ops.Normalize) -> Compute:
        normalize = rowwise.normalizer(op.norm)
        return lambda frame: normalize(frame[op.x])

    def gate(self, op: ops.Gate) -> Compute:
        return lambda frame: rowwise.gate(frame[op.x], op.function)

    def rope_and_cache(self, op: ops.RopeAndCache, hot: Store) -> Compute:
        norms, key_heads = [rowwise.normalizer(norm) for norm in op.norms or ()], op.cache.heads
        rotated = op.out.width // op.cache.head_dim

        def compute(frame: Frame) -> Floats:
            x = frame[op.x][:, : op.out.width + op.cache.value_heads * op.cache.head_dim]
            heads = x.reshape(len(x), -1, op.cache.head_dim).copy()
            queries, keys, values = np.split(heads, [rotated - key_heads, rotated], axis=1)
            for normalize, part in zip(norms, (queries, keys), strict=False):
                part[...] = normalize(part)
            if op.rotation:
                rowwise.rotate(heads[:, :rotated], op.rotation, frame.step.positions, backwards=False)
            for half, stored in zip(() if op.shares else hot.halves, (keys, values), strict=False):
                half.write(frame.cache_slots[:, hot.pool], stored)
            return heads[:, :rotated].reshape(len(x), -1)

        return compute

    def attend(self, op: ops.Attention, stores: list[Store], order: Ints) -> Compute:
        return partial(attend, op, stores, op.sinks.whole().reshape(op.cache.heads, -1, 1) if op.sinks else None)

    def delta_scan(self, x: Floats, decays: Floats, strengths: Floats, states: Floats, step: Step) -> Floats:
        return delta_scan(x, decays, strengths, states, step, self.workers)

    def selective_scan(self, x: Floats, decays: Floats, steps: Floats, states: Floats, step: Step) -> Floats:
        return selective_scan(x, decays, steps, states, step)

    def times_transposed(self, matrix: Matrix, dy: Floats) -> Floats:
        return dy @ matrix.rows

    def thin_product(self, left: Floats, right: Floats, has_lanes: bool) -> Floats:
        return left @ right

    def attention_gradient(self, op: AttentionGradient, order: Ints) -> Compute:
        return partial(attention_gradient, op)
