"""The commands. Results go to stdout; progress and notices go to stderr."""

import argparse
import io
import logging
import sys
from pathlib import Path

from doppler_engine.config.load import load_with_prompts
from doppler_engine.config.save import config_yaml
from doppler_engine.config.views import Config


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def execute(name: str, options: argparse.Namespace) -> bool:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal gets what it can show. A file or pipe gets UTF-8, which is what we read back.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    logger, notices = logging.getLogger("doppler_engine"), _Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(notices)
    try:
        {"run": _run, "check": _check, "devices": _devices}[name](options)
        return True
    finally:
        logger.removeHandler(notices)


def _config(options: argparse.Namespace) -> Config:
    arguments: list[str] = options.arguments
    first = arguments[0] if arguments else "="
    has_file = Path(first).is_file() if "=" in first else not first.startswith("~") or "/" in first
    return load_with_prompts(first if has_file else None, arguments[has_file:], options.prompt)


def _run(options: argparse.Namespace) -> None:
    config = _config(options)
    from doppler_engine.cli.display import RunDisplay
    from doppler_engine.experiments.run import run_watched

    with RunDisplay(config.task.name) as display:
        finished = run_watched(config, display)
    display.summarise(finished)


def _check(options: argparse.Namespace) -> None:
    config = _config(options)
    from doppler_engine.experiments.check import check_device, check_records

    check_device(config)
    check_records(config)
    print(config_yaml(config), end="")


def _devices(options: argparse.Namespace) -> None:
    from doppler_engine.runtime.devices import adapters, automatic_backend, usable_cores

    for adapter in adapters():
        kernels = "subgroup, portable" if "subgroup" in adapter.features else "portable"
        print(f"wgpu   {adapter.name}")
        print(f"       {adapter.kind}; driver {adapter.driver or 'unknown'}")
        print(f"       kernels: {kernels}; largest buffer: {adapter.max_binding_bytes / 2**20:,.0f} MiB")
    print(f"numpy  the CPU, {usable_cores()} usable cores")
    print("backend=auto chooses {}: {}".format(*automatic_backend()))
