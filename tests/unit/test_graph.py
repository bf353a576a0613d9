from decimal import Decimal

import numpy as np
import pytest

from doppler_engine import load_config
from doppler_engine.backends.capacity import Tier
from doppler_engine.backends.cpu.cache import Store
from doppler_engine.backends.cpu.rowwise import Math
from doppler_engine.backends.gpu.dispatch import StepShape
from doppler_engine.graph import ops
from doppler_engine.graph.parts import KvCache
from doppler_engine.graph.passes import assign_buffers, fuse
from doppler_engine.models.rope import read_rope
from tests.kernels.cases import embedded, projection
from tests.support import tiny
from tests.support.plans import KERNEL_SETS, capacity, dispatches_of, tensor
from tests.support.tiny import resolved, uniform


def shaped(shape):
    return resolved(load_config(None, ["backend=numpy", f"model.source=random:{shape}"]))


def test_a_layer_fuses_into_four_products_and_attention(configure):
    layer = ["rotated", "attn_out", "post_attn", "ffn_act", "layer_out"]
    assert [op.out.name for op in fuse(resolved(configure()).graph(256))] == [
        "embedded",
        *(f"{n}.{name}" for n in (0, 1) for name in layer),
        "outputs",
        "logits",
    ]


def test_a_value_with_two_readers_is_not_fused_away():
    graph, x = embedded(tensor(uniform(0, 4, 8)))
    y = graph.linear("y", x, projection(0, 8, 8, "f32"))
    graph.add("twice", graph.add("once", x, y, 1.0), y, 1.0)
    assert [type(op.main) for op in fuse(graph.graph())] == [ops.Embed, ops.MatMul, ops.Add, ops.Add]


def test_no_live_value_is_overwritten_and_buffers_do_not_grow_with_depth():
    graph = shaped("135m").graph(256)
    fused = fuse(graph)
    buffers, holds = assign_buffers(fused, graph.logits), {}
    for op in fused:
        holds[buffers[op.out]] = op.out
        assert all(holds[buffers[value]] is value for value in op.inputs)
    assert len(holds) <= 8


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "threads", "shared_bytes"), [("portable", 256, 16384), ("subgroup", 256, 32768)])
@pytest.mark.parametrize(
    ("shape", "per_token"),
    [("8b", 6 * 32), ("granite-1b-a400m", 9 * 24), ("lfm2-1.2b", 7 * 6 + 5 * 10), ("qwen3.5-0.8b", 7 * 24)],
)
def test_bundled_kernels_fit_their_stated_limits_at_real_shapes(shape, per_token, name, threads, shared_bytes):
    setup = shaped(shape)
    dispatches = dispatches_of(setup.graph(setup.config.kv_cache.max_seq_len), tiny.capacity(setup), KERNEL_SETS[name])
    shaders = {dispatch.shader for dispatch in dispatches}
    assert max(shader.threads for shader in shaders) <= threads
    assert max(shader.workgroup_bytes for shader in shaders) <= shared_bytes
    assert max(len(shader.bindings) for shader in shaders) <= 8
    assert len(shaders) < 90, "layers should share their shaders"
    greedy_token = StepShape(1, 1, draws=1, lone_tokens=1, key_splits=1, spans=1)
    assert sum(dispatch.workgroups(greedy_token) > 0 for dispatch in dispatches) == per_token + 6


@pytest.mark.parametrize("position", [5, 2049, 16000, 131071])
def test_rope_is_as_accurate_at_late_positions(position):
    table = read_rope(None, 500_000.0, 1.0, False, 8, 131072, ()).rotation(131072).table
    tau = Decimal("6.283185307179586476925286766559")
    angles = [float(position * Decimal(500_000) ** (Decimal(-pair) / 4) % tau) for pair in range(4)]
    np.testing.assert_allclose(table[position], np.transpose([np.cos(angles), np.sin(angles)]), rtol=0, atol=6e-8)


@pytest.mark.parametrize(("format", "largest"), [("int8", 127), ("int4", 7)])
def test_a_cold_value_is_the_nearest_multiple_of_its_heads_scale(format, largest):
    values, slots = uniform(0, 3, 2, 12), np.arange(3)
    values[1] = 0
    keys = Store(KvCache("cache", 2, 12, None), Tier(1, None, format, format), capacity(), Math()).halves[0]
    with np.errstate(all="raise"):
        keys.write(slots, values)
    out = keys.read(slots)
    steps = np.abs(values).max(axis=-1, keepdims=True) / largest
    assert (np.abs(out - values) <= steps * 0.5001).all()
    codes = out[[0, 2]] / steps[[0, 2]]
    np.testing.assert_allclose(codes, np.rint(codes), rtol=0, atol=1e-4)
