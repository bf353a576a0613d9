"""Reading and grading tool calls."""

import pytest

from doppler_engine.config.schema import load_schema
from doppler_engine.engine.records import expected_of
from doppler_engine.errors import InputError
from doppler_engine.text.tool_calls import Call, tool_formats
from tests.support.tools import ARGUMENTS, WRITTEN, parsed_however_cut, tool

CALL = Call("weather", ARGUMENTS)
HERMES = WRITTEN["hermes"]


def test_the_schema_lists_the_formats():
    listed = load_schema("sampling.json")["properties"]["tool_format"]["anyOf"][0]["enum"]
    assert {*listed} - {"auto"} == {*tool_formats()} == {*WRITTEN}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_is_read_with_or_without_a_thought(name):
    form, thought = "think", "<think>to=functions <tool_call></think>\n\n"
    if name == "gpt_oss":
        form, thought = "channels", "<|channel|>analysis<|message|>to=functions <tool_call><|end|><|start|>assistant"
    assert parsed_however_cut(WRITTEN[name], name, form) == ("", "", [CALL], None)
    assert parsed_however_cut(thought + WRITTEN[name], name, form) == ("to=functions <tool_call>", "", [CALL], None)


def test_words_among_calls_are_the_answer():
    assert parsed_however_cut(f"A <b\n{HERMES} B {HERMES}\n", "hermes", None) == ("", "A <b\n\nB", [CALL, CALL], None)
    assert parsed_however_cut(text := f" Say {WRITTEN['llama3']} ", "llama3", None) == ("", text, [], None)
    quoting = HERMES.replace("12", "</tool_call>")
    assert parsed_however_cut(quoting, "hermes", None)[2] == [("weather", {"city": "</tool_call>", "days": 3})]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HERMES[:30], "not valid JSON"),
        (HERMES[:-3], "does not end"),
        (HERMES.replace("weather", "news"), "no tool 'news'"),
        (HERMES.replace("3", "NaN"), "not a JSON object"),
        (HERMES.replace("12", r"\ud800"), "not a JSON object"),
        (HERMES.replace("arguments", "args"), "'args' outside"),
        ("<tool_call>[]</tool_call>", "no `name`"),
    ],
)
def test_a_call_that_does_not_parse_stays_text(text, words):
    _, answer, calls, error = parsed_however_cut(f"{HERMES}\n{text}", "hermes", None)
    assert (answer, calls) == (text, [CALL])
    assert words in error


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " true\n", " true\n"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "array"}, "[1, True]", [1, True]),
        ({"$ref": "#/$defs/unit"}, "celsius", "celsius"),
    ],
)
def test_the_schema_types_a_value_in_xml(schema, text, value):
    written = WRITTEN["qwen_xml"].replace("12", text)
    [call] = parsed_however_cut(written, "qwen_xml", None, {"properties": {"city": schema}})[2]
    assert call.arguments["city"] == value


def test_calls_are_graded_in_any_order_and_by_value():
    calls = [{"name": "f", "arguments": {"a": 1, "b": 2}}, {"function": {"name": "g", "arguments": "{}"}}]
    expected = expected_of("tool_calls", {"tools": [tool()], "expected": calls})
    assert expected.are([Call("g", {}), Call("f", {"b": 2.0, "a": 1})])
    assert not expected.are([Call("g", {}), Call("f", {"a": True, "b": 2})])
    assert not expected.are([Call("g", {}), Call("g", {}), Call("f", {"a": 1, "b": 2})])


@pytest.mark.parametrize(
    ("match", "record", "words"),
    [
        ("tool_calls", {"expected": []}, "needs `tools`"),
        ("tool_calls", {"tools": [tool()], "expected": "weather"}, "needs a list of calls"),
        ("exact", {"expected": [{"name": "f"}]}, "is for task.match=tool_calls"),
        ("exact", {"expected": []}, "needs texts"),
    ],
)
def test_what_is_expected_must_suit_the_grader(match, record, words):
    with pytest.raises(InputError, match=words):
        expected_of(match, record)
