"""Ten varied schemas, each with a request for it, and a run of all of them in one batch."""

import json
from dataclasses import replace

from jsonschema import Draft202012Validator

import doppler_engine as de


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, **bounds):
    return {"type": "array", "items": items, **bounds}


def string(**bounds):
    return {"type": "string", **bounds}


def integer(least, most, **others):
    return {"type": "integer", "minimum": least, "maximum": most, **others}


SCHEMAS = {
    "Invent a person.": closed(name=string(minLength=1, maxLength=20), age=integer(0, 120), alive={"type": "boolean"}),
    "Rate the film Up.": closed(
        mood={"enum": ["good", "très mauvais", "普通", None, 3]},
        score={"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25},
    ),
    "List some numbers.": array(integer(-50, 500, multipleOf=5), minItems=2, maxItems=4),
    "Give a date and a server's address.": closed(day=string(format="date"), host=string(format="ipv4")),
    "Make up a product code.": string(pattern=r"^[A-Z]{2}-\d{3}(/[a-f]+)?$"),
    "Describe a shape.": {
        "oneOf": [closed(kind={"const": "circle"}, r=integer(1, 9)), closed(kind={"const": "box"}, w=integer(1, 99))]
    },
    'Copy this list, with other digits: {"v": 1, "next": {"v": 2, "next": null}}': {
        "$defs": {"node": closed(v=integer(0, 9), next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
        "$ref": "#/$defs/node",
    },
    "Give a city, its rank and whether it is a capital.": array(
        False, prefixItems=[string(maxLength=12), integer(1, 99), {"type": ["boolean", "null"]}], minItems=2
    ),
    "Count some fruit.": {
        "type": "object",
        "patternProperties": {"^[a-z]{3,8}$": integer(0, 99)},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 2,
    },
    "Write a short note, with optional tags.": {
        "allOf": [
            {"type": "object", "properties": {"note": string(), "tags": array(string(maxLength=6), maxItems=2)}},
            {"properties": {"note": string(minLength=2), "tags": True}, "additionalProperties": False},
        ],
        "required": ["note"],
    },
}


def sample_together(config, requests):
    """For each (prompt, schema), `task.samples` results. A schema of None leaves the prompt unconstrained."""
    with de.Engine(config) as engine:
        groups = [
            [request if schema else replace(request, constraint=None) for request in engine._requests([text], form, ())]
            for text, schema in requests
            for form in [{"schema": schema} if schema else {}]
        ]
        # Interleaved, so that every step mixes the schemas.
        results = list(engine._core.results(request for round_ in zip(*groups, strict=True) for request in round_))
    return [results[index :: len(groups)] for index in range(len(groups))]


def count_stops(results, schema):
    """Holds each result to a validator of its own, and counts those that ended in `stop`."""
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    for result in results:
        if result.finish_reason == "stop":
            validator.validate(json.loads(result.text))
            assert (result.output, result.valid, result.error) == (json.loads(result.text), True, None)
        else:
            assert (result.finish_reason, result.output, result.valid) == ("length", None, False), result.error
    return sum(result.finish_reason == "stop" for result in results)
