"""Tool calls through the `openai` package."""

import json
from pathlib import Path

import openai
import pytest

from doppler_engine.server.parameters import read_chat
from tests.support.conversations import conversation
from tests.support.serving import CHAT
from tests.support.tools import TEMPLATE, named, tool

NULL = {"properties": {"city": {"const": None}}, "required": ["city"], "additionalProperties": False}


def test_a_call_whole_and_streamed_and_the_turn_after_it(serve):
    Path("t.jinja").write_text(TEMPLATE)
    messages = conversation("user:Hi")
    asked = {"model": "tiny", "tools": [tool(parameters=NULL, strict=True)], "seed": 1, "max_tokens": 99}
    forced = asked | {"messages": messages, "tool_choice": named("weather")}
    with serve("model.chat_template=t.jinja", "sampling.tool_format=hermes") as server:
        chat = server.openai.chat.completions
        [whole] = chat.create(**forced).choices
        with chat.stream(**forced) as stream:
            [streamed] = stream.get_final_completion().choices
        [call], [streamed_call] = whole.message.tool_calls, streamed.message.tool_calls
        assert (whole.finish_reason, streamed.finish_reason, whole.message.content) == (
            "tool_calls",
            "tool_calls",
            None,
        )
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": None})
        assert (streamed_call.id, streamed_call.function.arguments) == (call.id, call.function.arguments)
        for answer in (whole.message, streamed.message):
            turns = [*messages, answer, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
            reply = chat.create(**asked | {"max_tokens": 1}, messages=turns)
            assert reply.usage.prompt_tokens == len("weather;user:Hi.assistant:weather.tool:Rain.assistant:")
        [cut] = chat.create(**forced | {"max_tokens": 20}).choices
        assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
        assert cut.message.content.startswith("<tool_call>")
        assert "not valid JSON" in cut.tool_call_error
        with pytest.raises(openai.BadRequestError, match="cannot go with a structured output") as refusal:
            chat.create(**forced, response_format={"type": "json_object"})
        assert refusal.value.param == "tools"


def test_strict_schemas_count_towards_the_servers_limit(server):
    large = tool(parameters={"description": "a" * 1000}, strict=True)
    status, reply = server.post(CHAT, {"messages": conversation("user:Hi"), "tools": [large]})
    assert (status, reply["error"]["param"]) == (400, "tools")
    assert "server.max_schema_chars=1000" in reply["error"]["message"]


def test_what_the_openai_package_adds_to_a_call_stays_out_of_the_prompt():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"index": 1}'}}
    echoed = call | {"index": 0, "function": call["function"] | {"parsed_arguments": {"index": 1}}}
    request = read_chat(json.dumps({"messages": [{"role": "assistant", "tool_calls": [echoed]}]}).encode())
    assert request.records[0]["messages"] == [{"role": "assistant", "tool_calls": [call]}]
