"""What `doppler convert` and `doppler verify` show."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from doppler_engine.artifacts.digests import ALGORITHM_NAMES
from doppler_engine.conversion.manifest import Verification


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


def print_verdict(verdict: Verification) -> None:
    for file, digest, fault in verdict.findings:
        status = "BAD" if fault else "ok" if file.digest else "no digest"
        print(f"{status:9}  {digest or '':64}  {file.name}")
    for fault in verdict.faults:
        print(fault)
    stated = [finding.file for finding in verdict.findings if finding.file.digest]
    algorithms = " and ".join(sorted({ALGORITHM_NAMES[file.algorithm] for file in stated}))
    if verdict.faults:
        print(f"not intact: {len(verdict.faults)} fault{'s' * (len(verdict.faults) != 1)}")
    elif not stated:
        print("well-formed, but it states no digests to check it by; `doppler manifest` records them")
    else:
        others = "; nothing states a digest for the others" * (len(stated) < len(verdict.findings))
        print(f"{len(stated)} of {len(verdict.findings)} files verified by {algorithms}{others}")
