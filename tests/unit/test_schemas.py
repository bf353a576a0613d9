"""The schemas are the contract. The config classes and the reference page follow from them."""

import dataclasses
import re
from collections import Counter
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

import doppler_engine as de
from doppler_engine.bundled import SCHEMAS
from doppler_engine.config.schema import _referenced, load_schema
from doppler_engine.tasks.registry import BUNDLED
from tests.support import generate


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


@pytest.mark.parametrize("name", ["config.json", "sweep_settings.json", *(f"task.{task}.json" for task in BUNDLED)])
def test_every_setting_is_required_described_and_in_a_named_class(name):
    for schema in map(load_schema, {name} | _referenced(name, set())):
        for node in nodes(schema):
            if node.get("additionalProperties") is False and node is not load_schema("config.json"):
                assert list(node["properties"]) == node["required"]
                assert all(field["description"] for field in node["properties"].values())
                assert node["$anchor"].endswith("Config")


def test_a_config_has_the_sections_of_its_schema():
    assert [field.name for field in dataclasses.fields(de.Config)] == list(load_schema("config.json")["properties"])


@pytest.mark.parametrize(("view", "name"), [(de.Result, "result.json"), (de.Score, "score.json")])
def test_a_result_has_the_fields_of_its_schema(view, name):
    assert [field.name for field in dataclasses.fields(view)] == load_schema(name)["required"]


def test_a_structured_result_has_the_optional_fields_too():
    fields = dataclasses.fields(de.StructuredResult)
    assert [field.name for field in fields] == list(load_schema("result.json")["properties"])


def test_the_stubs_and_the_reference_page_are_current():
    for path, text in generate.generated().items():
        assert path.read_text(encoding="utf-8") == text, "run python -m tests.support.generate"


def test_no_class_name_is_defined_twice():
    sources = (
        path.read_text(encoding="utf-8") for path in Path(de.__file__).parent.rglob("*.py*") if path.suffix != ".pyc"
    )
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert len(names) > 300
    assert [name for name, count in names.items() if count > 1] == []
