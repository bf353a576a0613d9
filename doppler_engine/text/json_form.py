"""Output constrained by a JSON Schema: checking that the schema can be enforced, and validating the result."""

import json
import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import product
from typing import Any

import jsonschema
from jsonschema import Draft202012Validator, FormatChecker, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend
from llguidance import LLMatcher
from referencing import Registry

from doppler_engine.config.tree import KeyPath, is_deeper
from doppler_engine.errors import InputError, did_you_mean
from doppler_engine.limits import MAX_JSON_LEVELS, MAX_SCHEMA_CHARACTERS
from doppler_engine.text.forms import Form, InvalidOutputError, gist
from doppler_engine.text.json_schema import (
    DEFINITIONS,
    HOLD_NAMED_SCHEMAS,
    HOLD_SCHEMAS,
    Schema,
    restated,
    subschemas,
    with_real_dates,
)
from doppler_engine.text.patterns import Pattern, check_syntax

_DIALECTS = {
    "json-schema.org/draft/2020-12/schema": jsonschema.Draft202012Validator,
    "json-schema.org/draft/2019-09/schema": jsonschema.Draft201909Validator,
    "json-schema.org/draft-07/schema": jsonschema.Draft7Validator,
    "json-schema.org/draft-06/schema": jsonschema.Draft6Validator,
}
_ENFORCED = {
    *("$ref", "type", "const", "enum", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *HOLD_NAMED_SCHEMAS,
    *HOLD_SCHEMAS,
}
# These ask nothing of a value. Pydantic writes `discriminator` beside a `oneOf` that says the same.
ANNOTATIONS = {
    *("$schema", "$id", "$anchor", "$comment", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly", "discriminator", *DEFINITIONS),
}
# jsonschema checks other formats only if further packages happen to be installed, and no result may depend on that.
_CHECKED_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")


def dialect_of(schema: Schema) -> Any:
    """The class that validates against `schema`. One that names no draft is read as the latest."""
    if "$schema" not in schema:
        return jsonschema.Draft202012Validator
    if dialect := _DIALECTS.get(str(schema["$schema"]).partition("://")[2].removesuffix("#")):
        return dialect
    raise InputError(f"#/$schema: {schema['$schema']!r} is none of the drafts 6, 7, 2019-09 and 2020-12")


def pointer(path: Iterable[str | int]) -> str:
    return "#" + "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in path)


def schema_faults(schema: Schema) -> list[str]:
    """What is invalid or unenforceable in a schema. Each check relies on those before it."""
    if faults := _too_large(schema) or _malformed(schema):
        return faults
    enforced = restated(schema)
    return _too_large(enforced) or list(_unenforceable(enforced)) or _uncompilable(enforced)


def _too_large(schema: Schema) -> list[str]:
    if is_deeper(schema, MAX_JSON_LEVELS):
        return [f"is nested too deeply: it has more than {MAX_JSON_LEVELS} levels"]
    if len(json.dumps(schema, ensure_ascii=False, separators=(",", ":"))) > MAX_SCHEMA_CHARACTERS:
        return [f"has more than {MAX_SCHEMA_CHARACTERS:,} characters"]
    return []


def _malformed(schema: Schema) -> list[str]:
    dialect, formats = dialect_of(schema), jsonschema.FormatChecker([])
    # jsonschema's own check expects only the first of these.
    formats.checks("regex", raises=(re.error, OverflowError, ValueError))(_compiles)
    checker = dialect(dialect.META_SCHEMA, format_checker=formats)
    causes = (best_match([error]) for error in checker.iter_errors(schema))
    return sorted({f"{pointer(cause.absolute_path)}: {cause.message}" for cause in causes})


def _compiles(pattern: object) -> bool:
    if isinstance(pattern, str):
        check_syntax(pattern)
    return True


def _unenforceable(schema: Schema) -> Iterator[str]:
    keywords = dialect_of(schema).VALIDATORS.keys()
    for path, part in subschemas(schema):
        for keyword in part:
            if keyword in _ENFORCED and keyword in keywords:
                problem = _unenforceable_use(keyword, part)
            elif keyword in ANNOTATIONS or (keyword.startswith("x-") and keyword != "x-guidance"):
                problem = None
            elif keyword in keywords:
                problem = "cannot be enforced token by token"
            else:
                problem = f"is not a keyword that can be enforced{did_you_mean(keyword, _ENFORCED & keywords)}"
            if problem:
                yield f"{pointer((*path, keyword))}: {problem}"


def _unenforceable_use(keyword: str, part: Schema) -> str | None:
    value = part[keyword]
    if keyword == "$ref" and not value.startswith("#"):
        return f"{value} is outside the schema, and is never fetched; copy it into $defs"
    if keyword == "multipleOf" and value % 1:
        return "can be enforced only for a whole number, since decimal fractions are not exact as floats"
    if keyword == "minProperties" and value > max(1, len(part.get("required", ()))):
        has_free_names = part.get("additionalProperties") is not False or "patternProperties" in part
        return "cannot be enforced where names are free, since one could be repeated" if has_free_names else None
    return None


def _uncompilable(schema: Schema) -> list[str]:
    if not (problem := _compiler_error(schema)):
        return []
    deepest = _place_of(problem, schema)
    if "coerce_one_of" in problem:
        problem = "oneOf cannot be enforced where a value could fit two branches; use anyOf"
    return [f"{pointer(deepest)}: {problem}"]


def _place_of(problem: str, schema: Schema) -> KeyPath:
    """Locates an error, which llguidance does not: the deepest part that fails in the same way on its own."""
    dialect = {"$schema": schema["$schema"]} if "$schema" in schema else {}
    definitions = {keyword: schema[keyword] for keyword in DEFINITIONS if keyword in schema}
    # A part that refers needs all definitions. Trying each such part would take quadratic time.
    tries = MAX_SCHEMA_CHARACTERS // len(json.dumps(definitions))
    for path, part in sorted(subschemas(schema), key=lambda found: -len(found[0])):
        refers = any("$ref" in inner for _, inner in subschemas(part))
        tries -= refers
        if (tries >= 0 or not refers) and _compiler_error(dialect | (definitions if refers else {}) | part) == problem:
            return path
    return ()


def _compiler_error(schema: Schema) -> str:
    try:
        message = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema, allow_nan=False)))
    except ValueError as error:
        return str(error)
    return message and gist(message)


