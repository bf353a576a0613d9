"""The kinds of kernel case. Each builds a small graph with the steps to run on it, at sizes that fit no tile."""

from dataclasses import dataclass, replace

import numpy as np

from doppler_engine.artifacts.tensor import BLOCKS, stored_shape
from doppler_engine.artifacts.views import Permuted
from doppler_engine.backends.capacity import Compression
from doppler_engine.graph import ops
from doppler_engine.graph.edits import Edit, EditKind, EditSite
from doppler_engine.graph.graph import Builder
from doppler_engine.graph.parts import Activation, Columns, KvCache, Norm, Projection, RecurrentState, SigmoidRouting
from doppler_engine.graph.passes import with_interventions
from doppler_engine.models.rope import read_rope
from tests.support.plans import GREEDY, ArrayTensor, capacity, step, tensor
from tests.support.tiny import uniform

SILU = Activation("silu")
# Where a block keeps its f16 scales.
_SCALE_BYTES = {"q8_0": [0], "q4_0": [0], "q5_0": [0], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208]}


def matrix(seed, rows, columns, format, magnitude):
    """With blocks, every byte is random but for the scales, which are kept finite."""
    if format not in BLOCKS:
        return tensor(uniform(seed, rows, columns) * np.float32(magnitude), format)
    stored = np.random.PCG64(seed).random_raw(stored_shape(format, (rows, columns))).astype(np.uint8)
    blocks = stored.reshape(-1, BLOCKS[format].size)
    if format == "mxfp4":
        blocks[:, 0] = 120 + blocks[:, 0] % 4
    if format in ("int4", "fp8"):
        scales = uniform(seed, len(blocks), 1) * np.float32(magnitude / (8 if format == "int4" else 100))
        words = scales.astype("<f2").astype("<f4").view("<u4") | (blocks[:, :1] & 15) if format == "int4" else scales
        blocks[:, :4] = words.view(np.uint8)
    for start in _SCALE_BYTES.get(format, ()):
        scales = uniform(seed + start, len(blocks), 1) * magnitude / (500 if format.endswith("k") else 30)
        blocks[:, start : start + 2] = scales.astype("<f2").view(np.uint8)
    return ArrayTensor("test", (rows, columns), format, stored)


def projection(seed, outputs, inputs, format, bias=False):
    weight = matrix(seed, outputs, inputs, format, 2 / inputs**0.5)
    return Projection(weight, tensor(uniform(seed + 1, outputs)) if bias else None)


def norm(seed, width, bias=False):
    return Norm(tensor(uniform(seed, width)), 1.5, tensor(uniform(seed + 1, width)) if bias else None, 1e-2)


def embedded(table):
    graph = Builder()
    return graph, graph.emit(ops.Embed(graph.value("x", table.shape[1]), table, 1.0, False))


def single_tokens(graph, tokens):
    each = range(tokens)
    steps = [step(each, [0] * tokens, each, [[[0]]] * tokens, dict.fromkeys(each, GREEDY))]
    return graph.graph(), capacity(sequences=tokens, prompt_tokens=tokens), steps


