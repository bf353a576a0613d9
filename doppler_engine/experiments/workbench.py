"""Where runs take place. Those that follow each other share loaded weights and file digests."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.stored_checkpoint import SMALL_FILES
from doppler_engine.config.root import Config
from doppler_engine.engine.probes.observer import Observer
from doppler_engine.experiments.compare import changed_file
from doppler_engine.experiments.receipt import Receipt, described_files, open_receipt
from doppler_engine.experiments.reference import Reference
from doppler_engine.loading.model_cache import Residence
from doppler_engine.tasks.registry import make_task
from doppler_engine.tasks.score.task import ScoreTexts
from doppler_engine.tasks.task import Task

IS_MISSING = "is missing"


@dataclass(frozen=True)
class Ready:
    task: Task
    observer: Observer | None
    receipt: Receipt


class Workbench:
    def __init__(self, *, hash_afresh: bool = False) -> None:
        self.residence = Residence(hash_afresh=hash_afresh)
        self._reference_residence = Residence()
        self.digests = self._reference_residence.digests = self.residence.digests

    def ready(self, config: Config) -> Ready:
        """Check everything, then load."""
        task = make_task(config, self.residence)
        reference = self._reference(task)
        loaded = task.load(self.residence)
        files = described_files(loaded.files, self.digests)
        if reference and isinstance(task, ScoreTexts):
            task.reference = reference.load()
            own = {file["path"] for file in files}
            files += [file for file in reference.files if file["path"] not in own]
        return Ready(task, loaded.observer, open_receipt(config, task, loaded, files))

    def _reference(self, task: Task) -> Reference | None:
        if isinstance(task, ScoreTexts) and task.config.task.name == "score" and task.config.task.reference:
            return Reference(task.setup, task.config.task, self._reference_residence)
        self._reference_residence.close()
        return None

    def changed_files(self, receipt: Receipt) -> list[str]:
        """Those of a receipt's files that are gone or no longer have its digest, and any that its checkpoint gained."""
        recorded = {Path(file["path"]): file for file in receipt["files"]}
        folders = [
            path.parent for path, file in recorded.items() if (file["role"], path.name) == ("model", "config.json")
        ]
        gained = [folder / name for folder in folders for name in SMALL_FILES if folder / name not in recorded]
        return self.altered(receipt["files"]) + [f"{path} is new" for path in gained if path.is_file()]

    def altered(self, files: Iterable[dict[str, Any]]) -> list[str]:
        changes = []
        for file in files:
            if not (path := Path(file["path"])).is_file():
                changes.append(f"{path} {IS_MISSING}")
            elif (now := self.digests.of(path)) != file["sha256"]:
                changes.append(changed_file(path, file["sha256"], now))
        return changes

    def close(self) -> None:
        self.residence.close()
        self._reference_residence.close()
