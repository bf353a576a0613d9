"""Bad requests and bad configs."""

import select
import socket
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.cli import commands
from tests.support.serving import CHAT, COMPLETIONS

HI = {"messages": [{"role": "user", "content": "Hi"}]}


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": content}}}


BAD_COMPLETIONS = [
    ({"prompt": None}, "prompt", "is missing"),
    ({"prompt": []}, "prompt", "a list of token ids"),
    ({"prompt": [[]]}, "prompt", "not empty"),
    ({"prompt": [1, "a"]}, "prompt", "must be an integer"),
    ({"prompt": ["a", 1]}, "prompt", "must be text"),
    ({"prompt": [True]}, "prompt", "must be an integer"),
    ({"prompt": [-1, 2, 3]}, "prompt", ">= 0"),
    ({"prompt": [277]}, "prompt", "outside the model's vocabulary"),
    ({"prompt": "\ud800"}, "prompt", "not valid Unicode"),
    ({"prompt": "a" * 255}, "prompt", "kv_cache.max_seq_len=256"),
    ({"prompt": ["a"] * 9}, "prompt", "server.max_choices=8"),
    ({"prompt": ["a"] * 3, "n": 3}, "n", "server.max_choices=8"),
    ({"n": 0}, "n", ">= 1"),
    ({"max_tokens": 0}, "max_tokens", "only with `echo`"),
    ({"max_tokens": 254}, "max_tokens", "kv_cache.max_seq_len=256"),
    ({"max_tokens": "auto"}, "max_tokens", "must be an integer"),
    ({"temperature": "auto"}, "temperature", "must be a number"),
    ({"temperature": float("nan")}, "temperature", "not a finite number"),
    ({"seed": 2**63}, "seed", "<="),
    ({"logprobs": 21}, "logprobs", "server.max_top_logprobs=20"),
    ({"logit_bias": {"277": 1}}, "logit_bias", "outside the model's vocabulary"),
    ({"logit_bias": {"a": 1}}, "logit_bias", "token ids"),
    ({"stop": ""}, "stop", "none may be empty"),
    ({"top_k": -2}, "top_k", ">= -1"),
    ({"suffix": "end"}, "suffix", "is not implemented"),
    ({"best_of": 2}, "best_of", "is not implemented"),
    ({"temprature": 2}, "temprature", "did you mean temperature?"),
    ({"": 2}, "", "is not implemented"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "goes with the type"),
    (schema({"type": "array", "contains": {}}), "response_format", "#/contains: cannot be enforced"),
    (schema({"const": "a" * 1000}), "response_format", "server.max_schema_chars=1000"),
    (schema({"type": "null"}) | {"stop": "a"}, "stop", "structured output"),
]
BAD_CHATS = [
    ({"messages": []}, "messages", "not empty"),
    ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role", "one of"),
    ({"messages": [{"role": "user"}]}, "messages", "needs `content`"),
    ({"messages": [{"role": "user", "content": "a", "audio": {}}]}, "messages.0.audio", "not a known key"),
    ({"top_logprobs": 2}, "top_logprobs", "needs `logprobs: true`"),
    ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens", "contradicts"),
    ({"echo": True}, "echo", "is not implemented"),
    ({"functions": [{"name": "f"}]}, "functions", "is not implemented, so it must be"),
    ({"tool_choice": "required"}, "tool_choice", "there are no `tools`"),
    ({"store": True}, "store", "is not implemented"),
    ({"modalities": ["text", "audio"]}, "modalities", "is not implemented"),
    ({"reasoning_effort": "low"}, "reasoning_effort", "not among the variables"),
    ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages", "not among the variables"),
    ({"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}, "reasoning_effort", "contra"),
]


def test_a_bad_parameter_is_named_with_the_cause(server):
    for path, sound, cases in ((COMPLETIONS, {"prompt": "Hi"}, BAD_COMPLETIONS), (CHAT, HI, BAD_CHATS)):
        for changes, param, cause in cases:
            status, reply = server.post(path, sound | changes)
            assert (status, reply["error"]["param"]) == (400, param), changes
            assert cause in reply["error"]["message"]
    assert server.complete(prompt="Hi", max_tokens=253.0, n=1.0, seed=1.0, stop=["\0", "a"], suffix=None)


def test_a_body_that_is_no_json_object_and_a_route_that_is_none(server):
    for body in (b"", b"{", b"[]", b"\xff{}", b'{"prompt":' + b"[" * 5000 + b"]" * 5000 + b"}", b"9" * 5000):
        status, reply = server.post(COMPLETIONS, body)
        assert (status, reply["error"]["code"]) == (400, "invalid_json")
    for path, expected in (("/v1/embeddings", 404), ("/v1/models", 405), ("/hot-swap", 409)):
        status, reply = server.post(path)
        assert (status, [*reply["error"]]) == (expected, ["message", "type", "param", "code"])


def test_no_request_makes_the_server_read_a_path_or_fetch_an_address(server):
    Path("own.json").write_text('{"const": 1}')
    path = Path("own.json").absolute()
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/own.json"
        for place in (url, path.as_uri(), str(path)):
            for changes in (
                schema(place),
                schema({"$ref": place}),
                schema({"$schema": place}),
                schema({"properties": {"a": {"$ref": place}}}),
                schema({"$ref": "#/examples/0", "examples": [{"$ref": place}]}),
                {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": place}}]}]},
            ):
                assert server.post(CHAT, HI | changes)[0] == 400, changes
            assert server.post(CHAT, HI | {"model": place})[0] == 404
            assert server.post("/hot-swap", {"manifest": place})[0] == 400
        based = schema({"$id": url, "$ref": "#/$defs/a", "$defs": {"a": {"const": 2}}})
        assert server.complete(prompt="a", **based)["choices"][0]["text"] == "2"
        assert not select.select([bait], [], [], 0)[0]


def test_a_schema_that_breaks_the_validator_spoils_only_its_own_output(server):
    """The grammar reads this pattern, and Python does not. Below `examples`, nothing has checked it."""
    odd = {"$ref": "#/examples/0", "examples": [{"type": "string", "pattern": r"^\x{41}$"}]}
    [choice] = server.complete(prompt="a", max_tokens=30, **schema(odd))["choices"]
    assert (choice["finish_reason"], "cannot be checked" in choice["error"]) == ("invalid", True)
    assert server.metrics()["restarts_total"] == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("server.host=192.0.2.1", "server.api_key_file: is null, but other machines"),
        ("server.host=localhost", "server.host: must be an IP address"),
        ("server.api_key_file=absent", "server.api_key_file: cannot read"),
        ("server.api_key_file=experiment.yaml", "must hold one key"),
        ("sampling.top_logprobs=21", "server.max_top_logprobs: must be at least"),
        ("server.response_format.reasoning={end:'</s>',max_tokens:1}", "server.response_format.reasoning.end: holds"),
        ("hot_swap=signed", "hot_swap.manifest: is null"),
        ("diagnostics=residuals", "diagnostics=none"),
        ("task=score", "add task=generate"),
    ],
)
def test_a_config_that_cannot_be_served(doppler, experiment, changes, cause):
    status, out, error = doppler("serve", experiment, "server.port=0", changes)
    assert (status, out, cause in error, "schema_version" in error) == (2, "", True, False), error


def test_a_port_in_use_is_found_before_the_model_is(doppler, server):
    status, _, error = doppler("serve", "model.source=./absent", f"server.port={server.address[1]}")
    assert (status, "server.port: cannot listen" in error) == (2, True)


def test_only_a_server_takes_the_section(doppler, experiment, configure):
    for command in ("run", "chat"):
        status, _, error = doppler(command, experiment, "server=local")
        assert (status, "server: is for `doppler serve`" in error) == (2, True)
    assert configure("server=local", "~server") == configure()
    with pytest.raises(de.ConfigError, match="server: is for"):
        de.Engine(configure("server=local"))


def test_a_missing_extra_is_named(doppler, monkeypatch):
    monkeypatch.setattr(commands, "find_spec", lambda name: name != "uvicorn")
    assert doppler("serve") == (2, "", "error: doppler serve needs uvicorn; run: pip install 'doppler-engine[serve]'\n")
