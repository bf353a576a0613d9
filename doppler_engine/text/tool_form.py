"""The grammar of tool calls, for `tool_choice`, `strict` and `parallel_tool_calls`."""

import json
from collections.abc import Mapping
from typing import Any

from doppler_engine.errors import InputError
from doppler_engine.text.chat import TAG
from doppler_engine.text.forms import Form, InvalidOutputError
from doppler_engine.text.grammar import Vocabulary
from doppler_engine.text.json_form import ANNOTATIONS, JsonForm
from doppler_engine.text.json_schema import DEFINITIONS
from doppler_engine.text.tokenizer import Tokenizer
from doppler_engine.text.tool_calls import SLOT, Json, ToolFormat, declared_types

_SPACES = 1  # templates write JSON on one line, with a space after each comma and colon
_XML_TEXT = r"text[lazy]: /(?s:.*)<\/parameter>/"
_XML_ARGUMENTS = r'("<parameter=" /[^>\n]+/ ">\n" text "\n")*'


class ToolCallForm(Form):
    """Calls of the tools in `schemas`, whose arguments are any object where the schema is None.

    `lead` precedes them, after a little white space. `instead` is a text that may stand in place of it all.
    """

    json_whitespace = _SPACES

    def __init__(
        self,
        form: ToolFormat,
        schemas: Mapping[str, Json | None],
        tokens: tuple[Tokenizer, Vocabulary],
        *,
        is_parallel: bool,
        lead: str,
        instead: str | None,
    ) -> None:
        self._format, (self._tokenizer, self._vocabulary) = form, tokens
        self._schemas = {name: schema or {} for name, schema in schemas.items()}
        self._strict: dict[str, JsonForm] = {}
        self._rules = [_XML_TEXT] if form.body == "xml" else []
        self._any_arguments = self._rule(
            _XML_ARGUMENTS if form.body == "xml" else JsonForm({"type": "object"}, _SPACES).expression
        )
        call = self._rule(" | ".join(self._call(name, schema) for name, schema in schemas.items()))
        further = f"({self._literal(form.between)} {call})*" if is_parallel and form.between else ""
        openings = " | ".join(self._literal(lead + opening) for opening in form.openings)
        space, other = "" if lead else r"/\n{1,2}/?", f" | {self._literal(instead)}" if instead else ""
        start = f"start: {space} ({openings}) {call} {further} {self._literal(form.closing)}{other}"
        self.lark = "\n".join([start, *self._rules])
        self.breadth = len(schemas) + sum(each.breadth for each in self._strict.values())

    def value_of(self, text: str) -> Any:
        parsed = self._format.parse(text, self._schemas)
        if parsed.error or not parsed.calls:
            raise InvalidOutputError(parsed.error or "no tool was called")
        for name, arguments in parsed.calls:
            if name in self._strict:
                self._strict[name].value_of(json.dumps(arguments))
        return parsed.calls

    def _rule(self, body: str) -> str:
        self._rules.append(f"rule{len(self._rules)}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _call(self, name: str, schema: Json | None) -> str:
        rule = self._any_arguments if schema is None else self._strict_arguments(name, schema)
        slots = {"NAME": json.dumps(name), "ARGUMENTS": rule, "CALLID": "/[a-zA-Z0-9]{9}/"}
        ways = (SLOT.split(written) for written in self._format.calls)
        return " | ".join(" ".join(slots.get(part) or self._literal(part) for part in way) for way in ways)

    def _strict_arguments(self, name: str, schema: Json) -> str:
        try:
            self._strict[name] = arguments = JsonForm({**schema, "type": "object"}, _SPACES)
            return self._rule(self._xml(schema) if self._format.body == "xml" else arguments.expression)
        except InputError as error:
            raise InputError(f"the `parameters` of the strict tool {name!r}: {error}") from error

    def _xml(self, schema: Json) -> str:
        _refuse_others(schema, {"type", "properties", "required", "additionalProperties"}, "#")
        properties, required = schema.get("properties", {}), schema.get("required", ())
        if undeclared := [name for name in required if name not in properties]:
            raise InputError(f"#/required: {undeclared[0]!r} is not among the `properties`")
        shared = {key: schema[key] for key in ("$schema", *DEFINITIONS) if key in schema}
        parameters = []
        for name, part in properties.items():
            if part is False:
                continue
            if declared_types(part) != {"string"}:
                own = JsonForm(shared | ({} if part is True else part), _SPACES)
                value = self._rule(own.expression) + r' "\n</parameter>"'
            else:
                _refuse_others(part, {"type", "enum", "const"}, f"#/properties/{name}")
                choices = [part["const"]] if "const" in part else part.get("enum", ())
                value = " | ".join(_quoted(f"{choice}\n</parameter>") for choice in choices) or "text"
            opening = _quoted(f"<parameter={name}>\n")
            parameters.append(rf'({opening} ({value}) "\n")' + "?" * (name not in required))
        return " ".join(parameters) or '""'

    def _literal(self, text: str) -> str:
        """A grammar's texts never match a special token, which has to be named by its id."""
        parts = []
        for part in filter(None, TAG.split(text)):
            token = self._tokenizer.token_id(part)
            is_special = token is not None and self._vocabulary.tokens.is_special_token(token)
            parts.append(f"<[{token}]>" if is_special else _quoted(part))
        return " ".join(parts)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse_others(schema: Json, enforced: set[str], place: str) -> None:
    if others := [key for key in schema.keys() - enforced - ANNOTATIONS if not key.startswith("x-")]:
        raise InputError(f"{place}/{min(others)}: cannot be enforced where arguments are written as XML")
