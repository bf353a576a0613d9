"""What makes it safe to leave running: limits, keys, clients that go away, failures, swaps, and the end."""

import json
import signal
import subprocess
from pathlib import Path

import openai
import pytest

from doppler_engine.backends.cpu.backend import CpuPlan
from tests.support import tiny
from tests.support.adapters import using, write_peft
from tests.support.serving import COMPLETIONS, events, read_reply, serving, serving_apart, tiny_overrides

ENDLESS = {"prompt": "Hello", "max_tokens": 200, "logit_bias": {tiny.EOS: -100}}


@pytest.mark.parametrize(
    ("changes", "waiting"),
    [
        ({"n": 2}, 0),
        ({"n": 2, "stream": True}, 0),
        ({"echo": True, "logprobs": 1, "prompt": "a" * 200, "max_tokens": 9}, 1),
    ],
)
def test_a_client_that_hangs_up_stops_its_samples_and_frees_their_pages(server, brake, changes, waiting):
    before, brake.steps = server.wait_until_idle(), 2
    with server.begin(COMPLETIONS, ENDLESS | changes):
        assert server.wait_for(waiting_samples=waiting, running_samples=2 - waiting)["pages_in_use"] > 0
    server.wait_until_idle()
    brake.release()
    server.complete(prompt="Hi", max_tokens=1)
    after, hung_up = server.wait_until_idle(), ("requests_total", COMPLETIONS, "499")
    assert after["generated_tokens_total"] - before["generated_tokens_total"] <= 2 * 2 + 1
    assert after[hung_up] == before.get(hung_up, 0) + 1


def test_a_large_body_gets_413_whether_or_not_its_size_is_announced(server):
    exact = json.dumps({"prompt": "Hi"}).encode().ljust(20000)
    assert server.post(COMPLETIONS, exact)[0] == server.post(COMPLETIONS, iter([exact[:9], exact[9:]]))[0] == 200
    for body in (exact + b" ", iter([exact, b" "])):
        status, reply = server.post(COMPLETIONS, body)
        assert (status, "server.max_body_bytes=20000" in reply["error"]["message"]) == (413, True)


def test_a_full_queue_gets_429_and_a_stalled_client_loses_its_place(serve, brake):
    with serve("server.max_queue=2", "server.stall_seconds=0.3") as server:
        client, brake.steps = server.openai, 0
        waiting = [server.begin(COMPLETIONS, {"prompt": "Hi"}) for _ in range(2)]
        server.wait_for(waiting_samples=2)
        with pytest.raises(openai.RateLimitError, match=r"server\.max_queue=2"):
            client.completions.create(model="tiny", prompt="Hi")
        assert server.send("GET", "/health") == (200, '{"status":"ok"}')
        brake.release()
        assert [read_reply(each)[0] for each in waiting] == [200, 200]
        assert read_reply(server.begin(COMPLETIONS, {"prompt": "Hi"}, unsent=1))[0] == 408
        server.wait_until_idle()


def test_without_a_key_a_web_page_cannot_use_it(server):
    for headers, status in (
        ({"Origin": "https://example.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.test:8000"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "[::1]:8000"}, 200),
    ):
        assert server.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1}, headers)[0] == status


def test_the_command_asks_for_its_key_never_shows_it_and_ends_cleanly(checkpoints):
    Path("key").write_text((key := "sk-0123456789abcdef") + "\n")
    arguments = tiny_overrides(checkpoints("plain"), "server.api_key_file=key", "server.model_name=tiny")
    with serving_apart(arguments, stderr=subprocess.PIPE) as server:
        with pytest.raises(openai.AuthenticationError) as refused:
            server.openai.with_options(api_key=f"{key}0").models.list()
        assert key not in str(refused.value)
        statuses = [server.send("GET", path)[0] for path in (f"/v1/models?key={key}", "/metrics", "/health")]
        assert statuses == [401, 401, 200]
        stream = server.openai.with_options(api_key=key).completions.create(model="tiny", **ENDLESS, stream=True)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * 198 + ["length"]
        out, error = server.process.communicate(timeout=60)
    assert (server.process.returncode, out, key in error, "Traceback" in error) == (0, "", False, False)
    assert [path.name for path in Path().iterdir()] == ["key"]


