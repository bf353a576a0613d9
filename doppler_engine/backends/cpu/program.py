"""A graph as a list of functions, with the caches, recurrent states and adapters that they use."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends import arithmetic, int8
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.cpu import gradients, rowwise
from doppler_engine.backends.cpu.cache import Store, copy_to_cold
from doppler_engine.backends.cpu.kernel_set import Compute, Frame, KernelSet, Tensors, Update, weight_stacks
from doppler_engine.backends.cpu.recurrent import convolve
from doppler_engine.backends.interface import Memory
from doppler_engine.backends.step import Step
from doppler_engine.graph import ops
from doppler_engine.graph import training_ops as training
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.lora import SLOTS
from doppler_engine.graph.parts import KvCache, RopeTable, Value, stacked_bias


class HeldAdaptation:
    def __init__(self, adaptation: Adaptation, products: Sequence[ops.MatMul], kernels: KernelSet[Any]) -> None:
        self.updates: dict[ops.MatMul, list[tuple[slice, Update]]] = {op: [] for op in products}
        self.bytes = 0
        for op in products:
            for part, stop in zip(op.stacks[0], accumulate(part.outputs for part in op.stacks[0]), strict=True):
                if matrices := adaptation.matrices(part.site):
                    self.updates[op].append((slice(stop - part.outputs, stop), kernels.update(*matrices)))
                    self.bytes += sum(matrix.nbytes for matrix in matrices)


class AdaptedTokens:
    """Those of a step's tokens that have one adaptation."""

    def __init__(self, held: HeldAdaptation, tokens: Ints, step: Step) -> None:
        self._held = held
        self._tokens = tokens if len(tokens) < len(step.positions) else slice(None)

    def add_updates(self, op: ops.MatMul, x: Floats, y: Floats) -> None:
        own = self._tokens
        for outputs, update in self._held.updates[op]:
            y[own, outputs] += update(x[own])


def adapted_tokens(step: Step, held: dict[bytes, HeldAdaptation]) -> list[AdaptedTokens]:
    groups = []
    for digest in dict.fromkeys(step.adaptations.values()):
        sequences = [sequence for sequence, own in step.adaptations.items() if own == digest]
        groups.append(AdaptedTokens(held[digest], np.flatnonzero(np.isin(step.sequences, sequences)), step))
    return groups


def _score_order(rotation: RopeTable | None, cache: KvCache) -> Ints:
    return rotation.pair_order(cache.head_dim) if rotation else np.arange(cache.head_dim)


