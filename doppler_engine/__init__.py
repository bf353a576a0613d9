"""Language-model experiments from YAML, repeatable bit for bit, on WebGPU or NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING

from doppler_engine.errors import ConfigError, DopplerError, InputError, RunError
from doppler_engine.version import __version__

if TYPE_CHECKING:
    from doppler_engine.config.load import load_config
    from doppler_engine.config.root import Config
    from doppler_engine.engine.api import Engine
    from doppler_engine.engine.results import Result, Score, StructuredResult
    from doppler_engine.experiments.run import Run, run

__all__ = [
    "Config",
    "ConfigError",
    "DopplerError",
    "Engine",
    "InputError",
    "Result",
    "Run",
    "RunError",
    "Score",
    "StructuredResult",
    "__version__",
    "load_config",
    "run",
]

# Imported on first use, so that `doppler --help` does not wait for NumPy and Hydra.
_HOMES = {
    "Config": "config.root",
    "Engine": "engine.api",
    "Result": "engine.results",
    "Run": "experiments.run",
    "Score": "engine.results",
    "StructuredResult": "engine.results",
    "load_config": "config.load",
    "run": "experiments.run",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
