"""The table of kernel cases. Each is a small graph with the steps to run on it, at sizes that fit no tile."""

from dataclasses import dataclass, field, replace

import numpy as np

from doppler_engine.config import views
from doppler_engine.graph.graph import Builder
from doppler_engine.graph.ops import Cache, Norm, Projection
from doppler_engine.models.rope import read_rope
from tests.support.plans import GREEDY, KERNEL_SETS, capacity, step, tensor
from tests.support.tiny import uniform


def projection(seed, outputs, inputs, format, bias=False):
    weight = tensor(uniform(seed, outputs, inputs) * np.float32(2 / inputs**0.5), format)
    return Projection(weight, tensor(uniform(seed + 1, outputs)) if bias else None)


@dataclass(frozen=True)
class ProductCase:
    inputs: int
    outputs: int
    tokens: int
    format: str = "bf16"
    epilogue: str = "store"
    norm: bool = False
    bias: bool = False
    magnitude: float = 1.0
    tolerance = 1e-5

    def build(self, token_class):
        graph = Builder()
        x = source = graph.embed(
            "x",
            tensor(uniform(1, self.tokens, self.inputs) * self.magnitude, "f32" if self.magnitude > 1 else self.format),
        )
        if self.norm:
            x = graph.rms_norm("normed", x, Norm(tensor(uniform(2, self.inputs) + 1.5), 1e-2))
        y = graph.linear("y", x, projection(3, self.outputs, self.inputs, self.format, self.bias))
        if self.epilogue == "add":
            y = graph.add("sum", source, y)
        if self.epilogue == "swiglu":
            y = graph.swiglu(
                "gated", y, graph.linear("up", x, projection(5, self.outputs, self.inputs, "bf16", self.bias))
            )
        graph.select_outputs("out", y)
        each = range(self.tokens)
        steps = [step(token_class, each, [0] * self.tokens, each, [[0]] * self.tokens, dict.fromkeys(each, GREEDY))]
        return graph.graph(), capacity(sequences=self.tokens, prompt_tokens=self.tokens), steps


