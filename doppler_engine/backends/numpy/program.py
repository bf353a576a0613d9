"""A graph as a list of functions, with the caches and states that they use."""

from collections.abc import Callable
from functools import partial

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.capacity import Capacity, TokenClass
from doppler_engine.backends.interface import Memory
from doppler_engine.backends.numpy import rowwise
from doppler_engine.backends.numpy.adapters import AdaptedTokens
from doppler_engine.backends.numpy.attention import Attention, TokenSlots
from doppler_engine.backends.numpy.cache import Store, write_tiers
from doppler_engine.backends.numpy.products import Matrices, Matrix, times_experts, weight_stacks
from doppler_engine.backends.numpy.recurrent import convolve, delta_scan
from doppler_engine.backends.numpy.rotation import Turns
from doppler_engine.backends.numpy.tiling import BLOCK_ROWS, Tiling, alike_rows, by_blocks, by_tiles
from doppler_engine.backends.numpy.workers import Workers
from doppler_engine.backends.step import Step
from doppler_engine.config.views import decided
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.parts import Columns, Value, stacked_bias


class Frame:
    """One step's inputs and the values computed so far."""

    def __init__(
        self,
        step: Step,
        token_ids: Ints,
        capacity: Capacity,
        tile_rows: dict[TokenClass, list[Ints]],
        buffers: dict[Value, int],
        ledger_width: int,
    ) -> None:
        self.step = step
        self.token_ids = token_ids
        self.cache_slots = step.cache_slots(capacity)
        self.token_slots = TokenSlots(step, self.cache_slots)
        self.tiling = Tiling(step.positions, tile_rows["prompt"]) if step.token_class == "prompt" else None
        self.row_tilings = {
            axis: Tiling(positions, tile_rows["generated"])
            for axis, positions in (("tokens", step.positions), ("outputs", step.positions[step.outputs]))
            if "generated" in tile_rows and len(positions)
        }
        self.ledger = np.zeros((len(token_ids), ledger_width), np.float32)
        self.adapted: list[AdaptedTokens] = []
        self.turns = Turns(step.positions)
        self._buffers = buffers
        self._arrays: dict[int, Floats] = {}

    def __getitem__(self, part: Value | Columns) -> Floats:
        if isinstance(part, Columns):
            return self[part.value][:, part.start : part.start + part.width]
        return self._arrays[self._buffers[part]]

    def __setitem__(self, value: Value, array: Floats) -> None:
        self._arrays[self._buffers[value]] = np.ascontiguousarray(array)


Compute = Callable[[Frame], Floats]


