"""The commands. Each is a function that takes the parsed options and returns whether it succeeded.

Results go to stdout, and notices to stderr. Each imports what it needs, so that none waits for the others' libraries.
"""

import argparse
import io
import json
import logging
import os
import sys
from contextlib import closing
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from doppler_engine.errors import InputError

if TYPE_CHECKING:
    from doppler_engine.config.root import Config

# As `module:function`, so that a module is imported only for its own commands.
COMMANDS = {
    "run": "doppler_engine.cli.commands:run_run",
    "sweep": "doppler_engine.cli.commands:run_sweep",
    "check": "doppler_engine.cli.commands:run_check",
    "serve": "doppler_engine.cli.commands:run_serve",
    "chat": "doppler_engine.cli.commands:run_chat",
    "replay": "doppler_engine.cli.commands:run_replay",
    "rescore": "doppler_engine.cli.commands:run_rescore",
    "diff": "doppler_engine.cli.commands:run_diff",
    "compare": "doppler_engine.cli.commands:run_compare",
    "report": "doppler_engine.cli.commands:run_report",
    "export": "doppler_engine.cli.commands:run_export",
    "pack": "doppler_engine.cli.commands:run_pack",
    "devices": "doppler_engine.cli.devices:run_devices",
    "convert": "doppler_engine.cli.artifacts:run_convert",
    "manifest": "doppler_engine.cli.artifacts:run_manifest",
    "verify": "doppler_engine.cli.artifacts:run_verify",
    "keygen": "doppler_engine.cli.artifacts:run_keygen",
    "sign": "doppler_engine.cli.artifacts:run_sign",
}


