"""What the server computes is what a run computes."""

import json
import shutil
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.backends.cpu.backend import CpuBackend
from tests.support import tiny
from tests.support.interventions import entry, intervening
from tests.support.marks import thorough
from tests.support.serving import COMPLETIONS, events, read_reply, serving, tiny_overrides

SAMPLING = {"temperature": 0.9, "top_p": 0.95, "top_k": 50, "presence_penalty": 0.5, "max_tokens": 16}
PROMPT = tiny.token_prompt(70)["token_ids"]  # longer than a prefill chunk


def samples(reply):
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in reply["choices"]]


def test_a_seeded_request_is_the_same_alone_among_32_others_and_in_a_run(server, brake, doppler, experiment):
    asked = SAMPLING | {"prompt": "Once upon a time", "seed": 0, "logprobs": 0, "n": 2}
    alone = samples(server.complete(**asked))

    before, brake.steps = server.wait_until_idle(), 0
    others = [
        {"prompt": tiny.token_prompt(3 + seed)["token_ids"], "temperature": seed / 16, "logprobs": seed % 5}
        | {"echo": seed % 8 == 0, "stream": seed % 2 == 0, "max_tokens": 20, "logit_bias": {tiny.EOS: -100}}
        for seed in range(32)
    ]
    connections = [server.begin(COMPLETIONS, body) for body in [*others[:16], asked, *others[16:]]]
    server.wait_for(waiting_samples=32 + 2 + 4)
    brake.release()
    replies = list(map(read_reply, connections))
    after = server.wait_until_idle()
    assert {status for status, _ in replies} == {200}
    steps, rows = (after[name] - before[name] for name in ("decode_steps_total", "decode_rows_total"))
    assert rows / steps > 16

    settings = [f"sampling.{name}={value}" for name, value in SAMPLING.items()]
    assert (
        doppler("run", experiment, *settings, "task.samples=2", "output.dir=out", "--prompt", asked["prompt"])[0] == 0
    )
    run = [(result.token_ids, result.logprobs) for result in de.load("out").results]
    assert alone == samples(json.loads(replies[16][1])) == run
    assert run[0] != run[1]


def test_a_request_without_a_seed_gets_a_fresh_one_and_is_told(server):
    asked = SAMPLING | {"prompt": "Hello", "logprobs": 0, "logit_bias": {tiny.EOS: -100}}
    first, second = server.complete(**asked), server.complete(**asked)
    assert first["seed"] != second["seed"]
    assert samples(second) != samples(first) == samples(server.complete(**asked, seed=first["seed"]))


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_a_logprob_for_each_prompt_token_cached_or_not(server, checkpoints, max_tokens):
    prompts = [tiny.token_prompt(70, max_tokens + 1)["token_ids"], [65], [65, 66]]
    records = tiny.write_records([{"token_ids": prompts[0]}, {"token_ids": prompts[2]}])
    long, short = de.run(tiny.score_config(checkpoints("plain"), records, "kv_cache.dtype=f16")).results
    asked = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    cold = server.complete(**asked)
    server.complete(prompt=prompts[0])
    assert server.complete(**asked)["choices"] == cold["choices"]
    assert cold["usage"] == {
        "prompt_tokens": 73,
        "completion_tokens": 3 * max_tokens,
        "total_tokens": 73 + 3 * max_tokens,
    }
    for choice, expected in zip(cold["choices"], [long.logprobs, [None], short.logprobs], strict=True):
        logprobs = choice["logprobs"]
        assert {len(values) for values in logprobs.values()} == {len(expected) + max_tokens}
        assert logprobs["token_logprobs"][: len(expected)] == expected
        assert logprobs["top_logprobs"][0] is None
        for name, logprob, top in list(zip(*list(logprobs.values())[:3], strict=True))[1:]:
            assert top[name] == logprob <= next(iter(top.values()))
    assert cold["choices"][2]["logprobs"]["text_offset"] == [0, 1, 2][: 2 + max_tokens]


def test_echoed_text_has_its_offsets_and_a_stop_token_has_an_entry(server):
    asked = {"prompt": "aé!", "echo": True, "logprobs": 0, "max_tokens": 1, "logit_bias": {tiny.EOS: 100}}
    [choice] = server.complete(**asked)["choices"]
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("aé!", [], "stop")
    assert choice["logprobs"]["tokens"] == ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", "!", "</s>"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1, 2, 3]
    streamed, _ = events(server.send("POST", COMPLETIONS, asked | {"stream": True})[1])
    assert json.loads(streamed)["choices"] == [choice]
    odd = server.complete(prompt=[0, 255, 276], echo=True, max_tokens=0, logprobs=0)["choices"][0]
    assert odd["logprobs"]["tokens"] == ["\0", r"bytes:\xff", ""]  # the last only pads the head
    assert server.complete(prompt="aé!", echo=True, max_tokens=0)["choices"][0]["text"] == "aé!"


