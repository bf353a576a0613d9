"""The `openai` package, as it is."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support import tiny
from tests.support.serving import CHAT, COMPLETIONS, events

HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
RANDOM = {"model": "tiny", "temperature": 1, "seed": 5}


def test_models(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").object == "model"
    openai.types.Model.model_validate(server.openai.models.retrieve("tiny").to_dict(), strict=True)


def test_a_completion_has_the_packages_types(server):
    reply = server.openai.completions.create(**RANDOM, prompt="Hello", logprobs=2)
    assert openai.types.Completion.model_validate(reply.to_dict(), strict=True).choices[0].logprobs.tokens


def test_a_prompt_that_is_only_echoed_may_fill_the_context(server, configure):
    context, create = configure().kv_cache.max_seq_len, server.openai.completions.create
    asked = {"model": "tiny", "echo": True, "logprobs": 0}
    full, shorter = (
        create(**asked, prompt=[65] * length, max_tokens=0).choices[0].logprobs.token_logprobs
        for length in (context, context - 1)
    )
    assert (len(full), full[:-1]) == (context, shorter)
    for length, max_tokens in ((context + 1, 0), (context, 1), (context, None)):
        with pytest.raises(openai.BadRequestError) as raised:
            create(**asked, prompt=[65] * length, max_tokens=max_tokens)
        assert raised.value.code == "context_length_exceeded"


def test_a_chat_takes_from_the_config_what_it_leaves_out(server, configure):
    [expected] = tiny.generate(configure(), [{"messages": HELLO}])
    reply = server.openai.chat.completions.create(model="tiny", messages=HELLO, stop=None)
    openai.types.chat.ChatCompletion.model_validate(reply.model_dump())
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content, choice.logprobs) == ("assistant", expected.text, None)
    assert (choice.finish_reason, choice.token_ids) == ("length", expected.token_ids)
    length = len(expected.prompt_token_ids)
    assert reply.usage.to_dict() == {"prompt_tokens": length, "completion_tokens": 12, "total_tokens": length + 12}
    # An answer goes back as the package gave it, with its nulls.
    again = [*HELLO, choice.message.model_dump(), {"role": "user", "content": [{"type": "text", "text": "More"}]}]
    assert server.openai.chat.completions.create(model="tiny", messages=again).usage.prompt_tokens > length


def test_a_stream_adds_up_to_the_whole_reply(server):
    asked = RANDOM | {"messages": HELLO, "n": 3, "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 20}
    whole = server.openai.chat.completions.create(**asked)
    options = {"include_usage": True, "include_obfuscation": False}
    chunks = list(server.openai.chat.completions.create(**asked, stream=True, stream_options=options))
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict(), strict=True)
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    assert {(chunk.id, chunk.system_fingerprint) for chunk in chunks} == {(chunks[0].id, whole.system_fingerprint)}
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert len(own) >= len(choice.token_ids) > 1
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [entry for part in own for entry in part.logprobs.content] == choice.logprobs.content
        for token, entry in zip(choice.token_ids, choice.logprobs.content, strict=True):
            assert len(entry.top_logprobs) == 2
            assert token > 255 or entry.bytes == [token]
    assert len({choice.message.content for choice in whole.choices}) == 3


@pytest.mark.parametrize(("path", "prompt"), [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hello"})])
@pytest.mark.parametrize("has_usage", [False, True])
def test_a_stream_ends_with_its_reason_then_its_usage_then_done(server, path, prompt, has_usage):
    status, text = server.send("POST", path, prompt | {"stream": True, "stream_options": {"include_usage": has_usage}})
    *chunks, done = events(text)
    chunks = list(map(json.loads, chunks))
    assert (status, done) == (200, "[DONE]")
    if has_usage:
        assert chunks.pop()["usage"]["completion_tokens"] == 12
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 11 + ["length"]
    assert not any(chunk.get("usage") for chunk in chunks)


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_tame: bool


class Home(pydantic.BaseModel):
    pet: Pet
    rooms: Literal[1, 2] | None


def test_structured_output(server):
    asked = RANDOM | {"messages": HELLO, "response_format": Home, "max_tokens": 180, "n": 2}
    parsed = [choice.message.parsed for choice in server.openai.chat.completions.parse(**asked).choices]
    assert [type(home) for home in parsed] == [Home, Home]
    with server.openai.chat.completions.stream(**asked) as stream:
        assert [choice.message.parsed for choice in stream.get_final_completion().choices] == parsed
    with pytest.raises(openai.LengthFinishReasonError):
        server.openai.chat.completions.parse(**asked | {"max_tokens": 5})
    eager = {"logit_bias": {ord("}"): 100}, "response_format": {"type": "json_object"}}
    assert server.openai.chat.completions.create(**asked | eager).choices[0].message.content == "{}"


def test_stop_and_logit_bias(server):
    asked = {"model": "tiny", "prompt": "Hello", "logit_bias": {ord("a"): 100, ord("b"): 50}, "frequency_penalty": 30}
    assert server.openai.completions.create(**asked, max_tokens=3).choices[0].text == "aab"
    [choice] = server.openai.completions.create(**asked, stop="ab").choices
    assert (choice.text, choice.finish_reason) == ("a", "stop")
    assert (
        "".join(part.choices[0].text for part in server.openai.completions.create(**asked, stop=["ab"], stream=True))
        == "a"
    )


@pytest.mark.parametrize(
    ("changes", "kind", "code", "param"),
    [
        ({"model": "tin"}, openai.NotFoundError, "model_not_found", "model"),
        ({"temperature": -1}, openai.BadRequestError, "invalid_value", "temperature"),
        ({"temperature": -1, "stream": True}, openai.BadRequestError, "invalid_value", "temperature"),
        ({"tool_choice": "required"}, openai.BadRequestError, "invalid_value", "tool_choice"),
        ({"max_completion_tokens": 250}, openai.BadRequestError, "context_length_exceeded", "max_completion_tokens"),
    ],
)
def test_errors_become_the_packages_own(server, changes, kind, code, param):
    with pytest.raises(kind) as raised:
        server.openai.chat.completions.create(**{"model": "tiny", "messages": HELLO} | changes)
    assert (raised.value.code, raised.value.param, raised.value.type) == (code, param, "invalid_request_error")


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_parsed_answer_can_be_sent_back_as_the_package_gives_it(server):
    class Verdict(pydantic.BaseModel):
        ok: bool

    chat, question = server.openai.chat.completions, {"role": "user", "content": "Hi"}
    answer = chat.parse(model="tiny", messages=[question], response_format=Verdict, max_tokens=99).choices[0].message
    whole, plain = (
        chat.create(model="tiny", messages=[question, earlier, question], seed=1).choices
        for earlier in (answer, {"role": "assistant", "content": answer.content})
    )
    assert isinstance(answer.parsed, Verdict)
    assert whole == plain
