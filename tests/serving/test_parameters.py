"""Parameters that change nothing, template variables, and the length of a chat's answer."""

from pathlib import Path

import pytest

from tests.support.conversations import conversation, template, thinking
from tests.support.serving import CHAT

HI = {"messages": conversation("user:Hi", "assistant:Yes?", "user:Well"), "seed": 1, "temperature": 1}
INERT = {
    **dict.fromkeys(("user", "safety_identifier", "prompt_cache_key"), "ann"),
    "tools": [],
    "functions": [],
    "tool_choice": "auto",
    "function_call": "none",
    "parallel_tool_calls": True,
    "store": False,
    "metadata": {"a": "b"},
    "service_tier": "auto",
    "modalities": ["text"],
    "verbosity": "medium",
    "top_k": -1,
    "top_logprobs": 0,
    "stream_options": {"include_usage": True},
    "chat_template_kwargs": {},
    "prediction": {"type": "content", "content": "Yes"},
}


def answer(server, **body):
    status, reply = server.post(CHAT, HI | body)
    assert status == 200, reply
    return reply["choices"], reply["usage"]


def test_what_changes_nothing_is_accepted(server):
    first, earlier, last = HI["messages"]
    sent_back = earlier | {"annotations": [], "tool_calls": [], "refusal": None, "audio": None}
    assert answer(server, **INERT, messages=[first, sent_back, last]) == answer(server)
    plain = {"prompt": "Hi", "seed": 1, "temperature": 1}
    assert (
        server.complete(**plain, user="a", best_of=1, suffix="", top_k=0)["choices"]
        == server.complete(**plain)["choices"]
    )


def test_template_variables_and_a_filter_replace_the_configs(serve):
    Path("t.jinja").write_text(
        template(only="m.role != 'developer' and 'tool_calls' not in m") + "{{ mood }}{{ reasoning_effort }}"
    )
    changes = "model.chat_template=t.jinja", "task.chat_variables.mood=calm", "sampling.top_k=1"
    with serve(*changes) as server:

        def length(**body):
            return answer(server, **body)[1]["prompt_tokens"]

        configured = length()
        assert length(reasoning_effort="low") == configured + len("low")
        assert length(chat_template_kwargs={"mood": "", "reasoning_effort": "high"}) == configured
        assert length(messages=[each | {"tool_calls": []} for each in HI["messages"]]) == configured
        assert answer(server, top_k=-1) == answer(server, top_k=277) != answer(server)
        status, reply = server.post(CHAT, {"messages": conversation("developer:Be brief.", "user:Hi")})
        assert (status, reply["error"]["param"]) == (400, "messages")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([], 150),
        (["server.chat_max_tokens=null"], 128),
        (["server.chat_max_tokens=5"], 5),
        (["sampling.max_tokens=7"], 7),
    ],
)
def test_a_chat_without_max_tokens(changes, expected, serve):
    prompt_tokens = len("^|user: Hi\n|assistant:")
    endless = "sampling.max_tokens=128", "sampling.stop_token_ids=[]", f"kv_cache.max_seq_len={prompt_tokens + 150}"
    with serve(*endless, *changes) as server:
        assert answer(server, messages=conversation("user:Hi"))[1]["completion_tokens"] == expected


def test_reasoning_comes_apart_from_the_content(serve):
    with serve(*thinking()) as server:
        asked = {"model": "tiny", "messages": conversation("user:Hi"), "max_tokens": 16}
        message = server.openai.chat.completions.create(**asked).choices[0].message
        assert (message.reasoning_content, message.content) == ("aaa", "aa")
        chunks = server.openai.chat.completions.create(**asked, stream=True, extra_body={"max_reasoning_tokens": 1})
        deltas = [chunk.choices[0].delta for chunk in chunks]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "a"
        assert "".join(delta.content for delta in deltas) == "aaaa"
        assert server.complete(prompt="<think>", max_tokens=16)["choices"][0]["text"] == "aaa\n</think>\n\naa"
        status, reply = server.post(CHAT, HI | {"max_reasoning_tokens": 1, "response_format": {"type": "json_object"}})
        assert (status, reply["error"]["param"]) == (400, "max_reasoning_tokens")
