"""The small files in `.work` through which a sweep's process and its workers talk, on whichever machines they are.

A unit is a job or a shard of one, named `JOB` or `JOB-SHARD`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doppler_engine.config.load import stored_config
from doppler_engine.config.root import Config
from doppler_engine.config.tree import to_tree
from doppler_engine.experiments.store import PARTIAL_RESULTS
from doppler_engine.experiments.sweep.record import ERROR, error_in, write_error
from doppler_engine.storage import writing
from doppler_engine.tasks.registry import TASKS


@dataclass(frozen=True)
class Mailbox:
    sweep: Path
    stops_on_failure: bool

    @property
    def folder(self) -> Path:
        return self.sweep / ".work"

    def run_folder(self, unit: str) -> Path:
        return self.sweep / "shards" / unit if "-" in unit else self.sweep / unit

    def reset(self) -> None:
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
            (self.folder / "stop").unlink(missing_ok=True)

    def post(self, unit: str, config: Config[Any], located: Config[Any]) -> None:
        """`config` is as the sweep froze it, and `located` has its inputs where they are now."""
        with writing(self.folder):
            (self.folder / f"{unit}.ended").unlink(missing_ok=True)
            (self.folder / f"{unit}.json").write_text(json.dumps([to_tree(config), to_tree(located)]))

    def configs_of(self, unit: str) -> tuple[Config[Any], Config[Any]]:
        frozen, located = json.loads((self.folder / f"{unit}.json").read_text())
        config = stored_config(TASKS, frozen)
        return config, config if located == frozen else stored_config(TASKS, located)

    def end(self, unit: str, error: str | None) -> None:
        with writing(self.folder):
            if error is None:
                (self.run_folder(unit) / ERROR).unlink(missing_ok=True)
            else:
                self.fail(unit, error)
            (self.folder / f"{unit}.ended").touch()

    def has_ended(self, unit: str) -> bool:
        return (self.folder / f"{unit}.ended").exists()

    def progress(self, unit: str) -> int:
        """The bytes of the results that an unfinished unit has saved."""
        try:
            return (self.run_folder(unit) / PARTIAL_RESULTS).stat().st_size
        except FileNotFoundError:
            return 0

    @property
    def is_stopped(self) -> bool:
        return (self.folder / "stop").exists()

    def fail(self, unit: str, message: str) -> None:
        write_error(self.run_folder(unit), message)
        if self.stops_on_failure:
            with writing(self.folder):
                (self.folder / "stop").touch()

    def error_of(self, unit: str) -> str | None:
        return error_in(self.run_folder(unit))
