"""Language-model experiments from YAML, repeatable bit for bit, on a GPU or the CPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from doppler_engine.errors import ConfigError, DopplerError, Fault, InputError, RunError
from doppler_engine.version import __version__

if TYPE_CHECKING:
    from doppler_engine.config.root import GENERATING_SECTIONS, SCORING_SECTIONS, Config, TaskSpec, config_class
    from doppler_engine.engine.api import Engine
    from doppler_engine.engine.results import Result, Row, Score, StructuredResult
    from doppler_engine.experiments.api import (
        Replay,
        Run,
        Sweep,
        compare,
        export,
        load,
        pack,
        replay,
        report,
        rescore,
        resume,
        run,
        sweep,
    )
    from doppler_engine.experiments.comparison import Comparison, Ranking
    from doppler_engine.tasks.intervals import Mean
    from doppler_engine.tasks.outcomes import Outcome
    from doppler_engine.tasks.registry import load_config
    from doppler_engine.tasks.task import InferenceTask, Section, Task

# Imported on first use, so that `doppler --help` does not wait for NumPy and Hydra.
_HOMES = {
    "config.root": ("GENERATING_SECTIONS", "SCORING_SECTIONS", "Config", "TaskSpec", "config_class"),
    "engine.api": ("Engine",),
    "engine.results": ("Result", "Row", "Score", "StructuredResult"),
    "experiments.api": (
        "Replay",
        "Run",
        "Sweep",
        "compare",
        "export",
        "load",
        "pack",
        "replay",
        "report",
        "rescore",
        "resume",
        "run",
        "sweep",
    ),
    "experiments.comparison": ("Comparison", "Ranking"),
    "tasks.intervals": ("Mean",),
    "tasks.outcomes": ("Outcome",),
    "tasks.registry": ("load_config",),
    "tasks.task": ("InferenceTask", "Section", "Task"),
}
__all__ = [
    "GENERATING_SECTIONS", "SCORING_SECTIONS", "Comparison", "Config", "ConfigError", "DopplerError", "Engine", "Fault",
    "InferenceTask", "InputError", "Mean", "Outcome", "Ranking", "Replay", "Result", "Row", "Run", "RunError", "Score",
    "Section", "StructuredResult", "Sweep", "Task", "TaskSpec", "__version__", "compare", "config_class",
    "export", "load", "load_config", "pack", "replay", "report", "rescore", "resume", "run", "sweep",
]  # fmt: skip


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