@pytest.mark.parametrize(
    "changes",
    [
        ("kv_cache=contiguous", "speculative=ngram"),
        thorough(("backend=wgpu",)),
    ],
    ids=["contiguous_with_drafts", "wgpu"],
)
def test_a_prompts_alternatives_are_those_that_generation_sees(checkpoints, changes, request):
    if "backend=wgpu" in changes:
        request.getfixturevalue("adapter")
    with serving([*tiny.overrides(checkpoints("plain")), "kv_cache.dtype=f32", *changes]) as server:
        [drawn] = server.complete(prompt=PROMPT, max_tokens=4, logprobs=5, temperature=1, seed=1)["choices"]
        [scored] = server.complete(prompt=PROMPT + drawn["token_ids"], max_tokens=0, logprobs=5, echo=True)["choices"]
        server.wait_until_idle()
    for one, other in zip(drawn["logprobs"]["top_logprobs"], scored["logprobs"]["top_logprobs"][-4:], strict=True):
        assert len(one) >= 5
        assert list(one) == list(other)
        assert one == pytest.approx(other, abs=1e-4)


def test_a_sweeps_job_is_served_as_it_is(doppler, experiment):
    records = tiny.write_records([{"prompt": "Hi", "expected": "yes"}])
    form = ("task=structured", "task.choices=[yes,no,maybe]", "task.match=exact", "task.samples=4", records)
    status, _, error = doppler("sweep", experiment, *form, "sampling.temperature=0,2", "output.dir=sweep")
    assert status == 0, error
    job = sorted(Path("sweep").glob("**/results.jsonl"))[1]
    with serving([], job.with_name("config.yaml")) as server:
        [model] = server.openai.models.list()
        asked = {"model": model.id, "messages": [{"role": "user", "content": "Hi"}], "seed": 0}
        answers = [choice.message.content for choice in server.openai.chat.completions.create(**asked).choices]
        free = server.openai.chat.completions.create(**asked, response_format={"type": "text"}, n=1)
    assert answers == [result.text for result in de.load(job.parent).results]
    assert len(set(answers)) > 1
    assert free.choices[0].message.content not in ("yes", "no", "maybe")


def test_a_schema_holds_once_the_reasoning_has_ended(serve):
    with serve("server.response_format.reasoning={end:'</think>',max_tokens:3}") as server:
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": 42}}}
        asked = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40}
        [choice] = server.openai.chat.completions.create(
            **asked, response_format=form, logit_bias={ord("m"): 100}
        ).choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("mmm", "42", "stop")


def test_the_fingerprint_follows_what_the_bits_depend_on(server, checkpoints, tmp_path):
    def fingerprint(folder, *changes):
        with serving(tiny_overrides(folder, "server.score_prompts=false", *changes)) as other:
            assert other.post(COMPLETIONS, {"prompt": "a", "echo": True, "logprobs": 0})[1]["error"]["param"] == "echo"
            return other.complete(prompt="a", max_tokens=1)["system_fingerprint"]

    own, plain = server.complete(prompt="a")["system_fingerprint"], checkpoints("plain")
    assert fingerprint(shutil.copytree(plain, tmp_path / "copy"), "kv_cache.page_size=8") == own
    other = tiny.write_checkpoint(tmp_path / "other", edit=lambda tensors: tensors["model.norm.weight"].fill(1))
    assert len({own, fingerprint(other), fingerprint(plain, "kernels=numpy")}) == 3


def test_a_seed_of_zero_is_a_seed_and_n_gives_different_samples(server):
    first, again = (server.complete(prompt="Hi", seed=0, n=4, temperature=1.0) for _ in range(2))
    assert (first["seed"], first["choices"]) == (0, again["choices"])
    assert len({tuple(choice["token_ids"]) for choice in first["choices"]}) == 4


def test_a_server_generates_and_scores_with_one_cache(serve, monkeypatch):
    compiled, original = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda *given: compiled.append(given) or original(*given))
    with serve("server.score_prompts=true") as server:
        answer = server.openai.completions.create(model="tiny", prompt="Bees make", echo=True, logprobs=2, max_tokens=3)
    assert all(answer.choices[0].logprobs.token_logprobs[1:])
    assert len(compiled) == 1


def test_an_echo_of_a_text_with_its_own_start_token(server):
    [choice] = server.complete(prompt="<s>Hi", echo=True, max_tokens=0, logprobs=0)["choices"]
    assert (choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (["<s>", "H", "i"], [0, 3, 4])


def test_interventions_change_the_fingerprint_and_an_echo_counts_as_the_prompt(server, serve):
    asked = {"prompt": "Bees", "echo": True, "logprobs": 0, "max_tokens": 3, "temperature": 0}
    with serve(intervening(entry("scale", positions="generated", scale=-1))) as steered:
        answers = server.complete(**asked), steered.complete(**asked)
    plain, edited = (each["choices"][0]["logprobs"]["token_logprobs"] for each in answers)
    assert (plain[:-2] == edited[:-2], plain[-2] == edited[-2]) == (True, False)
    assert answers[0]["system_fingerprint"] != answers[1]["system_fingerprint"]
