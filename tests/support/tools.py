"""Tools, their calls in each format, and parsing an output that arrives in pieces."""

from doppler_engine.text.reasoning import ReasoningParser, formats, joined
from doppler_engine.text.tool_calls import tool_formats
from tests.support.conversations import template

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TEMPLATE = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}" + template(
    "m.content ~ (m.tool_calls or []) | map(attribute='function.name') | join"
)
ARGUMENTS = {"city": "12", "days": 3}
_JSON = '{"city": "12", "days": 3}'
_OBJECT = f'{{"name": "weather", "arguments": {_JSON}}}'
WRITTEN = {
    "hermes": f"<tool_call>\n{_OBJECT}\n</tool_call>",
    "qwen_xml": "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    "apriel": f"<tool_calls>[{_OBJECT}]</tool_calls>",
    "llama3": _OBJECT.replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS]weather[ARGS]{_JSON}",
    "mistral_list": f"[TOOL_CALLS][{_OBJECT}]",
    "granite": f"<|tool_call|>[{_OBJECT}]",
    "gpt_oss": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
}


def tool(name="weather", parameters=SCHEMA, **fields):
    return {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": parameters, **fields}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def parsed_however_cut(text, name, reasoning, schema=SCHEMA, open_thought=None):
    """The reasoning, answer, calls and error, which must be the same whole, cut at any place, and by characters."""

    def parsed(pieces):
        parser = ReasoningParser(formats().get(reasoning), open_thought, tool_formats()[name])
        for piece in pieces:
            parser.push(piece)
        parser.flush()
        calls, words, error = tool_formats()[name].parse(parser.call_text, {"weather": schema})
        parser.add_answer(words)
        return joined(parser.pieces, reasoning=True), joined(parser.pieces, reasoning=False), calls, error

    whole = parsed([text])
    for pieces in (text, *((text[:at], text[at:]) for at in range(len(text)))):
        assert parsed(pieces) == whole, pieces
    return whole
