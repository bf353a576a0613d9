"""Against Transformers itself, in float32."""

import functools

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.bundled import CONF
from tests.oracle import record
from tests.support import tiny
from tests.support.marks import hardware

pytestmark = pytest.mark.oracle
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_recorded_values_are_what_transformers_gives(tmp_path):
    live, stored = record.record(tmp_path), record.read_reference()
    assert live["chats"] == stored["chats"]
    assert live["models"].keys() == stored["models"].keys()
    for name, samples in live["models"].items():
        for sample, kept in zip(samples, stored["models"][name], strict=True):
            assert sample["token_ids"] == kept["token_ids"]
            np.testing.assert_allclose(sample["logprobs"], kept["logprobs"], rtol=0, atol=2e-5)


def test_kl_divergence_and_top1_agreement(backend, checkpoints):
    import torch

    prompt = tiny.token_prompt(150)
    settings = [backend, tiny.write_records([prompt])]
    de.run(tiny.score_config(checkpoints("yarn"), *settings, "output.dir=reference"))
    run, rechunked = (
        de.run(tiny.score_config(checkpoints("plain"), *settings, "task.reference=reference", *changes))
        for changes in ([], ["scheduler.prefill_chunk=37", "scheduler.run_ahead=1"])
    )
    assert run.results == rechunked.results
    with torch.no_grad():
        theirs, own = (
            record.load_model(checkpoints(name))(torch.tensor([prompt["token_ids"][:-1]])).logits[0].double()
            for name in ("yarn", "plain")
        )
    expected = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (theirs, own)))
    print("largest difference:", np.abs(run.results[0].kl_divergences[1:] - expected.numpy()).max(), expected.mean())
    np.testing.assert_allclose(run.results[0].kl_divergences[1:], expected, rtol=0, atol=2e-5)
    assert run.results[0].top1_agreements[1:] == (theirs.argmax(-1) == own.argmax(-1)).tolist()


def test_a_model_with_real_head_and_row_widths(kernel_set, tmp_path):
    shape = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 8,
        "num_hidden_layers": 1,
        "vocab_size": 5000,
    }
    folder = tiny.write_checkpoint(tmp_path / "model", **shape)
    config = tiny.config(
        folder, *kernel_set, "kv_cache.dtype=f32", "sampling.max_tokens=4", "scheduler.prefill_chunk=256"
    )
    model = record.load_model(folder)
    for result in tiny.generate(config, [tiny.token_prompt(length) for length in (3, 200)]):
        expected = record.greedy(model, result.prompt_token_ids, 4)
        assert result.token_ids == expected["token_ids"]
        np.testing.assert_allclose(result.logprobs, expected["logprobs"], rtol=0, atol=1e-4)


@functools.cache
def smollm2():
    return record.load_model(SMOLLM2), record.load_tokenizer(SMOLLM2)


@pytest.mark.hub
@pytest.mark.parametrize("backend", ["numpy", hardware("wgpu")], indirect=True)
def test_smollm2_greedy_tokens_and_logprobs(backend, request):
    is_slow = backend == "backend=wgpu" and request.getfixturevalue("adapter").is_software
    count, questions = (8, 1) if is_slow else (32, 3)
    prompts = ["Why is the sky blue?", "Write a Python function that adds 12  + 345.", "東京 is a city. " * 30][
        :questions
    ]
    overrides = [backend, "kv_cache.dtype=f32", f"sampling.max_tokens={count}", "sampling.stop_token_ids=[]"]
    model, tokenizer = smollm2()
    for prompt, result in zip(prompts, tiny.generate(de.load_config(None, overrides), prompts), strict=True):
        chat = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        assert result.prompt_token_ids == chat["input_ids"]
        expected = record.greedy(model, result.prompt_token_ids, count)
        assert result.token_ids == expected["token_ids"]
        assert result.text == tokenizer.decode(result.token_ids).rstrip("\ufffd")
        print("largest difference:", np.abs(np.subtract(result.logprobs, expected["logprobs"])).max())
        np.testing.assert_allclose(result.logprobs, expected["logprobs"], rtol=0, atol=2e-3)


@pytest.mark.hub
def test_smollm2_perplexity_in_windows(backend, request):
    import torch

    is_slow = backend == "backend=wgpu" and request.getfixturevalue("adapter").is_software
    text = (CONF / "experiment" / "data" / "passage.txt").read_text().strip()[: 120 if is_slow else None]
    window, stride = (20, 10) if is_slow else (64, 24)
    settings = ["task=score", f"task.window={window}", f"task.stride={stride}", "kv_cache.dtype=f32", backend]
    run = de.run(de.load_config(None, [*settings, tiny.write_records([text])]))
    model, tokenizer = smollm2()
    tokens, losses, scored = torch.tensor(tokenizer.encode(text)), [], 1
    assert len(tokens) > window
    for end in [*range(window, len(tokens), stride), len(tokens)]:
        inputs = tokens[None, end - window : end]
        labels = inputs.clone()
        labels[:, : scored - end] = -100
        with torch.no_grad():
            losses.append(float(model(inputs, labels=labels).loss) * (end - scored))
        scored = end
    expected = np.exp(sum(losses) / (len(tokens) - 1))
    print("relative difference:", run.metrics["perplexity"] / expected - 1)
    assert run.metrics["perplexity"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.hub
def test_smollm2_choices_differ_as_their_whole_texts_do():
    import torch

    context, choices = "Which city is the capital of France?\n\n", ["Paris", "7"]
    records = tiny.write_records([{"context": context, "choices": choices, "answer": 0}])
    run = de.run(de.load_config(None, ["task=score", "kv_cache.dtype=f32", "backend=numpy", records]))
    model, tokenizer = smollm2()
    totals = []
    for choice in choices:
        tokens = torch.tensor([tokenizer.encode(context + choice)])
        with torch.no_grad():
            totals.append(-float(model(tokens, labels=tokens).loss) * (tokens.shape[1] - 1))
    lead = run.results[0].logprob - run.results[1].logprob
    print(
        "the answer's lead:", lead, "in Transformers:", totals[0] - totals[1], [r.token_texts[-4:] for r in run.results]
    )
    assert (lead, run.metrics["accuracy"]) == (pytest.approx(totals[0] - totals[1], abs=1e-3), 1)