class Program:
    def __init__(self, graph: Graph, capacity: Capacity, kernels: KernelSet[Any], in_int8: bool = False) -> None:
        self._kernels = kernels
        self._in_int8 = set(int8.integer_weights(graph) if in_int8 else ())
        self._workers, self._math = kernels.workers, kernels.math
        self._rotations = {op.out: op.rotation for op in graph.each(ops.RopeAndCache)}
        self._readback = graph.readback
        self._stores = {
            each: [Store(each, tier, capacity, self._math) for tier in capacity.tiers(each.window)]
            for each in graph.caches
        }
        self.states = {state: np.zeros((capacity.states, *state.shape), np.float32) for state in graph.states}
        self.slots = {slot: np.zeros(graph.trained_floats, np.float32) for slot in SLOTS}
        self._share_read: dict[Tensors, float] = {}
        self.adaptations: dict[bytes, HeldAdaptation] = {}
        self._workers.each(weight_stacks(graph.ops), kernels.matrix)
        self.steps = [(op, self._compile(op)) for op in graph.ops]

    def stores(self) -> list[Store]:
        return [store for tiers in self._stores.values() for store in tiers]

    def memory(self) -> Memory:
        stored = [*(array for store in self.stores() for array in store.arrays), *self.states.values()]
        held = {stack: self._kernels.held_bytes(stack) for stack in self._share_read}
        return Memory(
            weight_bytes=sum(held.values()) + sum(adaptation.bytes for adaptation in self.adaptations.values()),
            cache_bytes=sum(array.nbytes for array in stored),
            device_bytes=None,
            weight_bytes_per_step=round(sum(held[stack] * share for stack, share in self._share_read.items())),
        )

    def close(self) -> None:
        for held in (self.steps, self._stores, self.states, self.slots, self._share_read, self.adaptations):
            held.clear()

    def _compile(self, op: ops.Op) -> Compute:
        """The CPU's table of ops, for inference and training alike."""
        kernels = self._kernels
        match op:
            case ops.Embed():
                self._share_read.setdefault((op.table,), 0)
                rows_at = kernels.matrix((op.table,)).rows_at
                return lambda frame: rows_at(frame.step.positions if op.by_position else frame.token_ids) * op.scale
            case ops.Normalize():
                return kernels.normalize(op)
            case ops.MatMul():
                stacks = [tuple(part.weight for part in stack) for stack in op.stacks]
                self._share_read |= dict.fromkeys(stacks, op.out.depth / len(stacks))
                matrices, bias = [kernels.matrix(stack) for stack in stacks], stacked_bias(op.stacks)
                if op.choices:
                    return partial(self._experts, op, op.choices, matrices, bias)
                return partial(self._product, op, matrices[0], bias)
            case ops.Permute():
                return lambda frame: frame[op.x].take(op.order, axis=1)
            case ops.Activate():
                return lambda frame: self._math.activate(frame[op.x], op.function)
            case ops.Gate():
                return kernels.gate(op)
            case ops.Add():
                return lambda frame: frame[op.residual] + (frame[op.x] if op.scale == 1 else frame[op.x] * op.scale)
            case ops.Multiply():
                return lambda frame: frame[op.x] * frame[op.factors]
            case ops.Concatenate():
                return lambda frame: rowwise.concatenate(op, [frame[source] for source in op.sources])
            case ops.SelectOutputs():
                return lambda frame: frame[op.x][frame.step.outputs]
            case ops.RopeAndCache():
                return partial(self._rope_and_cache, op, kernels.rope_and_cache(op, self._stores[op.cache][-1]))
            case ops.Attention():
                order = _score_order(self._rotations[op.rotated], op.cache)
                return partial(self._attend, op, kernels.attend(op, self._stores[op.cache], order))
            case ops.TopKRouter():
                route = rowwise.router(op, self._math)
                return lambda frame: self._note(op, frame, route(frame[op.logits]))
            case ops.MixExperts():
                return lambda frame: rowwise.mix_experts(frame[op.x], frame[op.choices])
            case ops.Convolve():
                return partial(self._convolve, op, op.taps.whole()[:, 0].T.copy(), op.bias.whole() if op.bias else None)
            case ops.DeltaScan():
                return partial(self._delta_scan, op, arithmetic.exp(op.log_rates.whole()), op.step_bias.whole())
            case ops.SelectiveScan():
                rates, skips = arithmetic.exp(op.log_rates.whole()), op.skips.whole().repeat(op.state.shape[2])
                return partial(self._selective_scan, op, rates, op.step_bias.whole(), skips)
            case ops.GatedHeadNorm():
                return partial(self._gated_head_norm, op, self._math.normalizer(op.norm))
            case ops.Intervene():
                return partial(self._intervene, op)
            case ops.Record():
                elements = np.array(op.elements)
                return lambda frame: self._note(
                    op, frame, frame[op.x].reshape(-1, op.x.depth * op.x.width)[:, elements]
                )
            case ops.CheckFinite():
                return lambda frame: self._note(op, frame, rowwise.not_finite(frame[op.x]))
            case training.LoraOp():
                return gradients.lora_products(op, self.slots, kernels)
            case training.CrossEntropy():
                return partial(self._cross_entropy, op)
            case training.Zeros():
                return lambda frame: np.zeros((len(frame.token_ids), op.out.width), np.float32)
            case training.Scatter():
                return partial(gradients.scatter, op)
            case training.MatMulGradient():
                matrix = kernels.matrix(op.weights)
                return lambda frame: kernels.times_transposed(matrix, frame[op.dy])
            case training.NormGradient():
                return self._by_rows(op, gradients.norm_gradient(op.norm, self._math))
            case training.RopeGradient():
                return gradients.rope_gradient(op, kernels)
            case training.AttentionGradient():
                return kernels.attention_gradient(op, _score_order(op.rotation, op.forward.cache))
            case training.GateGradient():
                return self._by_rows(op, gradients.gate_gradient(op.function, self._math))
            case training.ActivationGradient():
                return self._by_rows(op, gradients.activation_gradient(op.function, self._math))
            case training.SoftCapGradient():
                return self._by_rows(op, gradients.soft_cap_gradient(op.function))
        raise NotImplementedError(type(op).__name__)

    def _by_rows(self, op: ops.Op, compute: Callable[..., Floats]) -> Compute:
        return lambda frame: gradients.by_rows(self._kernels, op.out.width, compute, *(frame[x] for x in op.inputs))

    def _cross_entropy(self, op: training.CrossEntropy, frame: Frame) -> Floats:
        out, notes = gradients.cross_entropy(op, self._kernels, frame)
        self._note(op, frame, notes)
        return out

    def _note(self, op: ops.Op, frame: Frame, out: Floats) -> Floats:
        place = self._readback[op.out]
        frame.readback[frame.step.outputs if op.out.axis == "outputs" else slice(None), place] = out[
            :, : place.stop - place.start
        ]
        return out

    def _intervene(self, op: ops.Intervene, frame: Frame) -> Floats:
        x, step = frame[op.x], frame.step
        if not (groups := frame.once(ops.Intervene, step.edits_by_site).get(op.site.name)):
            return x
        rows = x.reshape(-1, op.x.depth * op.x.width).copy()
        for tokens, edits in groups:
            own = tokens if op.x.axis == "tokens" else np.flatnonzero(np.isin(step.outputs, tokens)).tolist()
            for edit in edits if own else ():
                rows[own] = rowwise.edited(rows[own], edit, self._math)
        return rows.reshape(x.shape)

    def _experts(
        self, op: ops.MatMul, choices: Value, matrices: list[Any], bias: Floats | None, frame: Frame
    ) -> Floats:
        chosen = frame[choices][:, : op.out.depth].astype(np.int64).ravel()
        y = self._kernels.times_experts(matrices, chosen, frame[op.x], op in self._in_int8)
        return y if bias is None else y + bias[chosen]

    def _product(self, op: ops.MatMul, matrix: Any, bias: Floats | None, frame: Frame) -> Floats:
        y = self._kernels.times(matrix, x := frame[op.x], op in self._in_int8)
        if frame.step.adaptations:
            for tokens in frame.once(adapted_tokens, lambda: adapted_tokens(frame.step, self.adaptations)):
                tokens.add_updates(op, x, y)
        return y if bias is None else y + bias

    def _rope_and_cache(self, op: ops.RopeAndCache, into_hot_tier: Compute, frame: Frame) -> Floats:
        out = into_hot_tier(frame)
        *colder, hot = self._stores[op.cache]
        for cold in () if op.shares else colder:
            copy_to_cold(cold, hot, frame.cache_slots)
        return out

    def _attend(self, op: ops.Attention, attend: Compute, frame: Frame) -> Floats:
        return self._math.times_sigmoid(attend(frame), frame[op.gate]) if op.gate else attend(frame)

    def _convolve(self, op: ops.Convolve, taps: Floats, bias: Floats | None, frame: Frame) -> Floats:
        y = convolve(
            frame[op.x] * frame[op.before] if op.before else frame[op.x], taps, self.states[op.state], frame.step
        )
        if bias is not None:
            y += bias
        return y * frame[op.after] if op.after else self._math.times_sigmoid(y, y)

    def _delta_scan(self, op: ops.DeltaScan, rates: Floats, step_bias: Floats, frame: Frame) -> Floats:
        decays = self._math.exp(-rates * self._math.softplus(frame[op.steps] + step_bias))
        strengths = self._math.times_sigmoid(np.ones_like(decays), frame[op.strengths])
        return self._kernels.delta_scan(frame[op.x], decays, strengths, self.states[op.state], frame.step)

    def _selective_scan(
        self, op: ops.SelectiveScan, rates: Floats, bias: Floats, skips: Floats, frame: Frame
    ) -> Floats:
        x, steps = frame[op.x], self._math.softplus(frame[op.steps] + bias)
        y = self._kernels.selective_scan(x, self._math.exp(-rates * steps), steps, self.states[op.state], frame.step)
        return y + x[:, : op.out.width] * skips

    def _gated_head_norm(self, op: ops.GatedHeadNorm, normalize: Callable[[Floats], Floats], frame: Frame) -> Floats:
        x, gate = frame[op.x], frame[op.gate]
        return normalize(x.reshape(len(x), -1, op.norm.gain.shape[0])).reshape(x.shape) * self._math.times_sigmoid(
            gate, gate
        )
