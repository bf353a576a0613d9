"""The CPU's training against the definition, and WGSL's against the CPU's, by equality."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import doppler_engine as de
from doppler_engine.backends import training_arithmetic as defined
from doppler_engine.backends.arithmetic import dot, plus, times
from doppler_engine.graph import training_ops as ops
from doppler_engine.graph.lora import SLOTS
from doppler_engine.tasks.train.examples import batch_of
from tests.support import adapters, runs, tiny, training
from tests.support.marks import GPU, ON_GPU, hardware, thorough

pytestmark = pytest.mark.usefixtures("compiler")

# A change here changes every user's adapters. After a release, it needs a new version of the arithmetic.
DIGESTS = {
    "plain": "e184db045e716b90",
    "mistral": "65cc6b39502dfcb5",
    "qwen2": "20782d20b05cd13a",
    "qwen3": "3c3c8aebebcbd134",
    "gemma2": "44eae61364bc8917",
    "gemma3": "f88823bdcf74595b",
    "gpt2": "634ed75e5b2d0420",
    "ernie4_5": "3c963b705902efa5",
    "gpt_neox": "1c25a3033bdf22fc",
    "olmo2": "6c31a0d1f5fc1ca4",
    "olmo3": "8e0dfae65f28f2bc",
    "phi3": "392cae0e2e30fdad",
    "smollm3": "a6799ae72dbec3d5",
    "granite": "7116473db2ce6199",
    "granite4_dense": "2b74afb37c3d136b",
    "ministral": "cd6ce39472c58c6d",
    "ministral3": "be9e128645137eb5",
    "gemma4": "7325aa074a3bdba5",
}
OPTIMIZER = [f"task.optimizer.{each}" for each in ("learning_rate=0.02", "warmup_steps=1", "weight_decay=0.1")]
THREE_STEPS = [*OPTIMIZER, "task.epochs=3", "task.gradient_accumulation=2", "task.validation=0.2"]
LARGE_TILE = "{when:[],tokens:64,rows:64,depth:24,thread_tokens:8,thread_rows:8}"


def on_gpu(adapter):
    """The software `fma` is slow to compile, so with it there is one small form of the product."""
    tile = "{when:[],tokens:16,rows:16,depth:8,thread_tokens:2,thread_rows:2}"
    emulated = ["kernels=portable", "kernels.fma=software", "kernels.product=[{when:[],kernel:tiled}]"]
    return [ON_GPU, *[*emulated, f"kernels.tiled_product=[{tile}]"] * adapter.is_software]


def trained(folder, name, *changes):
    de.run(training.config(folder, *changes, "task.checkpoint_every=1", f"output.dir={name}"))
    files = ("adapter/adapter_model.safetensors", "results.jsonl", "checkpoint.safetensors")
    return [hashlib.sha256(Path(name, file).read_bytes()).hexdigest()[:16] for file in files]


@pytest.mark.parametrize("name", [thorough(name, when=name != "plain") for name in DIGESTS])
def test_training_gives_its_recorded_digests(name, checkpoints):
    assert trained(checkpoints(name), "cpu", *THREE_STEPS)[0] == DIGESTS[name]


@pytest.mark.thorough
def test_training_on_quantised_weights_gives_its_recorded_digest(checkpoints):
    assert trained(checkpoints("plain"), "cpu", *THREE_STEPS, "model.quantize=q4_k")[0] == "f66395b9db6a8494"


@pytest.mark.parametrize("name", [thorough(name) if name == "gemma3" else hardware(name) for name in DIGESTS])
def test_a_gpu_trains_the_cpus_adapter(name, checkpoints, adapter):
    found = trained(checkpoints(name), "gpu", *THREE_STEPS, *on_gpu(adapter))
    assert (found, found[0]) == (trained(checkpoints(name), "cpu", *THREE_STEPS), DIGESTS[name])


@pytest.mark.hardware
@pytest.mark.parametrize("name", DIGESTS)
def test_fifty_steps_give_the_same_adapter_on_a_gpu(name, checkpoints, adapter):
    changes = [*OPTIMIZER, "task.epochs=25", "task.lora.rank=16"]
    assert trained(checkpoints(name), "gpu", *changes, *on_gpu(adapter)) == trained(checkpoints(name), "cpu", *changes)
    assert len(de.load("gpu").results) == 50


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(hardware(name, [f"model.quantize={format}"]) for name in ("plain", "gemma2") for format in ("q8_0", "q4_k")),
        thorough(
            "biased_f32",
            [
                "backend.max_binding_bytes=70000",
                "task.max_seq_len=9",
                "task.truncate=true",
                "task.lora.target_modules=[k_proj,down_proj]",
            ],
            id="segments",
        ),
        hardware("qwen3", ["kernels=portable", f"kernels.tiled_product=[{LARGE_TILE}]"]),
        # Only wgpu folds a grid.
        hardware("tied_f16_sharded", ["kernels=portable", *["backend.max_workgroups=16"] * (GPU == "wgpu")]),
    ],
)
def test_a_gpu_gives_the_cpus_gradients_and_step_with_any_weights(name, changes, checkpoints, adapter):
    found = []
    for device in ([*on_gpu(adapter), *changes], [each for each in changes if each.startswith(("model", "task"))]):
        with runs.loaded(training.config(checkpoints(name), *device)) as task:
            _, _, losses, gradients = training.gradients_at_random(task)
            norm = task.trainer.update(task.schedule.adam_step(1, len(losses)))
            found.append((losses, gradients, norm, *map(task.trainer.read, SLOTS)))
    for ours, on_cpu in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, on_cpu)


@pytest.mark.parametrize("name", ["plain", *map(thorough, ("qwen2", "gemma2", "gpt_neox", "gemma4"))])
def test_a_loss_is_exactly_the_logprob_that_scoring_gives_with_the_adapter(name, checkpoints):
    run = de.run(config := training.config(checkpoints(name), *THREE_STEPS, "task.checkpoint_every=1"))
    with runs.loaded(config) as task:
        task.trainer.write("parameters", load_file(run.dir / "checkpoint.safetensors")["parameters"])
        examples = task.schedule.examples(1)
        losses = np.concatenate([task.trainer.losses(batch_of([each]), learns=False) for each in examples])
    with de.Engine(tiny.config(checkpoints(name), "kv_cache.dtype=f32", adapters.using(run.dir / "adapter"))) as engine:
        scores = engine.score([each.token_ids for each in examples])
    counted = [
        np.array(score.logprobs[1 - len(each.counts) :])[each.counts[1:]]
        for score, each in zip(scores, examples, strict=True)
    ]
    np.testing.assert_array_equal(-losses, np.concatenate(counted).astype(np.float32))


def by_definition(op, frame, slots):
    """What the op gives, from the frame as it stands before the op runs."""
    match op:
        case ops.Shrink():
            return dot(frame[op.x][:, None], op.lora.a.within(slots["parameters"]))
        case ops.ShrinkGradient():
            return defined.product(frame[op.dy], op.lora.a.within(slots["parameters"]))
        case ops.LoraGradient():
            scaled = [times(part.b.within(slots["parameters"]), op.lora.scale) for part in op.lora.parts]
            return np.hstack(
                [
                    defined.product(frame[op.dy][:, part.outputs], b)
                    for part, b in zip(op.lora.parts, scaled, strict=True)
                ]
            )
        case ops.MatMulGradient():
            return defined.product(frame[op.dy], np.vstack([tensor.whole() for tensor in op.weights]))
        case ops.CrossEntropy():
            return list(map(defined.cross_entropy_gradient, frame[op.logits], frame.step.targets))
        case ops.NormGradient():
            return defined.norm_gradient(frame[op.dy], frame[op.x], op.norm.gains(), op.norm.eps, bool(op.norm.bias))
        case ops.GateGradient():
            return np.hstack(defined.gate_gradient(frame[op.dy], *np.hsplit(frame[op.x], 2), op.function.name))
        case ops.ActivationGradient():
            return times(frame[op.dy], defined.activation_and_slope(frame[op.x], op.function.name)[1])
        case ops.SoftCapGradient():
            return times(times(frame[op.dy], op.function.scale), defined.soft_cap_slope(frame[op.y], op.function.cap))
        case ops.RopeGradient():
            return rope_by_definition(op, frame)
        case ops.AttentionGradient():
            return attention_by_definition(op, frame)


def rope_by_definition(op, frame):
    rope, tokens = op.forward, len(frame.token_ids)
    dy, x = (frame[each].reshape(tokens, -1, rope.cache.head_dim) for each in (op.dy, op.x))
    (*rotated, values), before = (np.split(each, [-2 * rope.cache.heads, -rope.cache.heads], 1) for each in (dy, x))
    cos, sin = np.moveaxis(rope.rotation.table[frame.step.positions, None], 3, 0)
    thirds = (np.split(each, [rope.rotation.pairs, 2 * rope.rotation.pairs], 2) for each in rotated)
    parts = [np.concatenate([*defined.rope_gradient(*pair, cos, sin), rest], 2) for *pair, rest in thirds]
    for index, norm in enumerate(rope.norms or ()):
        parts[index] = defined.norm_gradient(parts[index], before[index], norm.gains(), norm.eps, False)
    return np.concatenate([*parts, values], 1).reshape(tokens, -1)


def attention_by_definition(op, frame):
    forward, tokens, width = op.forward, len(frame.token_ids), op.dy.width
    heads, head_dim = forward.cache.heads, forward.cache.head_dim
    order, rotated = op.rotation.pair_order(head_dim), frame[op.rotated]
    dy, y, queries, keys, values = (
        rows.reshape(tokens, heads, -1, head_dim).transpose(1, 2, 0, 3).reshape(heads, -1, head_dim)
        for rows in (frame[op.dy], frame[op.y], rotated[:, :width], rotated[:, width:], frame[op.values])
    )
    ages = np.subtract.outer(np.arange(tokens), np.arange(tokens))
    sees = (ages >= 0) & (ages <= frame.step.positions[:, None]) & (ages < (forward.cache.window or tokens))
    settings = np.tile(sees, (queries.shape[1] // tokens, 1)), forward.scale, forward.cap
    found = [
        defined.attention_gradient(*head, *settings)
        for head in zip(dy, y, queries[..., order], keys[..., order], values, strict=True)
    ]
    at_queries, at_keys, at_values = (np.stack(each).reshape(-1, tokens, head_dim) for each in zip(*found, strict=True))
    parts = at_queries[..., np.argsort(order)], at_keys[..., np.argsort(order)], at_values
    return np.concatenate(parts).swapaxes(0, 1).reshape(tokens, -1)


@pytest.mark.parametrize("name", ["plain", thorough("gemma2"), thorough("qwen3"), thorough("gpt_neox")])
def test_the_cpus_backward_pass_and_step_are_the_definitions(name, checkpoints):
    def checked(op, compute):
        def run(frame):
            if type(op) in seen or (expected := by_definition(op, frame, slots)) is None:
                return compute(frame)
            seen.add(type(op))
            np.testing.assert_array_equal(found := compute(frame), expected, op.out.name)
            if isinstance(op, ops.LoraGradient):
                part, gradients = op.lora.parts[-1], slots["gradients"]
                low = times(frame[op.low][:, part.lows], op.lora.scale)
                at_b, at_a = (
                    defined.product(frame[op.dy][:, part.outputs].T, low),
                    defined.product(found.T, frame[op.x]),
                )
                np.testing.assert_array_equal(part.b.within(gradients), plus(earlier, at_b))
                np.testing.assert_array_equal(op.lora.a.within(gradients), plus(earlier, at_a))
            return found

        return run

    with runs.loaded(
        training.config(checkpoints(name), *OPTIMIZER, "task.max_seq_len=40", "task.truncate=true")
    ) as task:
        program, seen, earlier = task.trainer._program, set(), 0.01
        program.steps, slots = [(op, checked(op, compute)) for op, compute in program.steps], program.slots
        task.trainer.write("gradients", np.full(task.parameters.count, earlier))
        training.gradients_at_random(task)
        assert len(seen) == 9 + (name == "gemma2")
        task.trainer.write("means", means := tiny.uniform(2, task.parameters.count) / 100)
        task.trainer.write("squares", means**2)
        before, step = list(map(task.trainer.read, SLOTS)), task.schedule.adam_step(2, 7)._replace(max_norm=0.1)
        norm, clipping = step.norm_and_clipping(defined.partial_squares(before[1], step.gradient_scale))
        assert (task.trainer.update(step), clipping < 1) == (norm, True)
        after = [task.trainer.read(slot) for slot in ("parameters", "means", "squares")]
        np.testing.assert_array_equal(after, defined.adamw(*before, step, clipping))


@pytest.mark.parametrize(
    "name", ["plain", thorough("gemma2"), thorough("qwen3"), thorough("gpt_neox"), thorough("gemma4")]
)
def test_numpy_trains_as_the_compiled_kernels_do_but_for_rounding(name, checkpoints):
    found = []
    for kernels in ("numpy", "compiled"):
        with runs.loaded(training.config(checkpoints(name), f"kernels={kernels}")) as task:
            _, values, losses, gradients = training.gradients_at_random(task)
            norm = task.trainer.update(task.schedule.adam_step(1, len(losses))._replace(eps=0.01, step_size=1.0))
            found.append((losses, gradients, norm, task.trainer.read("parameters") - values))
    for ours, compiled in zip(*found, strict=True):
        assert training.relative_error(ours, compiled) < 1e-4
