"""The classes of the sections that tasks share. sections.pyi lists them."""

from doppler_engine.config.classes import define
from doppler_engine.config.schema import load_schema

for _key, _section in load_schema("config.json")["properties"].items():
    if _key != "task":
        define(__name__, _section, _key)
for _reference in ("sweep_settings.json", "task.generate.json#/properties/shard", "data.json"):
    define(__name__, {"$ref": _reference}, "")
