"""Weights in float32, and a plan that interprets the fused graph."""

import hashlib
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.backends.interface import Backend, DeviceInfo, Memory, Plan
from doppler_engine.backends.numpy.attention import PagedStore, attend_generated, attend_prompt
from doppler_engine.backends.numpy.products import Matrix, Tiling
from doppler_engine.backends.numpy.sampling import SequenceSampler, log_softmax, most_likely
from doppler_engine.backends.numpy.workers import Workers
from doppler_engine.backends.step import LAST_DRAWN, Capacity, Draws, Step
from doppler_engine.config.views import NumpyKernels
from doppler_engine.errors import RunError
from doppler_engine.graph import ops
from doppler_engine.graph.fusion import fuse_products
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.lifetimes import assign_buffers


class NumpyBackend(Backend):
    def __init__(self, threads: int, kernels: NumpyKernels) -> None:
        self.kernels = kernels
        self.workers = Workers(threads)
        self._matrices: dict[tuple[Tensor, ...], Matrix] = {}

    def matrix(self, *tensors: Tensor) -> Matrix:
        if tensors not in self._matrices:
            self._matrices[tensors] = Matrix(tensors, self.kernels)
        return self._matrices[tensors]

    def compile(self, graph: Graph, capacity: Capacity, run_ahead: int) -> Plan:
        try:
            return NumpyPlan(self, fuse_products(graph), capacity)
        except MemoryError as error:
            raise RunError(f"not enough memory for the weights in float32 and the cache: {error}") from error

    def close(self) -> None:
        self._matrices.clear()
        self.workers.close()


class _Frame:
    """One step's inputs and the values computed so far."""

    def __init__(self, step: Step, capacity: Capacity, tile: int, buffers: dict[ops.Value, int]) -> None:
        self.step = step
        self.cache_slots = step.cache_slots(capacity.page_size)
        self.tiling = Tiling(step.positions, tile) if step.token_class == "prompt" else None
        self._buffers = buffers
        self._arrays: dict[int, Floats] = {}
        self._turns: dict[ops.Rotation, tuple[Floats, Floats]] = {}

    def turns(self, rotation: ops.Rotation) -> tuple[Floats, Floats]:
        """The factors of a head's two halves, and of those halves swapped, as [token, 1, half, pair]."""
        if rotation not in self._turns:
            cos, sin = rotation.table[self.step.positions, None].transpose(3, 0, 1, 2)
            self._turns[rotation] = np.stack([cos, cos], axis=2), np.stack([-sin, sin], axis=2)
        return self._turns[rotation]

    def __getitem__(self, value: ops.Value) -> Floats:
        return self._arrays[self._buffers[value]]

    def __setitem__(self, value: ops.Value, array: Floats) -> None:
        self._arrays[self._buffers[value]] = np.ascontiguousarray(array)


