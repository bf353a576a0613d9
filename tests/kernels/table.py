"""The one table of kernel cases: each with the kernels and the limits that it runs under."""

from dataclasses import dataclass, field, replace

from doppler_engine.artifacts.tensor import BLOCKS
from doppler_engine.backends.capacity import Compression
from doppler_engine.backends.planes import INTEGER_FORMATS
from doppler_engine.config import sections
from doppler_engine.graph.parts import Activation, ClampedSwiGlu, SoftCap
from tests.kernels.cases import (
    AttentionCase,
    ConvolutionCase,
    DeltaCase,
    ExpertsCase,
    InterventionCase,
    PiecesCase,
    ProductCase,
    SelectiveCase,
    TieredCase,
)
from tests.support.plans import KERNEL_SETS, with_product


@dataclass(frozen=True)
class Entry:
    name: str
    case: object
    product: str
    rules: sections.WgslKernelsConfig
    limits: dict = field(default_factory=dict)
    mark: str | None = None

    @property
    def kernels(self):
        return with_product(self.rules, self.product)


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
    "store": ProductCase(inputs=2381, outputs=131, tokens=11, norm="rms"),
    "add": ProductCase(inputs=77, outputs=77, tokens=133, format="f16", epilogue="add", bias=True),
    "swiglu": ProductCase(inputs=264, outputs=67, tokens=5, format="f32", epilogue="gate", norm="rms", bias=True),
    "one": ProductCase(inputs=1, outputs=1, tokens=1),
    "huge_activations": ProductCase(inputs=40, outputs=33, tokens=3, epilogue="gate", magnitude=1e5),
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
_SMALL = AttentionCase(heads=4, kv_heads=2, head_dim=16, lengths=(2, 150), chunk=45, page_size=7)
# No form of a kernel changes these, so the sets and the kernels of a product take turns.
BLOCK_CASES = {
    "layer_norm": ProductCase(inputs=1203, outputs=9, tokens=3, norm="layer"),
    "sandwich": ProductCase(inputs=77, outputs=77, tokens=3, epilogue="sandwich"),
    "gelu": ProductCase(
        inputs=40, outputs=201, tokens=3, epilogue="activate", function=Activation("gelu"), magnitude=30
    ),
    "huge_gelu": ProductCase(
        inputs=8, outputs=33, tokens=3, epilogue="gate", function=Activation("gelu"), magnitude=1e15
    ),
    "soft_cap": ProductCase(
        inputs=8, outputs=201, tokens=3, epilogue="activate", function=SoftCap("softcap", 3, 30.0), magnitude=20
    ),
    "clamped": ProductCase(
        inputs=40, outputs=33, tokens=3, epilogue="gate", function=ClampedSwiGlu("clamped_swiglu", 1.7, 0.5)
    ),
    "act_order": ProductCase(inputs=141, outputs=7, tokens=3, format="int4", norm="rms", is_permuted=True),
    "fp8": ProductCase(inputs=300, outputs=7, tokens=3, format="fp8"),
    "two_formats": ProductCase(inputs=300, outputs=7, tokens=3, format="q4_k", other_format="q6_k", epilogue="stacked"),
    "every_expert": ExpertsCase(experts=3, chosen=3, tokens=2, normalize=False),
    "many_experts": ExpertsCase(experts=300, chosen=10, tokens=40, hidden=8, width=2, normalize=False),
    "crowded_experts": ExpertsCase(experts=9, chosen=2, tokens=150, all_tied=True),
    "short_window": replace(_SMALL, window=5, sinks=True, is_interleaved=True, turned=0.5),
    "window_of_one": replace(_SMALL, window=1, cap=2.0),
    "long_window": replace(_SMALL, window=70, cap=2.0, sharpness=100.0, turned=0.25),
    "head_norms": replace(_SMALL, head_dim=72, lengths=(9,), turned=0.5, head_norms=True, gate=True, cache_dtype="f16"),
    "int8_keys_int4_values": TieredCase(Compression(9, "int8", "int4"), head_dim=12),
    "int4_keys_in_a_window": TieredCase(Compression(1, "int4", "f32"), head_dim=16, window=70),
    "f16_keys_int8_values": TieredCase(Compression(40, "f16", "int8"), head_dim=8, cache_dtype="f16"),
    "convolution": ConvolutionCase(channels=70, taps=3),
    "convolution_of_one_tap": ConvolutionCase(channels=1, taps=1),
    "delta_net": DeltaCase(key_heads=2, key_dim=4, heads=6, value_dim=7, lengths=(1, 2, 600), chunk=256),
    "wide_delta_net": DeltaCase(key_heads=1, key_dim=128, heads=2, value_dim=128, lengths=(9, 3), chunk=5),
    "interventions": InterventionCase(width=77),
    "wide_interventions": InterventionCase(width=8203),
    "mamba2": SelectiveCase(heads=5, head_dim=20, size=12, lengths=(1, 2, 300), chunk=128),
    "pieces": PiecesCase(rows=7, width=43),
    "sigmoid_router": ExpertsCase(experts=300, chosen=5, tokens=40, hidden=8, width=2, groups=(6, 2)),
    "tied_groups": ExpertsCase(experts=8, chosen=3, tokens=2, normalize=False, all_tied=True, groups=(4, 2)),
    "latent": replace(_SMALL, kv_heads=1, lengths=(2, 70), turned=0.25, is_interleaved=True, has_values=False),
    "compressed_latent": TieredCase(Compression(9, "int8", "int4"), head_dim=12, has_values=False),
}
EXPERTS = ExpertsCase(experts=5, chosen=2, tokens=37)
LONG_CONTEXT = AttentionCase(heads=1, kv_heads=1, head_dim=8, lengths=(8200,), chunk=512, page_size=256)
LOW_LIMITS = {"max_binding_bytes": 320_000, "max_workgroups": 16, "max_submit_gflop": 1e-9}


