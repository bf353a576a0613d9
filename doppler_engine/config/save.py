"""A config as the YAML that loads back into it."""

from doppler_engine.config.interpolate import escape
from doppler_engine.config.tree import leaves, set_at, to_tree
from doppler_engine.config.views import Config
from doppler_engine.config.yaml_io import dump_yaml


def config_yaml(config: Config) -> str:
    tree = to_tree(config)
    for path, value in list(leaves(tree)):
        if isinstance(value, str):
            set_at(tree, path, escape(value))
    return dump_yaml(tree)