class NumpyPlan(Plan):
    max_in_flight = 1

    def __init__(self, backend: NumpyBackend, graph: Graph, capacity: Capacity) -> None:
        self._backend = backend
        self._graph = graph
        self._capacity = capacity
        self._buffers = assign_buffers(graph)
        self._stores = {cache: PagedStore(cache, capacity) for cache in graph.caches}
        self._held: set[Matrix] = set()
        self._multiplied: set[Matrix] = set()
        self._program = [(op.out, self._compile(op)) for op in graph.ops]
        self._samplers: dict[int, SequenceSampler] = {}
        self._last_drawn = np.zeros(capacity.sequences, np.int64)
        self._logits = np.empty((0, graph.logits.width), np.float32)
        self._draws: list[Draws] = []
        self.device = DeviceInfo(_processor_name(), backend.workers.blas_build())
        self.kernel_digests = {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in sorted(Path(__file__).parent.glob("*.py"))
        }
        self.memory = Memory(
            weight_bytes=sum(matrix.rows.nbytes for matrix in self._held | self._multiplied),
            cache_bytes=sum(store.pages.nbytes for store in self._stores.values()),
            device_bytes=None,
            weight_bytes_per_step=sum(matrix.rows.nbytes for matrix in self._multiplied),
        )

    def __str__(self) -> str:
        return "\n".join(
            f"{op.out.name}: {type(op).__name__} [{op.out.axis}, {op.out.width}]" for op in self._graph.ops
        )

    def submit(self, step: Step) -> None:
        frame = _Frame(step, self._capacity, self._backend.kernels.tile_tokens, self._buffers)
        with self._backend.workers.single_threaded_blas(), np.errstate(all="ignore"):
            for out, compute in self._program:
                wanted = out.axis == "tokens" or len(step.outputs)
                frame[out] = compute(frame) if wanted else np.empty((0, out.width), np.float32)
            self._logits = frame[self._graph.logits]
            if self._capacity.scoring:
                self._logits = self._logits[step.outputs]
            self._draws.append(self._draw(step))

    def collect(self) -> Draws:
        return self._draws.pop(0)

    def read_logits(self) -> Floats:
        return self._logits

    def close(self) -> None:
        for held in (self._program, self._stores, self._held, self._multiplied, self._samplers):
            held.clear()

    def _compile(self, op: ops.Op) -> Callable[[_Frame], Floats]:
        match op:
            case ops.Embed():
                self._held.add(table := self._backend.matrix(op.table))
                return partial(self._embed, table)
            case ops.RmsNorm():
                gain = op.norm.gain.whole()
                return lambda frame: _rms_norm(frame[op.x], gain, op.norm.eps)
            case ops.Product(norm=None):
                self._multiplied.add(matrix := self._backend.matrix(*(part.weight for part in op.projections)))
                return partial(self._product, op, matrix, ops.stacked_bias(op.projections))
            case ops.Attend():
                return partial(self._attend, op)
            case ops.SelectOutputs():
                return lambda frame: frame[op.x][frame.step.outputs]
        raise NotImplementedError(f"{type(op).__name__} runs only as part of a product")

    def _embed(self, table: Matrix, frame: _Frame) -> Floats:
        step = frame.step
        return table.rows[np.where(step.token_ids == LAST_DRAWN, self._last_drawn[step.sequences], step.token_ids)]

    def _product(self, op: ops.Product, matrix: Matrix, bias: Floats | None, frame: _Frame) -> Floats:
        workers = self._backend.workers
        if frame.tiling and op.x.axis == "tokens":
            y = matrix.times_tiles(frame[op.x], frame.tiling, workers)
        else:
            y = matrix.times_rows(frame[op.x], workers)
        if bias is not None:
            y += bias
        match op.epilogue:
            case ops.ThenAdd(residual):
                return y + frame[residual]
            case ops.ThenSwiGlu():
                gate, up = y[:, : op.out.width], y[:, op.out.width :]
                return np.asarray(gate / (1 + np.exp(-gate)) * up)
            case ops.ThenRotateAndStore(rotation, cache):
                heads = y.reshape(len(y), -1, cache.head_dim)
                _rotate(heads[:, : -cache.heads], *frame.turns(rotation))
                keys_and_values = heads[:, -2 * cache.heads :].reshape(len(y), 2, cache.heads, -1)
                self._stores[cache].write(frame.cache_slots, keys_and_values)
                return heads[:, : -2 * cache.heads].reshape(len(y), -1)
        return y

    def _attend(self, op: ops.Attend, frame: _Frame) -> Floats:
        queries, store = frame[op.queries] * np.float32(op.scale), self._stores[op.cache]
        if frame.tiling:
            return attend_prompt(queries, store, frame.step, frame.tiling.size, self._backend.workers)
        return attend_generated(queries, store, frame.step, self._backend.workers)

    def _draw(self, step: Step) -> Draws:
        count, vocabulary = self._logits.shape
        self._samplers |= {
            sequence: SequenceSampler(sampler, vocabulary) for sequence, sampler in step.new_samplers.items()
        }
        top = self._capacity.top_logprobs
        draws = Draws(
            token_ids=np.zeros(count, np.int64),
            logprobs=np.zeros(count, np.float32),
            top_token_ids=np.zeros((count, top), np.int64),
            top_logprobs=np.zeros((count, top), np.float32),
            finite=np.asarray(np.isfinite(self._logits).all(axis=1)),
        )

        def draw_row(row: int) -> None:
            logits, source = self._logits[row], step.outputs[row]
            if self._capacity.scoring:
                token = int(step.targets[row])
            else:
                sequence = int(step.sequences[source])
                token = self._samplers[sequence].draw(logits, int(step.positions[source]) + 1)
                self._last_drawn[sequence] = token
            logprobs = log_softmax(logits)
            draws.token_ids[row] = token
            draws.logprobs[row] = logprobs[token]
            draws.top_token_ids[row] = most_likely(logits, top)
            draws.top_logprobs[row] = logprobs[draws.top_token_ids[row]]

        self._backend.workers.each(np.flatnonzero(draws.finite).tolist(), draw_row)
        return draws


def _rms_norm(x: Floats, gain: Floats, eps: float) -> Floats:
    return np.asarray(x / np.sqrt((x * x).sum(axis=1, keepdims=True) / x.shape[1] + eps) * gain)


def _rotate(heads: Floats, own: Floats, swapped: Floats) -> None:
    halves = heads.reshape(*heads.shape[:2], 2, -1)
    crossed = halves[:, :, ::-1] * swapped
    halves *= own
    halves += crossed


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.is_file() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
