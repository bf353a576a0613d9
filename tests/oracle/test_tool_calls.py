"""Calls that real chat templates render parse back to themselves."""

import re
from collections import Counter

import pytest

from doppler_engine.text.chat import ChatTemplate, normalised
from doppler_engine.text.conversation import ChatEncoder
from doppler_engine.text.reasoning import format_in
from doppler_engine.text.tokenizer import shared_length
from doppler_engine.text.tool_calls import tool_format_in, tool_formats
from tests.support import llama_cpp
from tests.support.conversations import conversation, real_templates
from tests.support.tools import parsed_however_cut, tool

pytestmark = pytest.mark.llama_cpp
DATE = "2025-01-01"
ARGUMENTS = {"city": '12 "東"\n<b>', "days": 3, "hot": True, "tags": ["a", 1.5], "more": {"key": None}}
FORMATS = {
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "ibm-granite-granite-4.0": "hermes",
    "Qwen3-Coder": "qwen_xml",
    "Qwen3.5-4B": "qwen_xml",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral_list",
    "ibm-granite-granite-3.3-2B-Instruct": "granite",
    "openai-gpt-oss-120b": "gpt_oss",
    "unsloth-Apriel-1.5": "apriel",
    "Reka-Edge": "hermes",
}


def test_formats_are_known_by_their_templates():
    folder = llama_cpp.source() / "models" / "templates"
    assert {name: tool_format_in((folder / f"{name}.jinja").read_text(encoding="utf-8")) for name in FORMATS} == FORMATS


def written_calls(source, form, count):
    """The opening of an answer, and what a model writes after it to make the calls, without its end token."""
    template = ChatTemplate(source, {"bos_token": "", "eos_token": "</s>"})
    question, chat = conversation("user:Hi"), ChatEncoder(template, None, DATE, {})
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    message = normalised({"role": "assistant", "tool_calls": [call] * count})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}
    assert "Rain" in chat.prompt([*question, message, result], [tool()], form)

    def answered(answer):
        return template.render([*question, answer], DATE, {"tools": [tool()]}, opens_answer=False).rpartition("Hi")[2]

    opening = chat.prompt(question, [tool()], form).rpartition("Hi")[2]
    end = form.stop or answered(*conversation("assistant:Bye")).rpartition("Bye")[2].strip()
    output = answered(form.with_calls_in_content(message) if form.in_content else message)
    # Some templates open a past answer otherwise than a new one. The two part at a character or a whole tag.
    asked, given = (re.findall("(?s)<[^<>]*>|.", text) for text in (opening, output))
    opening = "".join(asked[: shared_length(asked, given)])
    return opening, output.removeprefix(opening).strip().removesuffix(end).rstrip()


def test_a_rendered_call_parses_back():
    counts = Counter()
    for file, source in real_templates().items():
        if name := tool_format_in(source):
            count = 2 if tool_formats()[name].between else 1
            opening, output = written_calls(source, tool_formats()[name], count)
            thought = "" if opening.rstrip().endswith("<think>") else None
            parsed = parsed_however_cut(output, name, format_in(source), open_thought=thought)
            assert parsed == ("", "", [("weather", ARGUMENTS)] * count, None), file
            counts[name] += 1
    print(counts.total(), "templates:", dict(counts))
    assert counts.keys() == tool_formats().keys()
