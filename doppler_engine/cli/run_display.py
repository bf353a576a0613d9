"""What `doppler run` shows while it runs, and at the end."""

import shlex
import sys
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from doppler_engine.config.root import Config
from doppler_engine.engine.results import Result, Row
from doppler_engine.experiments.run import Watcher
from doppler_engine.experiments.store import StoredRun
from doppler_engine.tasks.task import task_class


class RunDisplay(Watcher):
    def __init__(self, config: Config[Any]) -> None:
        self._task = task_class(config)
        self._can_resume = not config.probes
        self._total = self._finished = 0
        self._line_is_open = False
        self._folder: Path | None = None
        self._progress: Progress | None = None

    def started(self, device: str, remaining: range, folder: Path) -> None:
        self._finished, self._total, self._folder = remaining.start, remaining.stop, folder
        print(f"device: {device}\nrun folder: {folder}\n", file=sys.stderr)
        # A bar would tear text that streams to the same terminal.
        if sys.stderr.isatty() and self._total > 1 and not (self._task.shows_text and sys.stdout.isatty()):
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            self._progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, transient=True)
            self._progress.add_task(self._task.unit, total=self._total, completed=self._finished)
            self._progress.start()

    def text(self, piece: str) -> None:
        if self._total > 1 and not self._line_is_open:
            print(f"--- {self._finished + 1} of {self._total} ---")
        self._line_is_open = True
        print(piece, end="", flush=True)

    def result(self, result: Row) -> None:
        if self._line_is_open or (self._task.shows_text and isinstance(result, Result)):
            self.text("\n")
        label, notice = self._task.progress(result)
        if notice:
            print(notice, file=sys.stderr)
        self._line_is_open = False
        self._finished += 1
        if self._progress:
            self._progress.update(self._progress.task_ids[0], advance=1, description=label)

    def summarise(self, run: StoredRun) -> None:
        for lines, file in zip(self._task.summary(run), (sys.stdout, sys.stderr), strict=True):
            file.writelines(line + "\n" for line in lines)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._progress:
            self._progress.stop()
        if self._line_is_open or (self._task.shows_text and not error):
            print(file=sys.stderr)
        # Other failures would only come again.
        may_pass = error and (isinstance(error, KeyboardInterrupt) or isinstance(error.__cause__, OSError))
        if self._folder and self._can_resume and may_pass:
            print(f"to go on from here: doppler run --resume {shlex.quote(str(self._folder))}", file=sys.stderr)