def sequences(graph, lengths, chunk, page_size, **settings):
    """They are prefilled in chunks, side by side, on shuffled pages. Then each gets two more tokens."""
    positions, count = max(lengths) + 2, len(lengths)
    pages, rows = count * -(-positions // page_size), max(chunk, count)
    sizes = capacity(
        sequences=rows, prompt_tokens=rows, positions=positions, page_size=page_size, pages=pages, **settings
    )
    # No page is ever reused here, so each pool must have them all.
    assert all(sizes.pool_pages(window) >= pages for window in sizes.pools)
    tables = np.stack(
        [np.random.default_rng(pool).permutation(pages).reshape(count, -1) for pool in range(len(sizes.pools))], axis=1
    )
    prompt = [(sequence, position) for sequence, length in enumerate(lengths) for position in range(length)]
    batches = [prompt[start : start + chunk] for start in range(0, len(prompt), chunk)]
    batches += [[(sequence, length + n) for sequence, length in enumerate(lengths)] for n in range(2)]
    steps = []
    for batch in batches:
        owners, places = np.array(batch).T
        token_ids = (places * places + 7 * owners) % 97
        steps.append(step(token_ids, places, owners, tables, dict.fromkeys(range(count), GREEDY)))
    return graph.graph(), sizes, steps


@dataclass(frozen=True)
class ProductCase:
    inputs: int
    outputs: int
    tokens: int
    format: str = "bf16"
    epilogue: str = "store"
    function: object = SILU
    other_format: str = "bf16"
    norm: str | None = None
    bias: bool = False
    magnitude: float = 1.0
    is_permuted: bool = False
    tolerance = 1e-5

    def build(self):
        table = matrix(1, self.tokens, self.inputs, "f32" if self.magnitude != 1 else self.format, self.magnitude)
        graph, source = embedded(table)
        x = graph.normalize("normed", source, norm(2, self.inputs, self.norm == "layer")) if self.norm else source
        stack = [projection(3, self.outputs, self.inputs, self.format, self.bias)]
        if self.epilogue in ("gate", "stacked"):
            stack.append(projection(5, self.outputs, self.inputs, self.other_format, self.bias))
        if self.is_permuted:
            order = uniform(9, self.inputs).argsort()
            stack = [Projection(Permuted.of(part.weight, order), part.bias) for part in stack]
        y = graph.linear("y", x, *stack)
        if self.epilogue == "sandwich":
            y = graph.normalize("after", y, norm(7, self.outputs))
        if self.epilogue in ("add", "sandwich"):
            y = graph.add("sum", source, y, 0.7)
        if self.epilogue in ("gate", "activate"):
            kind = ops.Gate if self.epilogue == "gate" else ops.Activate
            y = graph.emit(kind(graph.value("active", self.outputs), y, self.function))
        graph.select_outputs("out", y)
        return single_tokens(graph, self.tokens)


@dataclass(frozen=True)
class ExpertsCase:
    experts: int
    chosen: int
    tokens: int
    hidden: int = 43
    width: int = 19
    format: str = "bf16"
    normalize: bool = True
    all_tied: bool = False  # then every token goes to the same few experts
    groups: tuple[int, int] | None = None  # of a sigmoid router: all, and the chosen
    tolerance = 1e-5

    def build(self):
        graph, source = embedded(tensor(uniform(1, self.tokens, self.hidden)))
        x = graph.normalize("normed", source, norm(2, self.hidden))
        router = Projection(tensor(uniform(3, self.experts, self.hidden) * (not self.all_tied) / 4), None)
        logits = graph.linear("logits", x, router)
        sigmoid = self.groups and SigmoidRouting(
            tensor(uniform(4, self.experts) * (not self.all_tied) - 1), *self.groups
        )
        scales = self.groups and tensor(uniform(5, self.experts) + 2)
        choices = graph.emit(
            ops.TopKRouter(graph.value("choices", 2 * self.chosen), logits, self.normalize, sigmoid, scales)
        )

        def stacks(parts, outputs, inputs):
            return tuple(
                tuple(projection(10 * expert + part, outputs, inputs, self.format, bias=True) for part in parts)
                for expert in range(self.experts)
            )

        both = graph.product("both", x, stacks((0, 2), self.width, self.hidden), choices)
        active = graph.emit(ops.Gate(graph.value("active", self.width, depth=self.chosen), both, SILU))
        outputs = graph.product("outputs", active, stacks((4,), self.hidden, self.width), choices)
        mixed = graph.emit(ops.MixExperts(graph.like("mixed", x), outputs, choices))
        graph.select_outputs("out", graph.add("sum", source, mixed, 2.0))
        return single_tokens(graph, self.tokens)


@dataclass(frozen=True)
class AttentionCase:
    heads: int
    kv_heads: int
    head_dim: int
    lengths: tuple[int, ...]
    chunk: int
    page_size: int
    cache_dtype: str = "f32"
    sharpness: float = 1.0
    window: int | None = None
    cap: float | None = None
    turned: float = 1.0
    is_interleaved: bool = False
    head_norms: bool = False
    sinks: bool = False
    gate: bool = False
    has_values: bool = True

    @property
    def tolerance(self):
        # A key that differs in its last bit may round to the neighbouring f16, which is 2**-10 away at most.
        return 2**-10 if self.cache_dtype == "f16" else 1e-5 * self.sharpness

    def build(self):
        graph, x = embedded(tensor(uniform(1, 97, 20)))
        cache, positions = (
            KvCache("cache", self.kv_heads, self.head_dim, self.window, self.has_values),
            max(self.lengths) + 2,
        )
        widths = [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads, self.heads)]
        stack = [
            projection(2 * n, width, 20, "bf16", bias=True)
            for n, width in enumerate(widths[: 2 + self.has_values + self.gate])
        ]
        parts = graph.linear("parts", x, *stack)
        rope = read_rope(None, 100.0, self.turned, self.is_interleaved, self.head_dim, positions, ())
        norms = (norm(8, self.head_dim), norm(9, self.head_dim)) if self.head_norms else None
        rotated = graph.value("rotated", sum(widths[:2]))
        graph.emit(ops.RopeAndCache(rotated, parts, norms, rope.rotation(positions), cache))
        sinks = tensor(uniform(10, self.heads) * 5) if self.sinks else None
        gate = parts.split(*widths)[3] if self.gate else None
        scale, out = self.sharpness * self.head_dim**-0.5, graph.value("attended", widths[0])
        graph.select_outputs("out", graph.emit(ops.Attention(out, rotated, cache, scale, self.cap, sinks, gate)))
        settings = {"cache_dtype": self.cache_dtype, "windows": (self.window,)}
        return sequences(graph, self.lengths, self.chunk, self.page_size, **settings)


