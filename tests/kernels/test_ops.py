"""Every kernel variant against NumPy, and the forms of a kernel against each other."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from doppler_engine.artifacts.tensor import BLOCKS
from doppler_engine.backends.gpu.lowering.context import StepContext
from doppler_engine.backends.gpu.programs import fold_grid
from doppler_engine.bundled import KERNELS
from doppler_engine.graph.passes import fuse, unfused
from tests.kernels.cases import ProductCase, embedded, matrix
from tests.kernels.table import ATTENTIONS, BLOCK_CASES, EXPERTS, INT8_TABLE, PRODUCTS, TABLE, distinct_forms
from tests.support.marks import hardware, thorough
from tests.support.plans import (
    GREEDY,
    KERNEL_SETS,
    STOCK,
    capacity,
    compiled,
    dispatches_of,
    logits_of,
    on_gpu,
    step,
    with_product,
)

# The quickest to compile.
QUICK = re.compile(r"portable-attention-grouped|portable-.*-one|q4_k-.*|layer_norm|many_experts|delta_net")


@pytest.mark.parametrize(
    "entry", [thorough(entry, when=not QUICK.fullmatch(entry.name), id=entry.name) for entry in TABLE]
)
def test_kernel_matches_numpy(entry, require_kernels):
    for feature in entry.kernels.requires:
        require_kernels(feature)
    work = entry.case.build()
    expected = logits_of(STOCK, *work)
    found = logits_of(on_gpu(entry.kernels, **entry.limits), *work)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, rtol=0, atol=entry.case.tolerance * np.abs(expected).max())


SPLIT = [replace(BLOCK_CASES["head_norms"], sinks=True), ATTENTIONS["grouped"], BLOCK_CASES["int8_keys_int4_values"]]


def _with_pages(pages, case):
    graph, sizes, steps = case.build()
    return graph, replace(sizes, pages=pages), steps


@pytest.mark.parametrize(
    "case", [hardware(SPLIT[0]), thorough(SPLIT[1]), hardware(SPLIT[2])], ids=["sinks_and_gate", "fused", "tiered"]
)
def test_a_cache_that_is_split_by_head_gives_the_same_bits(case, adapter):
    graph, sizes, _ = work = _with_pages(4096, case)
    [cache] = graph.caches
    whole = sizes.cache_slots(None) * sizes.tiers(None)[0].token_bytes(cache)
    split = logits_of(on_gpu(KERNEL_SETS["portable"], max_binding_bytes=whole - 16), *work)
    np.testing.assert_array_equal(split, logits_of(on_gpu(KERNEL_SETS["portable"]), *case.build()))


def test_the_table_covers_every_kernel_of_a_model():
    graphs = [(*entry.case.build()[:2], entry) for entry in TABLE if entry.name in BLOCK_CASES]
    used = {
        dispatch.shader.kernel
        for graph, sizes, entry in graphs
        for dispatch in dispatches_of(graph, sizes, entry.kernels)
    }
    used |= {
        dispatch.shader.kernel
        for dispatch in dispatches_of(*ATTENTIONS["grouped"].build()[:2], KERNEL_SETS["portable"])
    }
    used |= {
        dispatch.shader.kernel
        for entry in INT8_TABLE[:2]
        for dispatch in dispatches_of(*entry.case.build()[:2], entry.kernels, "int8")
    }
    used |= {
        dispatch.shader.kernel for dispatch in dispatches_of(*_with_pages(2**22, SPLIT[0])[:2], KERNEL_SETS["portable"])
    }
    tested_elsewhere = {"score", "record", "check_finite", "shrink", "merge_logits", "round_input"}
    assert {path.stem for path in KERNELS.glob("*.wgsl")} - used == tested_elsewhere


FUSED = {name: PRODUCTS[name] for name in ("swiglu", "add")} | {"experts": EXPERTS, "rope": ATTENTIONS["grouped"]}
FUSED |= {name: BLOCK_CASES[name] for name in ("sandwich", "gelu", "soft_cap", "clamped")}


@pytest.mark.parametrize(
    "name", [thorough(name) if name in ("sandwich", "gelu", "clamped", "rope") else hardware(name) for name in FUSED]
)
def test_the_unfused_plan_gives_the_fused_plans_bits(name, adapter, monkeypatch):
    config = on_gpu(replace(KERNEL_SETS["portable"], fma="software" if adapter.is_software else "native"))
    graph, *work = FUSED[name].build()
    assert len(fuse(graph)) < len(unfused(graph))
    expected = logits_of(config, graph, *work)
    monkeypatch.setattr("doppler_engine.backends.gpu.backend.StepContext", partial(StepContext, fusion=unfused))
    np.testing.assert_array_equal(logits_of(config, graph, *work), expected)


def test_a_plan_prints_its_kernels(adapter):
    with compiled(on_gpu(KERNEL_SETS["portable"]), *ATTENTIONS["grouped"].build()[:2]) as plan:
        assert re.search(r"attended: merge_attention\.[0-9a-f]{8}", str(plan), re.DOTALL)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "case", [PRODUCTS["store"], hardware(replace(EXPERTS, format="q4_k"))], ids=["dense", "quantised_experts"]
)
def test_all_forms_of_a_product_give_the_same_bits(case, require_kernels):
    require_kernels("subgroup")
    forms = [with_product(kernels, "row") for _, kernels in distinct_forms("row_product")]
    forms += [with_product(kernels, "tiled") for _, kernels in distinct_forms("tiled_product")]
    outputs = {logits_of(on_gpu(kernels), *case.build()).tobytes() for kernels in forms}
    assert len(forms) > 5
    assert len(outputs) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("format", BLOCKS)
@pytest.mark.parametrize("product", ["row", "tiled"])
@pytest.mark.parametrize("kernels", KERNEL_SETS.values(), ids=KERNEL_SETS)
def test_a_quantised_product_gives_the_same_bits_in_any_batch(kernels, product, format, require_kernels):
    for feature in kernels.requires:
        require_kernels(feature)
    graph, _, _ = ProductCase(512, 24, 9, format).build()

    def in_batches_of(size):
        sizes, slots = capacity(sequences=size, prompt_tokens=size), range(size)
        steps = [
            step(tokens, [0] * size, slots, [[[0]]] * size, dict.fromkeys(slots, GREEDY))
            for tokens in np.arange(9).reshape(-1, size)
        ]
        return logits_of(on_gpu(with_product(kernels, product)), graph, sizes, steps).tobytes()

    assert in_batches_of(1) == in_batches_of(3) == in_batches_of(9)


@pytest.mark.parametrize("case", [ATTENTIONS["grouped"], BLOCK_CASES["long_window"]], ids=["full", "window"])
@pytest.mark.thorough
def test_attention_bits_do_not_depend_on_chunks_pages_or_query_tiles(case, adapter):
    kernels = KERNEL_SETS["portable"]
    small_tiles = replace(
        kernels,
        prefill_attention=replace(kernels.prefill_attention, queries=8),
        decode_attention=replace(kernels.decode_attention, heads=1),
    )
    first = logits_of(on_gpu(kernels), *case.build())
    second = logits_of(on_gpu(small_tiles), *replace(case, chunk=19, page_size=64).build())
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("format", ["f32", "f16", "bf16", *BLOCKS])
@pytest.mark.thorough
def test_an_embedding_above_the_binding_limit_is_split_and_decoded_exactly(format, adapter):
    graph, x = embedded(table := matrix(0, 100, 300, format, 1.0))
    graph.select_outputs("out", x)
    steps = [step([row], [0], [0], [[[0]]], {0: GREEDY}) for row in range(100)]
    config = on_gpu(KERNEL_SETS["portable"], max_binding_bytes=max(8200, 45 * table.row_bytes))
    np.testing.assert_array_equal(logits_of(config, graph.graph(), capacity(), steps), table.whole())


@pytest.mark.parametrize("workgroups", [1, 15, 16, 17, 255, 256, 257, 4095, 4096])
def test_a_folded_grid_covers_the_dispatch_within_the_limit(workgroups):
    grid = fold_grid(workgroups, 16)
    assert max(grid) <= 16
    assert workgroups <= np.prod(grid) < workgroups + grid[1] * grid[2]


def test_no_kernel_counts_on_a_variable_being_zeroed_inside_a_loop():
    """wgpu zeroes such a variable only once. Deeper than a function's top level, each needs an initialiser."""
    lines = [line for path in KERNELS.rglob("*.wgsl") for line in path.read_text().splitlines()]
    assert [line for line in lines if re.match(r" {8,}var [^=]*$", line)] == []
