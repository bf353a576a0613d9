"""From a command's source and overrides to the `model` section that they stand for."""

import os
from collections.abc import Sequence
from pathlib import Path

from doppler_engine.config.compose import BASE, SearchPath
from doppler_engine.config.interpolate import escape
from doppler_engine.config.load import compose, finish
from doppler_engine.config.overrides import parse_overrides
from doppler_engine.config.sections import ModelConfig
from doppler_engine.errors import Fault
from doppler_engine.tasks.registry import TASKS

_ACTING = {
    "convert": ("revision", "quantize", "verify", "tokenizer", "chat_template", "ignore_settings"),
    "manifest": ("ignore_settings",),
    "verify": ("revision",),
}


def requested_model(command: str, source: str, overrides: Sequence[str]) -> ModelConfig:
    parsed = parse_overrides(overrides, search := SearchPath(TASKS, BASE))
    acting = [f"model.{key}" for key in _ACTING[command]]
    faults = parsed.faults + [axis.refusal() for axis in parsed.axes]
    faults += [
        Fault(key, f"is not for `doppler {command}`, which takes {', '.join(acting)}")
        for key in (*parsed.chosen, *dict(parsed.values))
        if key not in acting
    ]
    values = [(key, value) for key, value in parsed.values if key in acting]
    if source in search.choices("model") and not os.path.exists(source):  # noqa: PTH110 (it accepts any length)
        config = finish(TASKS, compose(search, {"model": source}), values, faults, Path.cwd())
    else:
        config = finish(TASKS, compose(search, {}), [("model.source", escape(source)), *values], faults, Path.cwd())
    assert config.model
    return config.model
