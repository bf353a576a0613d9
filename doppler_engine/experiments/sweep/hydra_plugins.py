"""Hydra's launchers and its Optuna sweeper. Their settings are built here from ours, never taken from a user's file."""

import logging
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, setup_globals
from hydra.types import HydraContext, RunMode

from doppler_engine.config.interpolate import escape
from doppler_engine.config.sections import LauncherConfig, OptunaSweeperConfig, SweepConfig
from doppler_engine.config.tree import to_tree
from doppler_engine.errors import refuse

_PRIMARY = "doppler_sweep_unit"
_EXTRAS = {
    "joblib": ("joblib", "hydra_joblib_launcher"),
    "submitit_local": ("submitit", "hydra_submitit_launcher"),
    "submitit_slurm": ("submitit", "hydra_submitit_launcher"),
    "optuna": ("optuna", "hydra_optuna_sweeper"),
}


def require_plugins(settings: SweepConfig) -> None:
    for group, name in (("launcher", settings.launcher.name), ("sweeper", settings.sweeper.name)):
        if name in _EXTRAS and not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{_EXTRAS[name][1]}")):
            raise refuse(group, f"{name} needs an extra: install doppler-engine[{_EXTRAS[name][0]}]")


def launch(settings: LauncherConfig, scratch: Path, function: Callable[[Any], None], units: Sequence[str]) -> None:
    """Call `function` for each unit, with an object whose `unit` is its name."""
    if settings.name == "basic":
        # Hydra's is this loop, after composing its own config anew for each job.
        for unit in units:
            function(SimpleNamespace(unit=unit))
        return
    context, config = _compose(scratch, _launcher_overrides(settings))
    launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=function, config=config)
    # submitit starts all the local jobs that it is given at once.
    size = settings.workers if settings.name == "submitit_local" else len(units)
    for start in range(0, len(units), size):
        for returned in launcher.launch([[f"unit='{unit}'"] for unit in units[start : start + size]], start):
            _ = returned.return_value  # raises what the function raised


def search(
    settings: OptunaSweeperConfig,
    scratch: Path,
    space: list[str],
    evaluate: Callable[[list[list[str]]], list[float | None]],
) -> None:
    """Optuna proposes batches of values for the expressions in `space`. `evaluate` gives None for a failed trial."""
    import optuna

    class Evaluator:
        """Takes the place of the sweeper's launcher, so that each trial is validated and frozen before it runs."""

        def launch(self, batch: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
            objectives = evaluate([[override.partition("=")[2] for override in trial] for trial in batch])
            return [JobReturn(status=JobStatus.COMPLETED, _return_value=objective) for objective in objectives]

    overrides = ["hydra/sweeper=optuna", f"hydra/sweeper/sampler={settings.sampler}"]
    own: dict[str, object] = {"direction": settings.direction, "n_trials": settings.trials, "n_jobs": settings.batch}
    own |= {"sampler.seed": settings.seed, "max_failure_rate": 1.0}
    context, config = _compose(scratch, overrides + [f"hydra.sweeper.{key}={value}" for key, value in own.items()])
    # The sweep reports each job itself.
    optuna.logging.set_verbosity(logging.ERROR)
    logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.ERROR)
    sweeper: Any = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=print, config=config)
    sweeper.sweeper.launcher = Evaluator()
    try:
        sweeper.sweep([f"dimension{number}={expression}" for number, expression in enumerate(space)])
    except ValueError as error:
        if "No trials are completed" not in str(error):
            raise


def _launcher_overrides(settings: LauncherConfig) -> list[str]:
    own = {
        key: value for key, value in to_tree(settings).items() if key not in ("name", "workers") and value is not None
    }
    if settings.name == "joblib":
        own |= {"n_jobs": settings.workers, "batch_size": 1}
    if settings.name == "submitit_slurm":
        own |= {"array_parallelism": settings.workers}
    return [
        f"hydra/launcher={settings.name}",
        *(f"hydra.launcher.{key}={_literal(value)}" for key, value in own.items()),
    ]


def _literal(value: object) -> str:
    return QuotedString(escape(value), Quote.single).with_quotes() if isinstance(value, str) else str(value)


def _compose(scratch: Path, overrides: list[str]) -> tuple[HydraContext, Any]:
    setup_globals()
    ConfigStore.instance().store(_PRIMARY, {"unit": None})
    quiet = ["hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null", "hydra.job.chdir=false"]
    places = [f"hydra.sweep.dir={_literal(str(scratch))}", "hydra.sweep.subdir=.", "hydra.job.name=doppler"]
    loader = ConfigLoaderImpl(create_config_search_path(None))
    config = loader.load_configuration(_PRIMARY, [*overrides, *quiet, *places], RunMode.MULTIRUN, from_shell=False)
    HydraConfig.instance().set_config(config)
    return HydraContext(loader, Callbacks()), config
