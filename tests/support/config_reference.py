"""docs/config-reference.md, from the schemas."""

from pathlib import Path

from doppler_engine.config.schema import describe, load_schema
from doppler_engine.config.tree import get_at
from doppler_engine.tasks.registry import BUNDLED

PAGE = Path(__file__).parents[2] / "docs" / "config-reference.md"
INTRODUCTION = """\
# Config reference

Every field is required. [config.md](config.md) says how a config is composed, and `doppler check` prints the stock
values. This page is generated from `schemas/` by `python -m tests.support.generate`.
"""


def followed(field):
    """With its references written out. Its own description wins."""
    if "$ref" in field:
        file, _, pointer = field["$ref"].partition("#")
        target = get_at(load_schema(file), pointer.split("/")[1:])
        return followed(target) | {key: value for key, value in field.items() if key != "$ref"}
    return field | {"anyOf": list(map(followed, field["anyOf"]))} if "anyOf" in field else field


def rows(schema, prefix):
    for name, field in schema["properties"].items():
        # A mapping with a file of its own has a heading of its own, and a choice is named in its heading.
        if (name == "name" and "const" in field) or field.get("$ref", "").endswith(".json") or "allOf" in field:
            continue
        yield f"| `{prefix}{name}` | {describe(followed(field))} | {field['description']} |"
        yield from inner_rows(field, f"{prefix}{name}.")


def inner_rows(field, prefix):
    """Those behind a reference are listed where it leads."""
    if "properties" in field:
        yield from rows(field, prefix)
    for key, mark in (("items", "N."), ("additionalProperties", "NAME.")):
        if isinstance(field.get(key), dict):
            yield from inner_rows(field[key], prefix + mark)
    for choice in field.get("anyOf", ()):
        yield from inner_rows(choice, prefix)


def table(schema, prefix):
    lines = list(rows(schema, prefix))
    return ["\n".join(["| Key | Accepts | Meaning |", "|---|---|---|", *lines])] if lines else []


def parts(schema, prefix):
    """The heading, schema and prefix of each mapping inside a choice that has a file of its own."""
    for name, field in schema["properties"].items():
        for link in [choice["then"] for choice in field.get("allOf", ())] or [field]:
            if link.get("$ref", "").endswith(".json") and "properties" in (part := load_schema(link["$ref"])):
                chosen = "" if link is field else f".name: {part['properties']['name']['const']}"
                yield f"#### `{prefix}{name}{chosen}`", (part, f"{prefix}{name}.")
                yield from parts(part, f"{prefix}{name}.")


def render():
    top = load_schema("config.json")
    tasks = {"allOf": [{"then": {"$ref": f"task.{name}.json"}} for name in BUNDLED]}
    top = top | {"properties": top["properties"] | {"task": top["properties"]["task"] | tasks}}
    blocks = [INTRODUCTION.rstrip(), *table(top, "")]
    for section, field in (top["properties"] | load_schema("sweep_settings.json")["properties"]).items():
        if "items" in (schema := load_schema(field["$ref"]) if "$ref" in field else {}):  # a list of choices
            blocks += [f"## {section}", schema["description"]]
            for choice in (followed(each["then"]) for each in schema["items"]["allOf"]):
                blocks += [
                    f"### `{section}.N.op: {choice['properties']['op']['const']}`",
                    *table(choice, f"{section}.N."),
                ]
        elif schema:
            blocks += [f"## {section}", schema["description"], *table(schema, f"{section}.")]
        elif "allOf" in field:
            blocks += [f"## {section}", field["description"]]
            for choice in field["allOf"]:
                schema = load_schema(choice["then"]["$ref"])
                heading = f"### `{section}.name: {schema['properties']['name']['const']}`"
                blocks += [heading, schema["description"], *table(schema, f"{section}.")]
                for heading, (part, prefix) in dict(parts(schema, f"{section}.")).items():
                    blocks += [heading, part["description"], *table(part, prefix)]
    return "\n\n".join(blocks) + "\n"
