"""Calls that real chat templates render parse back to themselves."""

import pytest

from doppler_engine.text.chat import ChatTemplate, normalised
from doppler_engine.text.conversation import ChatEncoder
from doppler_engine.text.reasoning import format_in
from doppler_engine.text.tool_calls import tool_format_in, tool_formats
from tests.support import llama_cpp
from tests.support.conversations import conversation
from tests.support.tools import parsed_however_cut, tool

pytestmark = pytest.mark.llama_cpp
DATE = "2025-01-01"
ARGUMENTS = {"city": '12 "東"\n<b>', "days": 3, "hot": True, "tags": ["a", 1.5], "more": {"key": None}}
TEMPLATES = [
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "hermes", "<|im_end|>"),
    ("Qwen-Qwen2.5-7B-Instruct", "hermes", "<|im_end|>"),
    ("Qwen-Qwen3-0.6B", "hermes", "<|im_end|>"),
    ("ibm-granite-granite-4.0", "hermes", "<|end_of_text|>"),
    ("Qwen3-Coder", "qwen_xml", "<|im_end|>"),
    ("Qwen3.5-4B", "qwen_xml", "<|im_end|>"),
    ("meta-llama-Llama-3.1-8B-Instruct", "llama3", "<|eot_id|>"),
    ("meta-llama-Llama-3.2-3B-Instruct", "llama3", "<|eot_id|>"),
    ("Mistral-Small-3.2-24B-Instruct-2506", "mistral", "</s>"),
    ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral", "</s>"),
    ("mistralai-Mistral-Nemo-Instruct-2407", "mistral_list", "</s>"),
    ("ibm-granite-granite-3.3-2B-Instruct", "granite", "<|end_of_text|>"),
    ("openai-gpt-oss-120b", "gpt_oss", "<|call|>"),
]


@pytest.mark.parametrize(("file", "name", "end"), TEMPLATES)
def test_a_rendered_call_parses_back(file, name, end):
    source = (llama_cpp.source() / "models" / "templates" / f"{file}.jinja").read_text(encoding="utf-8")
    assert tool_format_in(source) == name
    form, template = tool_formats()[name], ChatTemplate(source, {"bos_token": "", "eos_token": "</s>"})
    count, question, chat = 2 if form.between else 1, conversation("user:Hi"), ChatEncoder(template, None, DATE, {})
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    message = normalised({"role": "assistant", "tool_calls": [call] * count})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}
    assert "Rain" in chat.prompt([*question, message, result], [tool()], form)

    message = form.with_calls_in_content(message) if form.in_content else message
    answered = template.render([*question, message], DATE, {"tools": [tool()]}, opens_answer=False)
    opening = chat.prompt(question, [tool()], form).rpartition("Hi")[2]
    output = answered.rpartition("Hi")[2].removeprefix(opening).rpartition(end)[0]
    thought = "" if opening.rstrip().endswith("<think>") else None
    parsed = parsed_however_cut(output, name, format_in(source), open_thought=thought)
    assert parsed == ("", "", [("weather", ARGUMENTS)] * count, None)
