"""The schemas are the contract. The views and the reference page are held to them."""

import dataclasses
from typing import get_args, get_origin, get_type_hints

import pytest
from jsonschema import Draft202012Validator

import doppler_engine as de
from doppler_engine.bundled import SCHEMAS
from doppler_engine.config import migrate
from doppler_engine.config.schema import load_schema
from doppler_engine.config.sections import SweepConfig
from doppler_engine.config.tree import get_at
from tests.support import config_reference


def nodes(schema):
    if isinstance(schema, dict):
        yield schema
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from nodes(child)


@pytest.mark.parametrize("name", sorted(path.name for path in SCHEMAS.glob("*.json")))
def test_a_schema_is_valid_and_gives_no_default(name):
    schema = load_schema(name)
    Draft202012Validator.check_schema(schema)
    assert schema["$schema"] == Draft202012Validator.META_SCHEMA["$id"]
    assert not any("default" in node for node in nodes(schema))


def assert_same_fields(view, schema):
    if "$ref" in schema:
        name, *path = schema["$ref"].replace("#", "").split("/")
        schema = get_at(load_schema(name), path)
    if "anyOf" in schema or (type(None) in get_args(view) and "properties" in schema and "allOf" not in schema):
        for choice in schema.get("anyOf", [schema]):
            if "properties" in choice:
                assert_same_fields(get_args(view)[0], choice)
    elif "allOf" in schema:
        choices = (choice for choice in get_args(view) if choice is not type(None))
        views = {get_args(get_type_hints(choice)["name"])[0]: choice for choice in choices}
        schemas = {choice["if"]["properties"]["name"]["const"]: choice["then"] for choice in schema["allOf"]}
        assert views.keys() == schemas.keys() == set(schema["properties"]["name"]["enum"])
        for name, choice in views.items():
            assert_same_fields(choice, schemas[name])
    elif "properties" in schema:
        fields = dataclasses.fields(view)
        assert [field.name for field in fields] == list(schema["properties"])
        assert list(schema["properties"]) == schema["required"]
        assert schema["additionalProperties"] is False
        assert all(field.default is field.default_factory is dataclasses.MISSING for field in fields)
        for name, hint in get_type_hints(view).items():
            assert schema["properties"][name]["description"]
            assert_same_fields(hint, schema["properties"][name])
    elif get_origin(view) is tuple:
        assert_same_fields(get_args(view)[0], schema["items"])
    else:
        assert not dataclasses.is_dataclass(view)


@pytest.mark.parametrize("view", get_args(de.Config))
def test_a_configs_view_has_the_sections_of_its_tasks(view):
    schema, hints = load_schema("config.json"), get_type_hints(view)
    assert list(hints) == [name for name in schema["properties"] if name in hints]
    rules = schema["dependentSchemas"]["task"]["allOf"]
    choices = {choice["if"]["properties"]["name"]["const"]: choice for choice in schema["properties"]["task"]["allOf"]}
    for task in get_args(hints["task"]) or [hints["task"]]:
        [name] = get_args(get_type_hints(task)["name"])
        assert_same_fields(task, choices[name]["then"])
        [rule] = [
            rule["then"] for rule in rules if name in rule["if"]["properties"]["task"]["properties"]["name"]["enum"]
        ]
        needed = {section for section, hint in hints.items() if type(None) not in get_args(hint)}
        required = {*schema["required"], *rule["required"], *(schema["else"]["required"] * (name != "energy"))}
        assert needed <= required <= schema["properties"].keys() - rule["properties"]
        assert schema["properties"].keys() - rule["properties"] <= hints.keys()
    for section in hints.keys() - {"task"}:
        assert_same_fields(hints[section], schema["properties"][section])


def test_the_sweep_settings_have_their_schemas_fields():
    assert_same_fields(SweepConfig, load_schema("sweep_settings.json"))


@pytest.mark.parametrize(("view", "name"), [(de.Result, "result.json"), (de.Score, "score.json")])
def test_a_result_has_the_fields_of_its_schema(view, name):
    assert [field.name for field in dataclasses.fields(view)] == load_schema(name)["required"]


def test_a_structured_result_has_the_optional_fields_too():
    fields = dataclasses.fields(de.StructuredResult)
    assert [field.name for field in fields] == list(load_schema("result.json")["properties"])


def test_there_is_a_migration_for_each_earlier_version():
    assert load_schema("config.json")["properties"]["schema_version"]["const"] == len(migrate.MIGRATIONS) + 1


def test_the_reference_page_is_current():
    assert config_reference.PAGE.read_text(encoding="utf-8") == config_reference.render()
