"""Walking a JSON Schema, and restating it in what llguidance can enforce.

A restatement allows no value that the schema forbids, but for `uniqueItems`, which is left to the validator.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from doppler_engine.config.tree import KeyPath

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", *DEFINITIONS)
HOLD_SCHEMAS = ("additionalProperties", "items", "prefixItems", "additionalItems", "allOf", "anyOf", "oneOf")
_LABELS = ("title", "description")

# llguidance's dates have a year 0, and a 29 February in every year.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_REAL_DATE = f"^({_YEAR}-(0[13-9]|1|02-([01]|2[0-8]))|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-VERSION[0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
# Pydantic's own formats. Any text will do for the first few.
_FORMATS: dict[str, Schema] = {
    **{name: {} for name in ("path", "binary", "password")},
    **{f"uuid{version}": {"pattern": _UUID.replace("VERSION", version)} for version in "1345678"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# Zod's own, each of which it writes beside a pattern that says the same.
_NAMES_OF_PATTERNS = (
    *("starts_with", "ends_with", "includes", "lowercase", "uppercase", "base64", "base64url"),
    *("cuid", "cuid2", "ulid", "nanoid", "e164", "cidrv4", "cidrv6"),
)


def subschemas(schema: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Schema]]:
    """`schema` and all below it, but for those that are just true or false."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from subschemas(item, (*path, index))
    elif isinstance(schema, dict):
        yield path, schema
        for keyword, held in schema.items():
            if keyword in HOLD_SCHEMAS:
                yield from subschemas(held, (*path, keyword))
            elif keyword in HOLD_NAMED_SCHEMAS and isinstance(held, dict):
                for name, item in held.items():
                    yield from subschemas(item, (*path, keyword, name))


def restated(schema: Schema) -> Schema:
    """For a well-formed schema. What has no restatement stays, to be refused."""
    schema = deepcopy(schema)
    for _, part in list(subschemas(schema)):
        part.pop("uniqueItems", None)
        _restate_format(part)
        _require_tag(part)
        if "propertyNames" in part:
            _restate_names(part, schema)
    return schema


def with_real_dates(schema: Schema) -> Schema:
    schema = deepcopy(schema)
    for _, part in list(subschemas(schema)):
        if part.get("format") in ("date", "date-time"):
            _add(part, {"pattern": _REAL_DATE})
    return schema


def _add(part: Schema, condition: Schema) -> None:
    part["allOf"] = [*_listed(part, "allOf"), deepcopy(condition)]


def _listed(part: Schema, keyword: str) -> list[Any]:
    """No meta-schema has checked what stands under a keyword of another draft."""
    held = part.get(keyword)
    return held if isinstance(held, list) else []


def _restate_format(part: Schema) -> None:
    if (name := str(part.get("format"))) in _FORMATS:
        del part["format"]
        _add(part, _FORMATS[name])
    elif name in _NAMES_OF_PATTERNS and "pattern" in part:
        del part["format"]
        if part.get("contentEncoding") == name:
            del part["contentEncoding"]


def _require_tag(part: Schema) -> None:
    """A tag with a default is optional, and without their tags the branches of a tagged union could overlap."""
    discriminator = part.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    for branch in _listed(part, "oneOf") if isinstance(tag, str) else ():
        if isinstance(branch, dict) and tag not in _listed(branch, "required"):
            branch["required"] = [*_listed(branch, "required"), tag]


def _restate_names(part: Schema, root: Schema) -> None:
    """For a mapping whose keys are some constants, or fit one pattern."""
    rule = _rule_of_names(part["propertyNames"], root)
    values = part.get("additionalProperties", True)
    definitions = root.get("$defs", {})
    if (
        rule is None
        or not isinstance(definitions, dict)
        or (rule and part.keys() & {"properties", "patternProperties"})
    ):
        return
    if rule.keys() in ({"enum"}, {"const"}):
        names = rule["enum"] if "enum" in rule else [rule["const"]]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return
        # By reference, or nested mappings would grow exponentially.
        name = f"propertyNames-{len(definitions)}"
        if name in definitions:
            return
        definitions[name] = values
        part |= {"properties": {each: {"$ref": f"#/$defs/{name}"} for each in names}, "additionalProperties": False}
        root["$defs"] = definitions
    elif pattern := _pattern_of(rule):
        part |= {"patternProperties": {pattern: values}, "additionalProperties": False}
    elif rule:
        return
    del part["propertyNames"]


def _rule_of_names(rule: Any, root: Schema) -> Schema | None:
    """Without what every name fits, and with a reference to a definition followed."""
    if isinstance(rule, dict) and rule.keys() == {"$ref"}:
        holder, _, name = str(rule["$ref"]).removeprefix("#/").partition("/")
        definitions = root.get(holder) if holder in DEFINITIONS else None
        rule = definitions.get(name) if isinstance(definitions, dict) else None
    if not isinstance(rule, dict):
        return {} if rule is True else None
    return {key: value for key, value in rule.items() if key not in _LABELS and (key, value) != ("type", "string")}


def _pattern_of(rule: Schema) -> str | None:
    if rule.keys() == {"pattern"}:
        return str(rule["pattern"])
    if rule == {"format": "uuid"}:
        return _UUID.replace("VERSION", "[1-8]")
    if rule and rule.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$"
    return None