@dataclass(frozen=True)
class TieredCase:
    """No key or value lies near the border between two codes, where the last bit of a division would decide."""

    compression: Compression
    head_dim: int
    window: int | None = None
    cache_dtype: str = "f32"
    has_values: bool = True
    tolerance = 1e-5

    def _heads(self, seed, format):
        largest = 7 if format == "int4" else 127
        codes = np.rint(uniform(seed, 97, 2, self.head_dim) * (largest - 1)) + 0.4 * uniform(
            seed + 1, 97, 2, self.head_dim
        )
        codes[..., 1] = largest
        return (codes / largest * (uniform(seed + 2, 97, 2, 1) * 3)).reshape(97, -1)

    def build(self):
        _, keys, values = self.compression
        parts = np.hstack(
            [uniform(0, 97, 4 * self.head_dim), self._heads(1, keys), *[self._heads(4, values)] * self.has_values]
        )
        graph, x = embedded(tensor(parts))
        x = graph.linear("same", x, Projection(tensor(np.eye(x.width)), None))
        cache, rotated = (
            KvCache("cache", 2, self.head_dim, self.window, self.has_values),
            graph.value("rotated", 6 * self.head_dim),
        )
        graph.emit(ops.RopeAndCache(rotated, x, None, None, cache))
        out = graph.value("attended", 4 * self.head_dim)
        graph.select_outputs("out", graph.emit(ops.Attention(out, rotated, cache, 0.5, None, None, None)))
        settings = {"cache_dtype": self.cache_dtype, "windows": (self.window,), "compression": self.compression}
        return sequences(graph, (2, 150), 45, 7, **settings)


@dataclass(frozen=True)
class ConvolutionCase:
    channels: int
    taps: int
    lengths: tuple[int, ...] = (1, 2, 30)
    chunk: int = 7
    tolerance = 1e-5

    def build(self):
        graph, x = embedded(tensor(uniform(1, 97, 3 * self.channels)))
        before, after, signal = x.split(*[self.channels] * 3)
        taps, bias = tensor(uniform(2, self.channels, 1, self.taps)), tensor(uniform(3, self.channels))
        out, state = graph.value("mixed", self.channels), RecurrentState("history", (self.taps - 1, self.channels))
        graph.select_outputs("out", graph.emit(ops.Convolve(out, signal, taps, bias, before, after, state)))
        return sequences(graph, self.lengths, self.chunk, 64)


