"""The commands for checkpoints and adapters: convert, manifest, verify, keygen and sign."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from doppler_engine.artifacts.digests import ALGORITHM_NAMES
from doppler_engine.config.compose import BASE, SearchPath
from doppler_engine.config.interpolate import escape
from doppler_engine.config.load import compose, finish
from doppler_engine.config.overrides import parse_overrides
from doppler_engine.config.sections import AdapterConfig, ModelConfig
from doppler_engine.conversion.convert import convert
from doppler_engine.conversion.manifest import materialize, verify
from doppler_engine.conversion.sign import make_keys, sign
from doppler_engine.errors import Fault
from doppler_engine.tasks.registry import TASKS

_ACTING = {
    "convert": (
        *(
            f"model.{key}"
            for key in ("revision", "quantize", "verify", "tokenizer", "chat_template", "ignore_settings")
        ),
        "adapters",
    ),
    "manifest": ("model.ignore_settings",),
    "verify": ("model.revision",),
}


def requested(command: str, source: str, overrides: Sequence[str]) -> tuple[ModelConfig, Sequence[AdapterConfig]]:
    parsed = parse_overrides(overrides, search := SearchPath(TASKS, BASE))
    acting = _ACTING[command]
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
    return config.model, config.adapters or ()


@contextmanager
def byte_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """The bar appears with the first report of bytes done and bytes in all, so it does not tear a download's."""
    columns = (*Progress.get_default_columns(), DownloadColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task(label)

    def report(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield report
    finally:
        bar.stop()


def run_convert(options: argparse.Namespace) -> bool:
    model, adapters = requested("convert", options.source, options.overrides)
    with byte_progress("converting") as progress:
        size = convert(
            model, options.destination, options.shard_bytes, progress, adapters, options.format, options.dtype
        )
    print(f"{options.destination}: {size / 1e6:,.1f} MB of weights")
    return True


def run_manifest(options: argparse.Namespace) -> bool:
    print(materialize(requested("manifest", options.source, options.overrides)[0]))
    return True


def run_verify(options: argparse.Namespace) -> bool:
    findings, faults = verify(requested("verify", options.source, options.overrides)[0])
    for file, digest, fault in findings:
        status = "BAD" if fault else "ok" if file.digest else "no digest"
        print(f"{status:9}  {digest or '':64}  {file.name}")
    stated = [finding.file for finding in findings if finding.file.digest]
    algorithms = " and ".join(sorted({ALGORITHM_NAMES[file.algorithm] for file in stated}))
    if faults:
        print(*faults, f"not intact: {len(faults)} fault{'s' * (len(faults) != 1)}", sep="\n")
    elif not stated:
        print("well-formed, but it states no digests to check it by; `doppler manifest` records them")
    else:
        others = "; nothing states a digest for the others" * (len(stated) < len(findings))
        print(f"{len(stated)} of {len(findings)} files verified by {algorithms}{others}")
    return not faults


def run_keygen(options: argparse.Namespace) -> bool:
    print(*make_keys(options.name), sep="\n")
    return True


def run_sign(options: argparse.Namespace) -> bool:
    sign(options.manifest, options.adapters, options.bundle, options.version, options.signer, options.key)
    print(options.manifest)
    return True
