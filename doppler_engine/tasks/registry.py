"""The tasks, and loading a config with them. A config imports only its own task's package."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from doppler_engine.config.load import Source, load
from doppler_engine.config.root import Config, TaskRegistry

BUNDLED = ("generate", "structured", "score", "evaluate", "bench", "network", "evolve", "energy", "tune", "train")
TASKS = TaskRegistry("doppler_engine.tasks", {name: f"doppler_engine.tasks.{name}:SPEC" for name in BUNDLED})


def load_config(file: Source = None, overrides: Iterable[str] = ()) -> Config[Any]:
    """Compose a config with `key=value` overrides. A ConfigError lists every fault.

    `file` is a path, a dict or DictConfig with what a file would hold, or None for the stock config.
    """
    return load(TASKS, file, overrides)


def check_input(configs: Iterable[Config[Any]], open_run: Callable[[Path], object]) -> list[str]:
    """Read each different task's files, without touching a model. Returns what they give as previews."""
    previews = []
    for task, config in {config.task: config for config in configs}.items():
        if task.spec.check_input:
            task.spec.check_input(task, open_run)
        if task.spec.preview:
            previews.append(task.spec.preview(config))
    return list(filter(None, dict.fromkeys(previews)))