def test_requests_that_outlast_the_shutdown_are_told(serve, brake):
    with serve("server.shutdown_seconds=0") as server:
        brake.steps = 0
        whole, streamed = (server.begin(COMPLETIONS, ENDLESS | {"stream": stream}) for stream in (False, True))
        server.wait_for(waiting_samples=2)
        server.stop()
        assert read_reply(whole)[0] == 503
        assert json.loads(events(read_reply(streamed)[1])[-1])["error"]["code"] == "shutting_down"


def test_after_nan_or_a_broken_step_later_requests_get_a_sound_engine(tmp_path, monkeypatch):
    folder = tiny.write_checkpoint(
        tmp_path / "tiny", edit=lambda tensors: tensors["model.embed_tokens.weight"][7].fill("nan")
    )
    asked = {"model": "tiny", "prompt": "Hello, how are you today?", "echo": True, "logprobs": 0, "max_tokens": 2}
    with serving(tiny_overrides(folder)) as server:
        before = server.complete(**asked)["choices"]
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.openai.completions.create(model="tiny", prompt=[7] * 40)
        assert server.complete(**asked)["choices"] == before
        with monkeypatch.context() as broken:
            broken.setattr(CpuPlan, "collect", lambda plan: 1 / 0)
            with pytest.raises(openai.APIError, match="a step failed"):
                list(server.openai.completions.create(**asked, stream=True))
        assert server.complete(**asked)["choices"] == before
        metrics = server.wait_until_idle()
    assert metrics["restarts_total"] == metrics["requests_total", COMPLETIONS, "500"] == 2


def test_adapters_are_models_and_a_swap_spares_running_requests(serve, brake, doppler, configure):
    def release(version, seed, key="team"):
        options = ("--bundle", "styles", "--version", version, "--signer", "team", "--key", f"{key}.private.jwk")
        assert doppler("sign", "site/manifest.json", write_peft("site/poet", seed), *options)[0] == 0

    def expected(*adapters):
        return tiny.generate(configure(using(*adapters)), ["Hello"])[0].logprobs

    def logprobs(reply):
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    assert doppler("keygen", "team")[0] == doppler("keygen", "stranger")[0] == 0
    release(1, 1)
    own, old, new = write_peft("own", 9), write_peft("old", 1), write_peft("new", 2)
    trust = ("hot_swap=signed", "hot_swap.trusted_signers=[{id:team,public_key:team.public.jwk}]")
    asked = {"prompt": "Hello", "logprobs": 0}
    with serve(using(own), *trust, "hot_swap.manifest=site/manifest.json") as server:
        models = {"tiny": [], "own": [own], "poet": [old], "own+poet": [own, old]}
        assert [model.id for model in server.openai.models.list()] == list(models)
        replies = {name: server.complete(**asked, model=name) for name in models}
        assert [logprobs(reply) for reply in replies.values()] == [expected(*each) for each in models.values()]
        assert server.complete(**asked)["model"] == "own+poet"
        assert (
            len({str(logprobs(server.complete(**asked, model=name, echo=True, max_tokens=0))) for name in models}) == 4
        )

        brake.steps = 3
        running = server.begin(COMPLETIONS, asked | {"model": "poet"})
        server.wait_for(running_samples=1)
        release(2, 2)
        assert server.post("/hot-swap") == (200, {"bundle": "styles", "version": "2", "models": list(models)})
        brake.release()
        after = server.complete(**asked, model="poet")
        assert logprobs(json.loads(read_reply(running)[1])) == logprobs(replies["poet"])
        assert logprobs(after) == expected(new)
        assert len({reply["system_fingerprint"] for reply in [*replies.values(), after]}) == 5

        release(3, 3, key="stranger")
        status, refusal = server.post("/hot-swap")
        assert (status, "signature is not team's" in refusal["error"]["message"]) == (409, True)
        assert logprobs(server.complete(**asked, model="poet")) == logprobs(after)


def test_a_stream_goes_on_while_another_request_has_its_long_prompt_computed(serve, brake):
    with serve("scheduler.prefill_chunk=4", "scheduler.run_ahead=1") as server:
        brake.steps = 3
        with server.begin(COMPLETIONS, ENDLESS):
            server.wait_for(generated_tokens_total=2)
            with server.begin(COMPLETIONS, {"prompt": "a" * 200, "max_tokens": 1}):
                server.wait_for(waiting_samples=1)
                brake.steps = 20
                server.wait_for(generated_tokens_total=22, running_samples=2)
