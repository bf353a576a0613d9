"""A sample's bytes depend on nothing but its own inputs."""

import json

import pytest

import doppler_engine as de
from tests.support import tiny

SAMPLED = [
    "sampling.temperature=0.9",
    "sampling.top_k=100",
    "sampling.top_p=0.9",
    "sampling.repetition_penalty=1.3",
    "sampling.frequency_penalty=0.2",
    "sampling.top_logprobs=2",
    # Sequences then end at different steps, with others in flight.
    f"sampling.stop_token_ids=[{','.join(map(str, range(0, 256, 20)))}]",
]
_SHARED = tiny.token_prompt(40)["token_ids"]
PROMPTS = [
    *(tiny.token_prompt(length) for length in (1, 2, 15, 16, 17, 63, 64, 65, 150)),
    *({"token_ids": _SHARED + tiny.token_prompt(length)["token_ids"]} for length in (3, 30)),
]


def as_bytes(results):
    return [json.dumps(vars(result) | {"id": None}) for result in results]


def test_alone_in_a_batch_reversed_and_with_a_warm_prefix_cache(kernel_set, configure):
    config = configure(*kernel_set, *SAMPLED)
    with de.Engine(config) as engine:
        batch = engine.generate(PROMPTS)
        assert {result.finish_reason for result in batch} == {"stop", "length"}
        assert as_bytes(engine.generate(PROMPTS)) == as_bytes(batch)
    with de.Engine(configure(*kernel_set, *SAMPLED, "kv_cache.prefix_cache=false")) as engine:
        assert as_bytes(engine.generate(PROMPTS[::-1]))[::-1] == as_bytes(batch)
        assert as_bytes(engine.generate([prompt])[0] for prompt in PROMPTS) == as_bytes(batch)
        assert as_bytes(engine.generate(PROMPTS[:3])) == as_bytes(batch[:3])


@pytest.mark.parametrize(
    "layout",
    [
        ["scheduler.prefill_chunk=7", "kv_cache.page_size=5", "scheduler.run_ahead=1"],
        ["scheduler.prefill_chunk=300", "kv_cache=contiguous", "scheduler.max_batch=3", "scheduler.run_ahead=9"],
        ["kv_cache.num_pages=16"],
    ],
    ids=["small_chunks_and_pages", "one_chunk_contiguous", "scarce_pages"],
)
@pytest.mark.parametrize("kernel_set", ["compiled", "numpy", "subgroup"], indirect=True)
def test_chunks_pages_and_batch_limits(layout, kernel_set, configure):
    expected = tiny.generate(configure(*kernel_set, *SAMPLED), PROMPTS)
    assert as_bytes(tiny.generate(configure(*kernel_set, *SAMPLED, *layout), PROMPTS)) == as_bytes(expected)


@pytest.mark.thorough
@pytest.mark.parametrize("kernel_set", ["compiled", "numpy"], indirect=True)
def test_cpu_threads_ours_and_those_of_blas(kernel_set, tmp_path):
    from threadpoolctl import threadpool_limits

    # Wide enough for BLAS to use threads if it were allowed to.
    folder = tiny.write_checkpoint(tmp_path / "model", hidden_size=576, intermediate_size=1000, num_hidden_layers=1)
    outputs = []
    for threads in (1, 2, 5):
        with threadpool_limits(threads):
            config = tiny.config(
                folder, *kernel_set, *SAMPLED, f"backend.threads={threads}", f"scheduler.max_batch={2 * threads - 1}"
            )
            outputs.append(as_bytes(tiny.generate(config, PROMPTS)))
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.thorough
def test_split_weights_and_the_public_encoder(adapter, configure):
    limits = ["backend.max_binding_bytes=36000", "backend.max_workgroups=16", "backend.encoding=public"]
    small = ["backend=wgpu", *SAMPLED, "scheduler.max_batch=2", "kv_cache.num_pages=16"]
    assert as_bytes(tiny.generate(configure(*small, *limits), PROMPTS)) == as_bytes(
        tiny.generate(configure(*small), PROMPTS)
    )


def test_seed_sample_and_stream_each_give_other_noise(backend, configure):
    prompt = tiny.token_prompt(20)
    settings = [backend, "sampling.temperature=1.0", "sampling.stop_token_ids=[]", "task.samples=4"]
    first = tiny.generate(configure(*settings, "seed=0"), [prompt, {**prompt, "stream": 1}, prompt])
    other_seed = tiny.generate(configure(*settings, "seed=1"), [prompt])
    assert [result.sample for result in first] == [0, 1, 2, 3] * 3
    assert as_bytes(first[:4]) == as_bytes(first[8:])
    assert len({tuple(result.token_ids) for result in first + other_seed}) == 12


def test_both_backends_draw_the_same_tokens(adapter, configure):
    cpu, gpu = (
        tiny.generate(configure(backend, *SAMPLED, "kv_cache.dtype=f32"), PROMPTS)
        for backend in ("backend=numpy", "backend=wgpu")
    )
    assert [result.token_ids for result in gpu] == [result.token_ids for result in cpu]