class Program:
    def __init__(self, graph: Graph, capacity: Capacity, matrices: Matrices, workers: Workers) -> None:
        self._matrices = matrices
        self._workers = workers
        self._ledger = graph.ledger
        self._stores = {
            cache: [Store(cache, tier, capacity) for tier in capacity.tiers(cache.window)] for cache in graph.caches
        }
        self._states = {state: np.zeros((capacity.states, *state.shape), np.float32) for state in graph.states}
        self._share_read: dict[Matrix, float] = {}
        self._tiled_shapes: set[tuple[int, int]] = set()
        workers.each(weight_stacks(graph.ops), lambda tensors: matrices.of(*tensors))
        self.steps = [(op, self._compile(op)) for op in graph.ops]
        with workers.single_threaded_blas():
            self.tile_rows: dict[TokenClass, list[Ints]] = {
                "prompt": alike_rows(self._tiled_shapes, matrices.kernels.tile_tokens, by_tiles)
            }
            if (row_tile := decided(matrices.kernels.row_tile)) > 1:
                blocks = {(BLOCK_ROWS, op.x.width) for op in graph.each(ops.Product)}
                self.tile_rows["generated"] = alike_rows(blocks, row_tile, by_blocks)

    def stores(self) -> list[Store]:
        return [store for tiers in self._stores.values() for store in tiers]

    def memory(self) -> Memory:
        stored = [*(array for store in self.stores() for array in store.arrays), *self._states.values()]
        return Memory(
            weight_bytes=sum(matrix.rows.nbytes for matrix in self._share_read),
            cache_bytes=sum(array.nbytes for array in stored),
            device_bytes=None,
            weight_bytes_per_step=round(sum(matrix.rows.nbytes * share for matrix, share in self._share_read.items())),
        )

    def close(self) -> None:
        for held in (self.steps, self._stores, self._states, self._share_read):
            held.clear()

    def _compile(self, op: ops.Op) -> Compute:
        match op:
            case ops.Embed():
                self._share_read.setdefault(table := self._matrices.of(op.table), 0)
                return lambda frame: table.rows[frame.step.positions if op.by_position else frame.token_ids] * op.scale
            case ops.Normalize():
                normalize = rowwise.normalizer(op.norm)
                return lambda frame: self._by_tokens(op, normalize, frame[op.x])
            case ops.Product():
                matrices = [self._matrices.of(*(part.weight for part in stack)) for stack in op.stacks]
                self._share_read |= dict.fromkeys(matrices, op.out.depth / len(matrices))
                if op.x.axis == "tokens" and not op.choices:
                    self._tiled_shapes |= matrices[0].tile_shapes
                return partial(self._product, op, matrices, stacked_bias(op.stacks))
            case ops.Activate():
                return lambda frame: rowwise.activate(frame[op.x], op.function)
            case ops.Gate():
                return lambda frame: self._by_tokens(op, partial(rowwise.gate, function=op.function), frame[op.x])
            case ops.Add():
                return lambda frame: frame[op.residual] + (frame[op.x] if op.scale == 1 else frame[op.x] * op.scale)
            case ops.SelectOutputs():
                return lambda frame: frame[op.x][frame.step.outputs]
            case ops.RotateAndStore():
                return partial(self._rotate_and_store, op, [rowwise.normalizer(norm) for norm in op.norms or ()])
            case ops.Attend():
                return partial(self._attend, op, Attention(op, self._stores[op.cache], self._workers))
            case ops.Route():
                return lambda frame: self._note(
                    op, frame, rowwise.route(frame[op.logits], op.out.width // 2, op.normalize)
                )
            case ops.MixExperts():
                return lambda frame: rowwise.mix_experts(frame[op.x], frame[op.choices])
            case ops.Convolve():
                return partial(self._convolve, op, op.taps.whole()[:, 0].T.copy(), op.bias.whole() if op.bias else None)
            case ops.DeltaScan():
                return partial(self._delta_scan, op, np.exp(op.log_rates.whole()), op.step_bias.whole())
            case ops.GatedHeadNorm():
                return partial(self._gated_head_norm, op, rowwise.normalizer(op.norm))
            case ops.Record():
                elements = np.array(op.elements)
                return lambda frame: self._note(
                    op, frame, frame[op.x].reshape(-1, op.x.depth * op.x.width)[:, elements]
                )
            case ops.CheckFinite():
                return lambda frame: self._note(op, frame, rowwise.not_finite(frame[op.x]))
        raise NotImplementedError(type(op).__name__)

    def _by_tokens(self, op: ops.Op, compute: Callable[[Floats], Floats], x: Floats) -> Floats:
        return self._workers.by_rows(compute, self._matrices.kernels.tile_tokens, op.out.width, x)

    def _note(self, op: ops.Op, frame: Frame, out: Floats) -> Floats:
        place = self._ledger[op.out]
        frame.ledger[frame.step.outputs if op.out.axis == "outputs" else slice(None), place] = out[
            :, : place.stop - place.start
        ]
        return out

    def _product(self, op: ops.Product, matrices: list[Matrix], bias: Floats | None, frame: Frame) -> Floats:
        if op.choices:
            chosen = frame[op.choices][:, : op.out.depth].astype(np.int64).ravel()
            y = times_experts(matrices, chosen, frame[op.x], self._workers)
            return y if bias is None else y + bias[chosen]
        if frame.tiling and op.x.axis == "tokens":
            y = matrices[0].times_tiles(frame[op.x], frame.tiling, self._workers)
        elif frame.row_tilings:
            y = matrices[0].times_row_tiles(frame[op.x], frame.row_tilings[op.x.axis], self._workers)
        else:
            y = matrices[0].times_rows(frame[op.x], self._workers)
        for tokens in frame.adapted:
            tokens.add_updates(op, frame[op.x], y)
        return y if bias is None else y + bias

    def _rotate_and_store(
        self, op: ops.RotateAndStore, norms: list[Callable[[Floats], Floats]], frame: Frame
    ) -> Floats:
        x, cache = frame[op.x], op.cache
        out, size = np.empty((len(x), op.out.width), np.float32), self._matrices.kernels.tile_tokens

        def work(first: int) -> None:
            own = slice(first, first + size)
            heads = x[own, : op.out.width + cache.heads * cache.head_dim].reshape(len(x[own]), -1, cache.head_dim)
            turned, values = heads[:, : -cache.heads], heads[:, -cache.heads :]
            if norms:
                parts = zip(norms, np.split(turned, [-cache.heads], axis=1), strict=True)
                turned = np.concatenate([normalize(part) for normalize, part in parts], axis=1)
            if op.rotation:
                turned = frame.turns.turned(turned, op.rotation, own, backwards=False)
            out[own] = turned.reshape(len(turned), -1)
            write_tiers(self._stores[cache], frame.cache_slots[own], (turned[:, -cache.heads :], values))

        self._workers.each(range(0, len(x), size), work)
        return out

    def _attend(self, op: ops.Attend, attention: Attention, frame: Frame) -> Floats:
        queries = frame[op.rotated][:, : op.out.width] * np.float32(op.scale)
        if frame.tiling:
            out = attention.of_prompt(queries, frame.step)
        else:
            out = attention.of_generated(queries, frame.token_slots)
        return rowwise.times_sigmoid(out, frame[op.gate]) if op.gate else out

    def _convolve(self, op: ops.Convolve, taps: Floats, bias: Floats | None, frame: Frame) -> Floats:
        y = convolve(
            frame[op.x] * frame[op.before] if op.before else frame[op.x], taps, self._states[op.state], frame.step
        )
        if bias is not None:
            y += bias
        return y * frame[op.after] if op.after else rowwise.times_sigmoid(y, y)

    def _delta_scan(self, op: ops.DeltaScan, rates: Floats, step_bias: Floats, frame: Frame) -> Floats:
        decays = np.exp(-rates * np.logaddexp(0, frame[op.steps] + step_bias))
        strengths = rowwise.times_sigmoid(1, frame[op.strengths])
        return delta_scan(frame[op.x], decays, strengths, self._states[op.state], frame.step, self._workers)

    def _gated_head_norm(self, op: ops.GatedHeadNorm, normalize: Callable[[Floats], Floats], frame: Frame) -> Floats:
        x, gate = frame[op.x], frame[op.gate]
        return normalize(x.reshape(len(x), -1, op.norm.gain.shape[0])).reshape(x.shape) * rowwise.times_sigmoid(
            gate, gate
        )