@dataclass(frozen=True)
class DeltaCase:
    key_heads: int
    key_dim: int
    heads: int
    value_dim: int
    lengths: tuple[int, ...]
    chunk: int
    tolerance = 1e-5

    def build(self):
        inner = self.heads * self.value_dim
        widths = [2 * self.key_heads * self.key_dim + inner, inner, self.heads, self.heads]
        graph, x = embedded(tensor(uniform(1, 97, sum(widths)) * 3))
        qkv, gate, strengths, steps = x.split(*widths)
        taps, history = tensor(uniform(2, qkv.width, 1, 4)), RecurrentState("history", (3, qkv.width))
        mixed = graph.emit(ops.Convolve(graph.value("mixed", qkv.width), qkv, taps, None, None, None, history))
        # From heads that forget at once to heads that hardly do.
        rates, bias = tensor(uniform(3, self.heads) + 1), tensor(np.linspace(-12, 3, self.heads))
        core, memory = graph.value("core", inner), RecurrentState("memory", (self.heads, self.key_dim, self.value_dim))
        graph.emit(ops.DeltaScan(core, mixed, strengths, steps, rates, bias, self.key_heads, memory))
        gated = ops.GatedHeadNorm(graph.like("gated", core), core, gate, norm(4, self.value_dim))
        graph.select_outputs("out", graph.emit(gated))
        return sequences(graph, self.lengths, self.chunk, 64)


@dataclass(frozen=True)
class InterventionCase:
    """Token n has the first n edits, in which each kind comes twice."""

    width: int
    tolerance = 1e-5

    def build(self):
        graph, x = embedded(tensor(uniform(0, 9, self.width)))
        graph.select_outputs("out", x)
        whole, sizes, [only] = single_tokens(graph, 9)
        vectors = uniform(1, 8, self.width) * np.float32(self.width**-0.5)
        kinds = [EditKind.PROJECT, EditKind.REPLACE, EditKind.ADD, EditKind.MULTIPLY] * 2
        vectors[1::4, ::3] = np.nan
        edits = tuple(Edit(x.name, kind, vector) for kind, vector in zip(kinds, vectors, strict=True))
        steps = [replace(only, edits=[edits[:count] for count in range(9)]), only]
        return with_interventions(whole, [EditSite(x.name, 8, False)]), sizes, steps


@dataclass(frozen=True)
class SelectiveCase:
    heads: int
    head_dim: int
    size: int
    lengths: tuple[int, ...]
    chunk: int
    tolerance = 1e-5

    def build(self):
        inner = self.heads * self.head_dim
        graph, x = embedded(tensor(uniform(1, 97, self.heads + inner + 2 * self.size) * 3))
        steps, signal = x.split(self.heads, inner + 2 * self.size)
        rates, bias, skips = map(
            tensor, (uniform(3, self.heads) + 1, np.linspace(-12, 3, self.heads), uniform(4, self.heads))
        )
        core, memory = graph.value("core", inner), RecurrentState("memory", (self.heads, self.size, self.head_dim))
        graph.emit(ops.SelectiveScan(core, graph.concatenate("signal", signal), steps, rates, bias, skips, memory))
        graph.select_outputs("out", core)
        return sequences(graph, self.lengths, self.chunk, 64)


@dataclass(frozen=True)
class PiecesCase:
    """A row is cut into several that each have a norm, and joined again with other pieces."""

    rows: int
    width: int
    tolerance = 1e-5

    def build(self):
        graph, x = embedded(tensor(uniform(1, 5, self.rows * self.width + 3) * 9))
        first, rest = x.split(3, self.rows * self.width)
        normed = graph.normalize("normed", graph.concatenate("rows", rest, depth=self.rows), norm(2, self.width))
        squared = graph.multiply("squared", x, graph.activate("active", x, Activation("exact_gelu")))
        joined = graph.concatenate("joined", Columns(normed, 1, rest.width - 1), first, squared)
        weight = graph.activate("weight", graph.concatenate("logit", Columns(x, 1, 1)), Activation("sigmoid"))
        graph.select_outputs("out", graph.multiply("weighed", joined, weight))
        return single_tokens(graph, 5)
