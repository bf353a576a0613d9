from decimal import Decimal

import numpy as np
import pytest

from doppler_engine.backends.numpy.attention import PagedStore
from doppler_engine.backends.wgpu.lowering import Lowering
from doppler_engine.backends.wgpu.program import StepShape
from doppler_engine.backends.wgpu.sampling import Sampling
from doppler_engine.config.load import load_config
from doppler_engine.graph import ops
from doppler_engine.graph.fusion import fuse_norms, fuse_products
from doppler_engine.graph.graph import Builder
from doppler_engine.graph.lifetimes import assign_buffers
from doppler_engine.models.rope import read_rope
from tests.kernels.cases import projection
from tests.support.plans import KERNEL_SETS, capacity, tensor
from tests.support.tiny import setup_of, uniform


def test_a_layer_fuses_into_four_products_and_attention(configure):
    graph = fuse_norms(fuse_products(setup_of(configure()).graph()), ("tokens", "outputs"))
    layer = ["q_rope", "attn_out", "post_attn", "ffn_act", "layer_out"]
    assert [op.out.name for op in graph.ops] == [
        "embed_out",
        *(f"{n}.{name}" for n in (0, 1) for name in layer),
        "pre_final_norm",
        "logits",
    ]


def test_a_value_with_two_readers_is_not_fused_away():
    graph = Builder()
    x = graph.embed("x", tensor(uniform(0, 4, 8)))
    y = graph.linear("y", x, projection(0, 8, 8, "f32"))
    graph.add("twice", graph.add("once", x, y), y)
    assert [type(op) for op in fuse_products(graph.graph()).ops] == [ops.Embed, ops.Product, ops.Add, ops.Add]


def test_no_live_value_is_overwritten_and_buffers_do_not_grow_with_depth():
    graph = fuse_products(setup_of(load_config(None, ["backend=numpy", "model.source=random:135m"])).graph())
    buffers, holds = assign_buffers(graph), {}
    for op in graph.ops:
        holds[buffers[op.out]] = op.out
        assert all(holds[buffers[value]] is value for value in ops.inputs_of(op))
    assert len(holds) <= 7


@pytest.mark.parametrize(("name", "threads", "shared_bytes"), [("portable", 256, 16384), ("subgroup", 256, 32768)])
def test_bundled_kernels_fit_their_stated_limits_at_the_8b_shape(name, threads, shared_bytes):
    setup = setup_of(load_config(None, ["backend=numpy", "model.source=random:8b"]))
    graph, kernels = setup.graph(), KERNEL_SETS[name]
    sampling = Sampling(setup.spec.vocabulary, setup.capacity, kernels.sampling_slice)
    for token_class in ("prompt", "generated"):
        dispatches = Lowering(graph, token_class, setup.capacity, kernels, sampling, 2**31).dispatches
        shaders = {dispatch.shader for dispatch in dispatches}
        assert max(shader.threads for shader in shaders) <= threads
        assert max(shader.workgroup_bytes for shader in shaders) <= shared_bytes
        assert max(len(shader.bindings) for shader in shaders) <= 8
        assert any("subgroupShuffle" in shader.source for shader in shaders) == (name == "subgroup")
    greedy_token = StepShape(1, 1, 0, 1, False, False, False)
    assert sum(dispatch.workgroups(greedy_token) > 0 for dispatch in dispatches) == 6 * 32 + 5


@pytest.mark.parametrize("position", [5, 2049, 16000, 131071])
def test_rope_is_as_accurate_at_late_positions(position):
    table = read_rope({}, 500_000.0, 8, 131072).rotation(131072).table
    tau = Decimal("6.283185307179586476925286766559")
    angles = [float(position * Decimal(500_000) ** (Decimal(-pair) / 4) % tau) for pair in range(4)]
    np.testing.assert_allclose(table[position], np.transpose([np.cos(angles), np.sin(angles)]), rtol=0, atol=6e-8)


def test_the_cpu_cache_reads_back_every_finite_f16_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = halves[np.isfinite(halves)].astype(np.float32)
    store = PagedStore(ops.Cache("cache", 1, len(values)), capacity(cache_dtype="f16"))
    store.write(np.array([0]), np.stack([values, values])[None, :, None])
    assert store.read(0, np.array([0]), 1, 1).tobytes() == values.tobytes()