def _entries():
    for product, rules_name in (("row", "row_product"), ("tiled", "tiled_product")):
        for number, (rule, kernels) in enumerate(distinct_forms(rules_name)):
            # Every form meets a long ragged sum, and the epilogues take turns.
            for name in ("store", ("add", "swiglu")[number % 2]):
                yield Entry(f"{rules_name}-{form_name(rule)}-{name}", PRODUCTS[name], product, kernels)
    for set_name, kernels in KERNEL_SETS.items():
        for product in ("tiled", "row"):
            for name in ("one", "huge_activations", "widest_ffn"):
                yield Entry(f"{set_name}-{product}-{name}", PRODUCTS[name], product, kernels)
            split = ProductCase(inputs=1100, outputs=301, tokens=35, epilogue="gate", norm="rms", bias=True)
            yield Entry(f"{set_name}-{product}-low_limits", split, product, kernels, LOW_LIMITS)
        for lanes in kernels.row_lanes:
            yield Entry(
                f"{set_name}-lanes-{lanes.lanes}-{len(lanes.when)}",
                PRODUCTS["swiglu"],
                "row",
                only(kernels, row_lanes=lanes),
            )
        for name, case in ATTENTIONS.items():
            yield Entry(f"{set_name}-attention-{name}", case, "row", kernels)
        split = AttentionCase(
            heads=24, kv_heads=4, head_dim=32, lengths=(9, 20), chunk=4, page_size=3, cache_dtype="f16"
        )
        yield Entry(
            f"{set_name}-attention-low_limits", split, "row", kernels, LOW_LIMITS | {"max_binding_bytes": 36_000}
        )
    turns = [(kernels, product) for kernels in KERNEL_SETS.values() for product in ("row", "tiled")]
    for number, (name, case) in enumerate(BLOCK_CASES.items()):
        kernels, product = turns[number % 4]
        yield Entry(name, case, product if isinstance(case, ProductCase | ExpertsCase) else "row", kernels)
    for number, format in enumerate(BLOCKS):
        for kernels, product in turns[number % 2 * 2 :][:2]:
            case = ProductCase(
                inputs=600, outputs=35, tokens=5, format=format, other_format=format, epilogue="gate", norm="rms"
            )
            yield Entry(f"{format}-{product}", case, product, kernels)
    for (kernels, product), format in zip(turns, ("mxfp4", "q4_k", "bf16", "f16"), strict=True):
        split = replace(EXPERTS, format=format, hidden=300, width=70, tokens=3)
        yield Entry(
            f"experts-{format}-{product}-low_limits",
            split,
            product,
            kernels,
            LOW_LIMITS | {"max_binding_bytes": 100_000},
        )
    portable = KERNEL_SETS["portable"]
    smallest = replace(
        portable,
        decode_attention=sections.DecodeAttentionConfig(16, 1),
        prefill_attention=sections.PrefillAttentionConfig(4, 4),
    )
    largest = replace(
        portable,
        decode_attention=sections.DecodeAttentionConfig(256, 3),
        prefill_attention=sections.PrefillAttentionConfig(20, 96),
    )
    wide = replace(ATTENTIONS["f16"], head_dim=72, cache_dtype="f32")
    yield Entry("attention-smallest_tiles", wide, "row", smallest)
    yield Entry("attention-largest_tiles", ATTENTIONS["grouped"], "row", largest)
    yield Entry("attention-long_context", LONG_CONTEXT, "row", portable)
    yield Entry(
        "public_encoding",
        ATTENTIONS["grouped"],
        "row",
        portable,
        {"encoding": "public", "max_submit_gflop": 1e-9},
    )
    one_pair_each = only(
        portable,
        row_product=sections.RowRuleConfig((), 1, 2, 1),
        row_lanes=sections.RowLanesRuleConfig((), 4),
    )
    for workgroups in (65535, 65536, 65537):
        case = ProductCase(inputs=8, outputs=2 * workgroups, tokens=1)
        yield Entry(f"{workgroups}_workgroups", case, "row", one_pair_each, {"max_workgroups": 65535})


