"""Jinja templates over a row's fields. A row's own text is never read as a template."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.meta import find_undeclared_variables
from jinja2.runtime import Context

from doppler_engine.config.checks import Fields
from doppler_engine.errors import ConfigError, Fault, InputError, did_you_mean, refuse
from doppler_engine.text.patterns import Pattern
from doppler_engine.text.sandbox import Sandbox, budgeted

DataFields = Mapping[str, Any]
_WHOLE_ROW = "row"
_TEXT_FILTERS = ("capitalize", "lower", "regex_replace", "replace", "string", "title", "trim", "upper")
_CURE_FOR_NULL = "give a default, as in {{ hint or '' }}, or leave such rows out with task.data.where"


class _MissingField(jinja2.StrictUndefined):
    @property
    def _undefined_message(self) -> str:
        holder, name = self._undefined_obj, self._undefined_name
        if holder is jinja2.utils.missing and name:
            raise _LacksFieldError(name)
        if isinstance(holder, dict):
            return f"there is no field {name!r} among {', '.join(holder)}{did_you_mean(str(name), holder)}"
        return super()._undefined_message


class _LacksFieldError(Exception):
    pass


class _RowSandbox(Sandbox):
    """Where Jinja would turn a null into the text `None`, this refuses it."""

    def __init__(self, finalize: Callable[..., Any]) -> None:
        super().__init__(undefined=_MissingField, keep_trailing_newline=True, finalize=finalize)
        self.filters |= {"regex_replace": _regex_replace, "fromjson": json.loads, "tojson": _to_json}
        self.filters |= {name: _refusing_null(self.filters[name]) for name in _TEXT_FILTERS}

    def parse(self, *arguments: Any, **options: Any) -> nodes.Template:
        tree = super().parse(*arguments, **options)
        for joined in list(tree.find_all(nodes.Concat)):
            joined.nodes = [
                nodes.Filter(part, "string", [], [], None, None, lineno=part.lineno) for part in joined.nodes
            ]
        return tree.set_environment(self)  # type: ignore[return-value]

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field called `items` or `values` comes before the mapping's method."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


class RowTemplate:
    """One that is a single expression keeps its type. `key` is the setting that holds it."""

    def __init__(self, key: str, source: str) -> None:
        self.key, self._source = key, source
        self._written: list[Any] = []

        @jinja2.pass_context  # which keeps Jinja from calling it while it compiles
        def note(context: Context, value: Any) -> Any:
            self._written.append(_plain(value))
            return self._written[-1]

        sandbox = _RowSandbox(note)
        try:
            self._template = sandbox.bounded_template(source)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            hint = f'; write a field with a space in its name as {_WHOLE_ROW}["Best Answer"]'
            raise refuse(key, f"is not a valid template ({error}){hint * ('end of print' in str(error))}") from error
        tree = sandbox.parse(source)
        texts = (
            node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str) and node.value.strip()
        )
        self.names = find_undeclared_variables(tree) | set(texts)  # the fields that it may read

    @classmethod
    def of_expression(cls, key: str, source: str) -> "RowTemplate":
        """For a setting in which the braces may be left out."""
        return cls(key, source.strip() if "{{" in source else f"{{{{ {source} }}}}")

    def value(self, row: DataFields) -> Any:
        if self._source in row:
            raise InputError(f"{self.key} is the plain text {self._source!r}; for that field, write it in {{{{ }}}}")
        self._written.clear()
        try:
            with budgeted():
                text = self._template.render({_WHOLE_ROW: row, **row})
        except _LacksFieldError as error:
            [name] = error.args
            problem = f"the row has no field {name!r}; its fields are {', '.join(row)}{did_you_mean(name, row)}"
            raise InputError(f"{self.key}: {problem}") from error
        except UnicodeError as error:
            raise InputError(f"{self.key} gives text that is not valid Unicode") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"{self.key} failed: {error}") from error
        if len(self._written) == 1 and text == str(self._written[0]):
            return self._written[0]
        if None in self._written:
            raise self._null()
        return text

    def text(self, row: DataFields) -> str:
        return self.as_text(self.value(row))

    def as_text(self, value: Any) -> str:
        if value is None:
            raise self._null()
        if isinstance(value, list | dict):
            raise InputError(f"{self.key} must give a text here, not {value!r:.80}")
        return str(value)

    def _null(self) -> InputError:
        return InputError(f"{self.key} writes a value that is null; {_CURE_FOR_NULL}")


def _plain(value: Any) -> Any:
    """As JSON would hold it. Anything else would be written with its address in memory."""
    if isinstance(value, jinja2.Undefined):
        value._fail_with_undefined_error()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, str):
        value.encode()  # JSON can spell half a character, which no tokenizer takes
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, dict):
        return {key: _plain(child) for key, child in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(map(_plain, value))
    raise TypeError(f"it writes a {type(value).__name__}" + "; call it with ()" * callable(value))


def _refusing_null(function: Callable[..., Any]) -> Callable[..., Any]:
    subject = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def refusing(*arguments: Any, **named: Any) -> Any:
        if arguments[subject] is None:
            raise TypeError(f"a value that is null would become a text; {_CURE_FOR_NULL}")
        return function(*arguments, **named)

    return refusing


def _regex_replace(text: Any, pattern: str, replacement: str) -> str:
    return Pattern(pattern).replace(str(text), replacement)


def _to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, indent=indent)


def template_faults(fields: Fields, templates: Iterable[str], expressions: Iterable[str]) -> Iterator[Fault]:
    """Of the syntax of those keys' values."""
    for keys, make in ((templates, RowTemplate), (expressions, RowTemplate.of_expression)):
        for key in keys:
            for source in value if isinstance(value := fields[key], list) else [value]:
                try:
                    if isinstance(source, str):
                        make(key, source)
                except ConfigError as error:
                    yield from error.faults