class JsonForm(Form):
    def __init__(self, schema: Schema, max_whitespace: int) -> None:
        try:
            if faults := schema_faults(schema):
                raise InputError("; ".join(faults))
        except RecursionError as error:
            raise InputError("is nested too deeply") from error
        self._validator = extend(dialect_of(schema), _TIMED_KEYWORDS)(  # type: ignore[no-untyped-call]
            _without_dialects(schema),
            registry=Registry(),  # an empty one retrieves nothing
            format_checker=FormatChecker(_CHECKED_FORMATS),
        )
        self.json_whitespace = most = max_whitespace
        # Before 1.8, llguidance starts the pattern anew once it is used up. The second branch prevents that: one
        # space too many then leads to a dead end, which `Matcher` keeps out of.
        pattern = rf"[ \t\n\r]{{1,{most}}}|[ \t\n\r]{{{most + 1}}}\x00"
        spacing = {"whitespace_pattern": pattern} if most else {"whitespace_flexible": False}
        enforced = with_real_dates(restated(schema)) | {"x-guidance": spacing}
        for _, part in subschemas(enforced):
            self.breadth += len(part.get("properties", ()))
            for pattern in filter(None, (part.get("pattern"), *part.get("patternProperties", ()))):
                Pattern(pattern)  # refused now, and not after a sample was generated
        self.expression = f"%json {json.dumps(enforced, ensure_ascii=False)}"
        self.lark = f"start: {self.expression}"

    def value_of(self, text: str) -> Any:
        try:
            value = json.loads(text)
            json.dumps(value, allow_nan=False)  # 1e999 is good JSON, but parses as infinity
            fault = best_match(self._validator.iter_errors(value))
        except (ValueError, OverflowError, RecursionError) as error:
            raise InvalidOutputError(f"cannot be read as a JSON value: {error}") from error
        except Exception as error:  # a $ref can lead to what only the grammar understands, such as its own patterns
            raise InvalidOutputError(f"cannot be checked against the schema: {error}") from error
        if fault:
            raise InvalidOutputError(f"fails the schema at {pointer(fault.absolute_path)}: {fault.message}")
        return value


def _pattern_faults(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if isinstance(value, str) and not Pattern(pattern).is_found_in(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _patterned_faults(validator: Any, patterns: Schema, value: Any, schema: Schema) -> Iterator[ValidationError]:
    for pattern, name in product(patterns, value if isinstance(value, dict) else ()):
        if Pattern(pattern).is_found_in(name):
            yield from validator.descend(value[name], patterns[pattern], path=name)


def _additional_faults(validator: Any, allowed: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if isinstance(value, dict):
        patterns = list(map(Pattern, schema.get("patternProperties", ())))
        others = {name: held for name, held in value.items() if not any(each.is_found_in(name) for each in patterns)}
        stock = Draft202012Validator.VALIDATORS["additionalProperties"]
        yield from stock(validator, allowed, others, {"properties": schema.get("properties", {})})


# jsonschema's own would run their regular expressions with no time limit.
_TIMED_KEYWORDS = {
    "pattern": _pattern_faults,
    "patternProperties": _patterned_faults,
    "additionalProperties": _additional_faults,
}


def _without_dialects(schema: Schema) -> Schema:
    """A copy without `$schema`. A part that names its draft would be handed to jsonschema's stock validator."""
    schema = deepcopy(schema)
    for _, part in list(subschemas(schema)):
        part.pop("$schema", None)
    return schema
