"""A config as the YAML that loads back into it, and as a digest."""

import hashlib
import json

from doppler_engine.config.interpolate import escape
from doppler_engine.config.root import Config
from doppler_engine.config.tree import leaves, set_at, to_tree
from doppler_engine.config.yaml_io import dump_yaml


def config_yaml(config: Config) -> str:
    tree = to_tree(config)
    for path, value in list(leaves(tree)):
        if isinstance(value, str):
            set_at(tree, path, escape(value))
    return dump_yaml(tree)


def config_sha256(config: Config) -> str:
    """Where a run is saved is no part of what it is."""
    tree = to_tree(config)
    del tree["output"]
    if isinstance(schema := tree["task"].get("schema"), dict):
        tree["task"]["schema"] = json.dumps(schema)  # an output has its properties in the schema's order
    return hashlib.sha256(json.dumps(tree, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