def _int8_entries():
    """Equality needs the software `fma` on a software adapter, which is slow to compile. So most need hardware."""
    portable, subgroup = KERNEL_SETS["portable"], KERNEL_SETS["subgroup"]
    plain = ProductCase(inputs=77, outputs=9, tokens=1, format="q4_k")
    yield Entry("plain", plain, "row", portable, mark="thorough")
    small = only(portable, int8_product=sections.Int8RuleConfig((), 4, 8, 64, 1, 4))
    yield Entry("small_tile", replace(plain, format="q6_k", tokens=5, norm="rms"), "tiled", small, mark="thorough")

    def entry(name, case, product, kernels, **limits):
        return Entry(name, case, product, kernels, limits, "hardware")

    gated = ProductCase(inputs=601, outputs=35, tokens=5, epilogue="gate", norm="rms", bias=True)
    for product in ("row", "tiled"):
        for format in INTEGER_FORMATS:
            yield entry(f"{format}-{product}", replace(gated, format=format, other_format=format), product, subgroup)
        for name, case in {
            "experts": replace(EXPERTS, format="q4_k", hidden=300, width=70),
            "one_token_of_experts": replace(EXPERTS, format="mxfp4", tokens=1),
            "three_formats": replace(gated, outputs=34, format="q5_0", other_format="bf16", epilogue="stacked"),
            "layer_norm": ProductCase(inputs=1203, outputs=9, tokens=3, format="q8_0", norm="layer"),
            "widest_ffn": replace(PRODUCTS["widest_ffn"], format="q4_0"),
            "tiny_activations": replace(plain, magnitude=1e-30),
        }.items():
            yield entry(f"{name}-{product}", case, product, portable)
        split = replace(gated, inputs=1100, outputs=301, tokens=19, format="q8_0", other_format="q8_0")
        yield entry(f"low_limits-{product}", split, product, portable, **LOW_LIMITS)
    for product, rules_name in (("row", "row_product"), ("tiled", "int8_product")):
        for number, (rule, kernels) in enumerate(distinct_forms(rules_name)):
            case = ProductCase(333, 333, 133, ("q8_0", "q4_k", "q6_k")[number % 3], "add")
            yield entry(f"{rules_name}-{form_name(rule)}", case, product, kernels)


TABLE, INT8_TABLE = list(_entries()), list(_int8_entries())