class _Notices(logging.Handler):
    """Says each thing once, since the jobs of a sweep mostly decide alike. A server's errors are each an event."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        if record.levelno >= logging.ERROR:
            print(f"error: {record.getMessage()}", file=sys.stderr)
        elif message not in self._said:
            self._said.add(message)
            print(message, file=sys.stderr)


def execute(name: str, options: argparse.Namespace) -> bool:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal gets what it can show. A file or pipe gets UTF-8, which is what we read back.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    logger, notices = logging.getLogger("doppler_engine"), _Notices()
    earlier_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(notices)
    try:
        return bool(resolve_name(COMMANDS[name])(options))
    finally:
        logger.removeHandler(notices)
        logger.setLevel(earlier_level)


def _config_arguments(options: argparse.Namespace) -> tuple[str | None, list[str], list[str]]:
    """The file, the overrides and the prompts."""
    return *_file_and_overrides(options), options.prompt


def _file_and_overrides(options: argparse.Namespace) -> tuple[str | None, list[str]]:
    arguments: list[str] = options.arguments
    first = arguments[0] if arguments else "="
    is_deletion = first.startswith("~") and "/" not in first
    has_file = os.path.isfile(first) if "=" in first else not is_deletion  # noqa: PTH113 (it accepts any length)
    return first if has_file else None, arguments[has_file:]


def _load(file: str | None, overrides: list[str], prompts: list[str], serving: bool = False) -> "Config[Any]":
    from doppler_engine.config.load import load
    from doppler_engine.tasks.registry import TASKS

    return load(TASKS, file, overrides, prompts, serving=serving)


def run_run(options: argparse.Namespace) -> bool:
    if options.resume and (options.arguments or options.prompt):
        raise InputError("--resume takes only the folder, whose config.yaml says what to run")
    if options.resume:
        from doppler_engine.experiments.resume import resume, saved_config

        config = saved_config(options.resume)
    else:
        config = _load(*_config_arguments(options))

    from doppler_engine.cli.run_display import RunDisplay
    from doppler_engine.experiments.run import run_anew
    from doppler_engine.loading.model_cache import ModelCache

    with RunDisplay(config) as display, closing(ModelCache()) as models:
        finished = resume(options.resume, config, display) if options.resume else run_anew(config, display, models)
    display.summarise(finished)
    return True


def run_sweep(options: argparse.Namespace) -> bool:
    from doppler_engine.cli.sweep_display import SweepDisplay, list_jobs
    from doppler_engine.experiments.sweep.sweep import checked_sweep, create_sweep, reopen_sweep, run_sweep

    if options.resume:
        if options.prompt or options.dry_run:
            raise InputError("--resume takes neither --prompt nor --dry-run: a sweep's jobs are frozen when it starts")
        opening = reopen_sweep(options.resume, options.arguments, options.detach)
    else:
        plan = checked_sweep(*_config_arguments(options))
        if options.dry_run:
            list_jobs(plan)
            return True
        opening = create_sweep(plan, options.detach)
    with opening as sweep, SweepDisplay() as display:
        rows = run_sweep(sweep, display, options.detach)
    if options.detach and any(row["status"] == "not run" for row in rows):
        display.summarise_detached(rows)
        return True
    display.summarise(rows)
    return bool(rows) and all(row["status"] == "complete" for row in rows)


def run_check(options: argparse.Namespace) -> bool:
    from doppler_engine.config.load import config_yaml
    from doppler_engine.config.sweep import describes_sweep, load_sweep
    from doppler_engine.tasks.registry import TASKS, check_input

    file, overrides, prompts = _config_arguments(options)
    if describes_sweep(TASKS, file, overrides):
        configs = [config for _, config in load_sweep(TASKS, file, overrides, prompts).jobs]
    else:
        configs = [config := _load(file, overrides, prompts)]
        if config.backend.name in ("wgpu", "cuda") or (config.kernels and config.kernels.name == "wgsl"):
            from doppler_engine.loading.devices import ONLY_RANK, Decisions, resolve_device

            resolve_device(config, Decisions(), ONLY_RANK)
    if options.memory:
        from doppler_engine.experiments.memory import memory_reports

        for number, report in enumerate(memory_reports(configs)):
            print(f"job {number}:\n" * (len(configs) > 1) + report)
        return True
    previews = check_input(configs, lambda path: resolve_name("doppler_engine.experiments.store:StoredRun")(path))
    print("---\n".join(map(config_yaml, configs)), end="")
    sys.stderr.writelines(f"\n{preview}\n" for preview in previews)
    return True


def run_serve(options: argparse.Namespace) -> bool:
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(name)]:
        raise InputError(f"doppler serve needs {', '.join(missing)}; run: pip install 'doppler-engine[serve]'")
    config = _load(*_file_and_overrides(options), [], serving=True)
    from doppler_engine.server.serve import Listening

    Listening(config).run(lambda url: print(f"{url}/v1", flush=True))
    return True


def run_chat(options: argparse.Namespace) -> bool:
    config = _load(*_file_and_overrides(options), [])
    from doppler_engine.cli.chat import Chat, Conversation

    with Conversation(config) as conversation:
        return Chat(conversation).run()


def run_replay(options: argparse.Namespace) -> bool:
    from doppler_engine.experiments.replay import ReplayOptions, replay_folder

    holds = True
    for verdict in replay_folder(options.folder, ReplayOptions(options.overrides, options.sample, options.tolerance)):
        print(verdict, flush=True)
        holds &= verdict.holds
    return holds


def run_rescore(options: argparse.Namespace) -> bool:
    from doppler_engine.cli.run_display import RunDisplay
    from doppler_engine.cli.sweep_display import SweepDisplay
    from doppler_engine.experiments.rescore import rescore, rescore_sweep
    from doppler_engine.experiments.sweep.record import is_sweep

    if is_sweep(options.folder):
        sweep, rows = rescore_sweep(options.folder, options.overrides)
        with SweepDisplay() as display:
            display.started(sweep, 0)
        display.summarise(rows)
        return all(row["status"] == "complete" for row in rows)
    run = rescore(options.folder, options.overrides)
    print(f"run folder: {run.path}\n", file=sys.stderr)
    RunDisplay(run.config).summarise(run)
    return True


def run_diff(options: argparse.Namespace) -> bool:
    from doppler_engine.experiments.diff import diff_runs
    from doppler_engine.experiments.store import StoredRun

    diff = diff_runs(StoredRun(options.first), StoredRun(options.second))
    for name, lines in diff.sections.items():
        print("\n  ".join([f"{name}:", *lines]) if lines else f"{name}: the same")
    return diff.is_same


def run_compare(options: argparse.Namespace) -> bool:
    from doppler_engine.experiments.comparison import compare_folders
    from doppler_engine.experiments.question_table import CompareOptions

    chosen = CompareOptions(options.metric, options.cluster, options.common)
    found = compare_folders(options.first, options.second, chosen)
    print(json.dumps(found.as_dict(), ensure_ascii=False, indent=2) if options.json else found)
    return True


def run_report(options: argparse.Namespace) -> bool:
    from doppler_engine.experiments.report.page import write_report

    print(write_report(options.folder, options.metric, options.cluster))
    return True


def run_export(options: argparse.Namespace) -> bool:
    from doppler_engine.experiments.export import export_rows
    from doppler_engine.experiments.values import counted

    print(f"{options.file}: {counted(export_rows(options.folder, options.file), 'row')}")
    return True


def run_pack(options: argparse.Namespace) -> bool:
    from doppler_engine.experiments.pack import write_pack
    from doppler_engine.experiments.values import counted

    pack = write_pack(options.folder, options.file, with_model=options.with_model)
    print(f"{pack.path}: {pack.path.stat().st_size:,} bytes, with {counted(len(pack.inputs), 'input file')}")
    for name in dict.fromkeys(f"{file['repository']} at {file['commit']}" for file in pack.hub):
        print(f"a replay downloads {name}", file=sys.stderr)
    for model in pack.left_out:
        print(f"warning: {model} is left out; add --with-model, or name a copy when replaying", file=sys.stderr)
    return True