@dataclass(frozen=True)
class AttentionCase:
    """Sequences are prefilled in chunks, side by side, on shuffled pages. Then each generates two tokens."""

    heads: int
    kv_heads: int
    head_dim: int
    lengths: tuple[int, ...]
    chunk: int
    page_size: int
    cache_dtype: str = "f32"
    sharpness: float = 1.0

    @property
    def tolerance(self):
        # A key that differs in its last bit may round to the neighbouring f16, which is 2**-10 away at most.
        return 2**-10 if self.cache_dtype == "f16" else 1e-5 * self.sharpness

    def build(self, token_class):
        positions, count = max(self.lengths) + 2, len(self.lengths)
        graph, cache = Builder(), Cache("cache", self.kv_heads, self.head_dim)
        x = graph.embed("x", tensor(uniform(1, 97, 20)))
        widths = [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]
        parts = [
            graph.linear(f"part {n}", x, projection(2 * n, width, 20, "bf16", bias=True))
            for n, width in enumerate(widths)
        ]
        queries = graph.rotate_and_store(
            "queries", *parts, read_rope({}, 100.0, self.head_dim, positions).rotation(positions), cache
        )
        graph.select_outputs("out", graph.attend("attended", queries, cache, self.sharpness * self.head_dim**-0.5))

        pages = count * -(-positions // self.page_size)
        tables = np.random.default_rng(0).permutation(pages).reshape(count, -1)
        prompt = [(sequence, position) for sequence, length in enumerate(self.lengths) for position in range(length)]
        batches = [("prompt", prompt[start : start + self.chunk]) for start in range(0, len(prompt), self.chunk)]
        batches += [
            (token_class, [(sequence, length + n) for sequence, length in enumerate(self.lengths)]) for n in range(2)
        ]
        steps = []
        for kind, batch in batches:
            sequences, places = np.array(batch).T
            steps.append(
                step(
                    kind,
                    (places * places + 7 * sequences) % 97,
                    places,
                    sequences,
                    tables,
                    dict.fromkeys(range(count), GREEDY),
                )
            )
        rows = max(self.chunk, count)
        sizes = capacity(sequences=rows, prompt_tokens=rows, positions=positions, page_size=self.page_size, pages=pages)
        return graph.graph(), replace(sizes, cache_dtype=self.cache_dtype), steps


@dataclass(frozen=True)
class Entry:
    name: str
    case: ProductCase | AttentionCase
    token_class: str
    kernels: views.WgslKernels
    limits: dict = field(default_factory=dict)


def only(kernels, **rules):
    """The set with one rule in place of a list of them, so that this rule is sure to be the one that runs."""
    return replace(kernels, **{name: (replace(rule, when=()),) for name, rule in rules.items()})


def distinct_forms(rules_name):
    """Each different rule of that list in the bundled sets, with the set that it is first found in."""
    forms = {}
    for kernels in reversed(KERNEL_SETS.values()):
        for rule in getattr(kernels, rules_name):
            forms.setdefault(replace(rule, when=()), kernels)
    return [(rule, only(kernels, **{rules_name: rule})) for rule, kernels in forms.items()]


def form_name(rule):
    return "-".join(str(value) for value in list(vars(rule).values())[1:])


PRODUCTS = {
    "store": ProductCase(inputs=2381, outputs=131, tokens=11, norm=True),
    "add": ProductCase(inputs=77, outputs=77, tokens=133, format="f16", epilogue="add", bias=True),
    "swiglu": ProductCase(inputs=264, outputs=67, tokens=5, format="f32", epilogue="swiglu", norm=True, bias=True),
    "one": ProductCase(inputs=1, outputs=1, tokens=1),
    "huge_activations": ProductCase(inputs=40, outputs=33, tokens=3, epilogue="swiglu", magnitude=1e5),
    "widest_ffn": ProductCase(inputs=28672, outputs=3, tokens=2),
}
ATTENTIONS = {
    "grouped": AttentionCase(heads=6, kv_heads=2, head_dim=12, lengths=(1, 63, 64, 150), chunk=45, page_size=7),
    "f16": AttentionCase(
        heads=4, kv_heads=1, head_dim=64, lengths=(31, 129), chunk=50, page_size=16, cache_dtype="f16"
    ),
    "odd_width": AttentionCase(heads=5, kv_heads=1, head_dim=4, lengths=(700,), chunk=128, page_size=1024),
    "wide_heads": AttentionCase(heads=2, kv_heads=2, head_dim=256, lengths=(3, 66), chunk=33, page_size=1),
    "peaked": AttentionCase(heads=8, kv_heads=1, head_dim=8, lengths=(140, 2), chunk=64, page_size=16, sharpness=100.0),
}
LONG_CONTEXT = AttentionCase(heads=1, kv_heads=1, head_dim=8, lengths=(8200,), chunk=512, page_size=256)
LOW_LIMITS = {"max_binding_bytes": 320_000, "max_workgroups": 16, "max_submit_gflop": 1e-9}


def _entries():
    for token_class, rules_name in (("generated", "row_product"), ("prompt", "tiled_product")):
        for number, (rule, kernels) in enumerate(distinct_forms(rules_name)):
            # Every form meets a long ragged sum, and the epilogues take turns.
            for name in ("store", ("add", "swiglu")[number % 2]):
                yield Entry(f"{rules_name}-{form_name(rule)}-{name}", PRODUCTS[name], token_class, kernels)
    for set_name, kernels in KERNEL_SETS.items():
        for token_class in ("prompt", "generated"):
            for name in ("one", "huge_activations", "widest_ffn"):
                yield Entry(f"{set_name}-{token_class}-{name}", PRODUCTS[name], token_class, kernels)
            split = ProductCase(inputs=1100, outputs=301, tokens=37, epilogue="swiglu", norm=True, bias=True)
            yield Entry(f"{set_name}-{token_class}-low_limits", split, token_class, kernels, LOW_LIMITS)
        for lanes in kernels.row_lanes:
            yield Entry(
                f"{set_name}-lanes-{lanes.lanes}-{len(lanes.when)}",
                PRODUCTS["swiglu"],
                "generated",
                only(kernels, row_lanes=lanes),
            )
        for name, case in ATTENTIONS.items():
            yield Entry(f"{set_name}-attention-{name}", case, "generated", kernels)
        split = AttentionCase(
            heads=24, kv_heads=4, head_dim=32, lengths=(9, 20), chunk=4, page_size=3, cache_dtype="f16"
        )
        yield Entry(
            f"{set_name}-attention-low_limits", split, "generated", kernels, LOW_LIMITS | {"max_binding_bytes": 36_000}
        )
    portable = KERNEL_SETS["portable"]
    smallest = replace(
        portable, decode_attention=views.DecodeAttention(16, 1), prefill_attention=views.PrefillAttention(4, 4)
    )
    largest = replace(
        portable, decode_attention=views.DecodeAttention(256, 3), prefill_attention=views.PrefillAttention(20, 96)
    )
    wide = replace(ATTENTIONS["f16"], head_dim=72, cache_dtype="f32")
    yield Entry("attention-smallest_tiles", wide, "generated", smallest)
    yield Entry("attention-largest_tiles", ATTENTIONS["grouped"], "generated", largest)
    yield Entry("attention-long_context", LONG_CONTEXT, "generated", portable)
    yield Entry(
        "public_encoding",
        ATTENTIONS["grouped"],
        "generated",
        portable,
        {"encoding": "public", "max_submit_gflop": 1e-9},
    )
    one_pair_each = only(
        portable, row_product=views.RowProductRule((), "shared", 1, 2, 1), row_lanes=views.RowLanesRule((), 4)
    )
    for workgroups in (65535, 65536, 65537):
        case = ProductCase(inputs=8, outputs=2 * workgroups, tokens=1)
        yield Entry(f"{workgroups}_workgroups", case, "generated", one_pair_each, {"max_workgroups": 65535})


TABLE = list(_entries())
