"""The config of `doppler serve`: any config that generates, with a `server` section."""

import logging
from collections.abc import Sequence
from pathlib import Path

from doppler_engine.bundled import CONF
from doppler_engine.config.load import File, draft, finish, locate
from doppler_engine.config.overrides import parse_overrides
from doppler_engine.config.root import Config
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import ConfigError, refuse

log = logging.getLogger(__name__)


def load_for_serving(file: File, overrides: Sequence[str]) -> Config:
    """A run's config.yaml has no `server` section, so it gets the stock one, ahead of the overrides."""
    path, overrides = locate(file, overrides)
    parsed = parse_overrides(overrides, path)
    composed = draft(path, parsed.chosen)
    if is_stock := "server" not in composed.tree:
        composed.tree["server"] = read_yaml(CONF / "server" / "local.yaml")
    try:
        config = finish(composed, parsed.values, parsed.faults + [axis.refusal() for axis in parsed.axes], Path.cwd())
    except ConfigError as error:
        if any(fault.key == "server" and "this task" in fault.problem for fault in error.faults):
            raise refuse("task", "this one is only for a run; to serve its model, add task=generate") from error
        raise
    if is_stock:
        log.info("server = local (the config has no server section)")
    return config
